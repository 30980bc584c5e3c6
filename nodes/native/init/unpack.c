/* The applet that unpacks a tar stream. What it may touch is bounded by its user's permissions. */
#include "applets.h"
#include "tar.h"

#include <libgen.h>
#include <sys/xattr.h>

static bool exact; /* keep owners and FIFOs too, and give existing folders their members' modes */

/* A new folder gets its mode last, as that may forbid writing into it. */
static struct folder {
    struct folder *earlier;
    char *path;
    mode_t mode;
    struct timespec modified;
} *new_folders;

static bool fill(void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = read(STDIN_FILENO, (char *)data + done, size - done);
        if (count <= 0)
            return false;
        done += count;
    }
    return true;
}

static char *member_path(const char *root, char *name) {
    for (size_t end = strlen(name); end > 1 && name[end - 1] == '/';)
        name[--end] = '\0';
    char *path = strcmp(name, ".") == 0 ? strdup(root)
                                        : join_path(root, name + (strncmp(name, "./", 2) ? 0 : 2));
    check(path, name);
    return path;
}

static void set_modified(const char *path, struct timespec modified) {
    struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, modified};
    check(utimensat(AT_FDCWD, path, times, AT_SYMLINK_NOFOLLOW) == 0, path);
}

/* Only root may set one, and not on every file system. Otherwise the file goes without. */
static void set_capability(int fd, const char *capability, const char *path) {
    if (memcmp(capability, (char[TAR_CAPABILITY]){0}, TAR_CAPABILITY) != 0 &&
        fsetxattr(fd, CAPABILITY_XATTR, capability, TAR_CAPABILITY, 0) < 0)
        check(errno == EPERM || errno == EOPNOTSUPP, path);
}

/* As in tar, only root gives files away. */
static bool keeps_owners(void) { return exact && geteuid() == 0; }

static void fill_file(int fd, const char *path, const struct tar_member *member) {
    char padding[TAR_BLOCK];
    if (copy_bytes(STDIN_FILENO, fd, member->size, path) != member->size ||
        !fill(padding, tar_padding(member->size)))
        applet_fail(EBADMSG, path);
    check(!keeps_owners() || fchown(fd, member->uid, member->gid) == 0, path);
    check(fchmod(fd, member->mode) == 0, path);
    set_capability(fd, member->capability, path);
}

static void unpack_file(const char *path, const struct tar_member *member) {
    if (exact && strcmp(member->name, ".") == 0) { /* in place, as it may be mounted somewhere */
        int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NONBLOCK, 0600);
        check(fd >= 0, path);
        fill_file(fd, path, member);
        check(close(fd) == 0, path);
    } else {
        struct atomic_file temp;
        check(atomic_file_open(&temp, path), path);
        fill_file(temp.fd, path, member);
        atomic_file_commit(&temp);
    }
    set_modified(path, member->modified);
}

/* Unless `exact`, a folder that exists keeps its mode: unpacking into /tmp must not change /tmp. */
static void unpack_folder(const char *path, const struct tar_member *member) {
    struct stat old;
    if (stat(path, &old) == 0) {
        if (!S_ISDIR(old.st_mode))
            applet_fail(ENOTDIR, path);
        if (!exact)
            return;
    }
    struct folder *folder = malloc(sizeof *folder);
    check(folder && make_folders(path), path);
    check(!keeps_owners() || chown(path, member->uid, member->gid) == 0, path);
    *folder = (struct folder){new_folders, strdup(path), member->mode, member->modified};
    check(folder->path, path);
    new_folders = folder;
}

static void clear_path(const char *path) {
    char *copy = strdup(path);
    check(copy && make_folders(dirname(copy)) && (unlink(path) == 0 || errno == ENOENT), path);
    free(copy);
}

static void set_owner_and_time(const char *path, const struct tar_member *member) {
    check(!keeps_owners() || lchown(path, member->uid, member->gid) == 0, path);
    set_modified(path, member->modified);
}

static void unpack_member(const char *root, struct tar_member *member) {
    char *path = member_path(root, member->name);
    if (member->type == TAR_FILE) {
        unpack_file(path, member);
    } else if (member->type == TAR_FOLDER) {
        unpack_folder(path, member);
    } else if (member->type == TAR_SYMLINK) {
        clear_path(path);
        check(symlink(member->target, path) == 0, path);
        if (exact)
            set_owner_and_time(path, member);
    } else if (exact && member->type == TAR_FIFO) {
        clear_path(path);
        check(mkfifo(path, 0) == 0 && chmod(path, member->mode) == 0, path);
        set_owner_and_time(path, member);
    } else if (member->type == TAR_HARD_LINK) {
        char *target = member_path(root, member->target);
        clear_path(path);
        check(link(target, path) == 0, path);
        free(target);
    } else {
        applet_fail(EOPNOTSUPP, path);
    }
    free(path);
}

void applet_unpack(char **arguments) {
    const char *root = arguments[0];
    struct tar_member member;
    if (!*root)
        applet_fail(ENOENT, root);
    for (enum tar_result result; (result = tar_read(&member, fill)) != TAR_END;) {
        if (result == TAR_DAMAGED)
            applet_fail(EBADMSG, root);
        unpack_member(root, &member);
    }
    for (const struct folder *folder = new_folders; folder; folder = folder->earlier) {
        set_modified(folder->path, folder->modified);
        check(chmod(folder->path, folder->mode) == 0, folder->path);
    }
}

void applet_unpack_exact(char **arguments) {
    exact = true;
    applet_unpack(arguments);
}
