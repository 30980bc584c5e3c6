/* The applets that read, write, describe and remove files. */
#include "applets.h"

#include "wire.h"

#include <libgen.h>
#include <sys/mman.h>
#include <sys/xattr.h>
#include <time.h>

#define MAX_SYMLINKS 40
#define USER_PREFIX "user."
#define MAX_TICK_MS 20

/* Followed by the name and a symlink's target. */
struct PACKED entry {
    uint32_t mode, uid, gid;
    uint64_t size;
    int64_t modified_us;
    uint16_t name_size, target_size;
};

/* A FIFO or a device might never end. */
static void require_regular(const struct stat *file, const char *path) {
    if (!S_ISREG(file->st_mode))
        applet_fail(S_ISDIR(file->st_mode) ? EISDIR : EINVAL, path);
}

void applet_read(char **arguments) {
    const char *path = arguments[0];
    struct stat file;
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY);
    check(fd >= 0 && fstat(fd, &file) == 0, path);
    require_regular(&file, path);
    copy_bytes(fd, STDOUT_FILENO, UINT64_MAX, path);
}

/* Unlike realpath, this also follows a link to a file that is not there yet. */
static const char *follow_links(const char *path) {
    for (int depth = 0; depth < MAX_SYMLINKS; depth++) {
        char target[PATH_MAX] = "";
        if (readlink(path, target, sizeof target - 1) < 0)
            return path;
        char *copy = strdup(*target == '/' ? target : path);
        check(copy, path);
        path = *target == '/' ? copy : join_path(dirname(copy), target);
    }
    applet_fail(ELOOP, path);
}

static char **new_attributes; /* each is NAME=VALUE */

static void set_metadata(int fd, int mode, const char *path) {
    check(new_owner.uid == (uid_t)-1 || fchown(fd, new_owner.uid, new_owner.gid) == 0, path);
    for (char **each = new_attributes; each && *each; each++) {
        char *value = strdup(*each), *name = strsep(&value, "=");
        check(value && fsetxattr(fd, name, value, strlen(value), 0) == 0, path);
    }
    check(mode < 0 || fchmod(fd, mode) == 0, path);
}

static void receive(int from, int fd, int64_t size, int mode, const char *path) {
    uint64_t count = copy_bytes(from, fd, UINT64_MAX, path);
    if (size >= 0 && count != (uint64_t)size)
        applet_fail(ENODATA, path);
    set_metadata(fd, mode, path);
}

/* Write a file that has other hard links, which replacing it would break. It is copied over only
 * once all input has arrived. */
static void write_hard_linked(int from, struct atomic_file *temp, int64_t size, int mode) {
    const char *path = temp->path;
    receive(from, temp->fd, size, -1, path);
    atomic_file_discard();
    off_t length = lseek(temp->fd, 0, SEEK_CUR);
    int fd = open(path, O_WRONLY | O_NONBLOCK);
    check(fd >= 0 && lseek(temp->fd, 0, SEEK_SET) == 0, path);
    check(!length || fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, length) == 0 || errno != ENOSPC, path);
    copy_bytes(temp->fd, fd, length, path);
    check(ftruncate(fd, length) == 0, path);
    set_metadata(fd, mode, path);
}

static void write_file(int from, const char *path, int64_t size, int mode) {
    path = follow_links(path);
    if (!*path || path[strlen(path) - 1] == '/')
        applet_fail(*path ? EISDIR : ENOENT, path);

    struct stat old;
    struct atomic_file temp;
    if (stat(path, &old) < 0) {
        check(errno == ENOENT && atomic_file_open(&temp, path), path);
        receive(from, temp.fd, size, mode, path);
        atomic_file_commit(&temp);
        return;
    }
    require_regular(&old, path);
    check(access(path, W_OK) == 0, path);
    bool opened = atomic_file_open(&temp, path);
    if (opened && old.st_nlink > 1) {
        write_hard_linked(from, &temp, size, mode);
        return;
    }
    if (opened && fchown(temp.fd, old.st_uid, old.st_gid) == 0) {
        receive(from, temp.fd, size, mode < 0 ? (int)(old.st_mode & ALLPERMS) : mode, path);
        atomic_file_commit(&temp);
        return;
    }
    /* The user may change this file but not replace it, so it can only be written in place. */
    check(errno == EACCES || errno == EPERM, path);
    atomic_file_discard();
    int fd = open(path, O_WRONLY | O_TRUNC | O_NONBLOCK);
    check(fd >= 0, path);
    receive(from, fd, size, mode, path);
}

void applet_write(char **arguments) {
    write_file(STDIN_FILENO, arguments[0], atoll(arguments[1]), atoi(arguments[2]));
}

void applet_write_with(char **arguments) {
    new_owner = (struct owner){atoll(arguments[3]), atoll(arguments[4])};
    new_attributes = arguments + 5;
    applet_write(arguments);
}

void write_files(const char *files, size_t size) {
    for (const char *at = files; at < files + size; at = file_end((const void *)at)) {
        const struct file *file = (const void *)at;
        const char *path = file_path(file);
        int from = memfd_create("file", MFD_CLOEXEC);
        check(write_all(from, path + file->path_size, file->size) && lseek(from, 0, SEEK_SET) == 0,
              path);
        write_file(from, path, file->size, file->mode);
        close(from);
    }
}

static int64_t microseconds(struct timespec time) {
    return time.tv_sec * UINT64_C(1000000) + time.tv_nsec / 1000;
}

static bool with_attributes;

/* Each name and each value ends with a NUL, and an empty name ends them all. */
static void describe_attributes(const char *path) {
    static char names[XATTR_LIST_MAX], value[XATTR_SIZE_MAX];
    ssize_t names_size = llistxattr(path, names, sizeof names);
    for (char *name = names; name < names + names_size; name = next_string(name)) {
        if (strncmp(name, USER_PREFIX, strlen(USER_PREFIX)))
            continue;
        ssize_t size = lgetxattr(path, name, value, sizeof value);
        if (size >= 0)
            printf("%s%c%.*s%c", name, '\0', (int)size, value, '\0');
    }
    putchar('\0');
}

static bool describe(const char *path, const char *name, struct stat *status) {
    struct stat file;
    char target[PATH_MAX];
    if (lstat(path, &file) < 0)
        return false;
    ssize_t target_size = S_ISLNK(file.st_mode) ? readlink(path, target, sizeof target) : 0;
    struct entry entry = {
        .mode = file.st_mode,
        .uid = file.st_uid,
        .gid = file.st_gid,
        .size = file.st_size,
        .modified_us = microseconds(file.st_mtim),
        .name_size = strlen(name),
        .target_size = MAX(target_size, 0),
    };
    fwrite(&entry, sizeof entry, 1, stdout);
    fwrite(name, 1, entry.name_size, stdout);
    fwrite(target, 1, entry.target_size, stdout);
    if (with_attributes)
        describe_attributes(path);
    *status = file;
    return true;
}

static void describe_unless_gone(const char *path, const char *name) {
    check(describe(path, name, &(struct stat){0}) || errno == ENOENT, path);
}

void applet_list(char **arguments) {
    visit_folder(arguments[0], describe_unless_gone);
    check(fflush(stdout) == 0, arguments[0]);
}

static struct {
    size_t root_length;
    dev_t device;
    int64_t changed_us; /* the latest of any entry */
} tree;

/* Each entry is followed by the time of its last change. */
static void describe_tree(const char *path, const char *name) {
    (void)name;
    const char *below = path + tree.root_length;
    struct stat file;
    if (!describe(path, below + (*below == '/'), &file)) {
        check(errno == ENOENT, path);
        return;
    }
    int64_t changed_us = microseconds(file.st_ctim);
    fwrite(&changed_us, sizeof changed_us, 1, stdout);
    tree.changed_us = MAX(tree.changed_us, changed_us);
    if (S_ISDIR(file.st_mode) && file.st_dev == tree.device)
        visit_folder(path, describe_tree);
}

void applet_list_tree(char **arguments) {
    char *root = realpath(arguments[0], NULL);
    struct stat file;
    check(root && stat(root, &file) == 0, arguments[0]);
    tree.root_length = strlen(root);
    tree.device = file.st_dev;
    describe_tree(root, NULL);
    check(fflush(stdout) == 0, root);
    /* Files are stamped by a coarse clock. Once that has moved on, any change gets a new time. */
    struct timespec now;
    for (int waited_ms = 0; waited_ms < MAX_TICK_MS; waited_ms++, usleep(1000))
        if (clock_gettime(CLOCK_REALTIME_COARSE, &now) < 0 || microseconds(now) > tree.changed_us)
            break;
}

void applet_stat(char **arguments) {
    const char *path = arguments[0];
    char *copy = strdup(path);
    check(copy && describe(path, basename(copy), &(struct stat){0}) && fflush(stdout) == 0, path);
}

void applet_list_attributes(char **arguments) {
    with_attributes = true;
    applet_list(arguments);
}

void applet_stat_attributes(char **arguments) {
    with_attributes = true;
    applet_stat(arguments);
}

void applet_remove(char **arguments) { check(remove(arguments[0]) == 0, arguments[0]); }

static void remove_tree(const char *path, const char *name) {
    (void)name;
    if (remove(path) == 0)
        return;
    check(errno == ENOTEMPTY, path);
    visit_folder(path, remove_tree);
    check(rmdir(path) == 0, path);
}

void applet_remove_tree(char **arguments) {
    /* rmdir calls ".." not empty, and it is never what the caller meant to lose. */
    char *copy = strdup(arguments[0]);
    if (!copy || strcmp(basename(copy), "..") == 0)
        applet_fail(EINVAL, arguments[0]);
    remove_tree(arguments[0], NULL);
}
