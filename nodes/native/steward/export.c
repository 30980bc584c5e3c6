/* A tree as a stream of records, each a `struct record` and `size` bytes. A folder's entries come
 * between its ENTRY and its LEAVE. The first ENTRY is the root's, and its LEAVE ends the stream. */
#include "steward.h"

#include <dirent.h>
#include <sys/mman.h>
#include <sys/xattr.h>

#define DATA_BYTES (256 * KIB)
/* Deeper folders seem empty. No layer can hold them, so the host refuses or excludes them. */
#define MAX_DEPTH 256

enum record_kind {
    ENTRY,   /* a `struct entry`, and its name */
    XATTR,   /* of the last entry: a name, a NUL and a value */
    DATA,    /* of the last entry, at `number`: a part of a file, or a symlink's target */
    LEAVE,   /* the present folder is complete */
    FAILURE, /* `number` is an errno, and the bytes are a name */
};

struct PACKED record {
    uint32_t kind, size;
    uint64_t number;
};

struct PACKED entry {
    uint32_t mode, uid, gid, links;
    uint64_t inode, device, size;
    int64_t seconds;
    uint32_t nanoseconds;
};

/* Inodes with several names that have been sent, as a bit for each. ext4 counts them from 1. */
static uint8_t *sent;
static FILE *stream;
static char bytes[DATA_BYTES];

static void put(enum record_kind kind, uint64_t number, const void *data, size_t size) {
    fwrite(&(struct record){kind, size, number}, sizeof(struct record), 1, stream);
    fwrite(data, 1, size, stream);
}

static void must(bool succeeded, const char *name) {
    if (!succeeded) {
        put(FAILURE, errno, name, strlen(name));
        fflush(stream);
        _exit(1);
    }
}

static void put_xattrs(const char *name) {
    static char keys[XATTR_LIST_MAX];
    ssize_t total = llistxattr(name, keys, sizeof keys);
    must(total >= 0, name);
    for (char *key = keys; key < keys + total; key += strlen(key) + 1) {
        char *value = stpcpy(bytes, key) + 1;
        ssize_t size = lgetxattr(name, key, value, XATTR_SIZE_MAX);
        must(size >= 0, name);
        put(XATTR, 0, bytes, value + size - bytes);
    }
}

static void put_content(const char *name) {
    int file = open(name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOATIME);
    must(file >= 0, name);
    for (off_t offset = 0; (offset = lseek(file, offset, SEEK_DATA)) >= 0;) {
        for (off_t hole = lseek(file, offset, SEEK_HOLE); offset < hole;) {
            ssize_t size = pread(file, bytes, MIN(hole - offset, DATA_BYTES), offset);
            must(size > 0, name);
            put(DATA, offset, bytes, size);
            offset += size;
        }
    }
    must(errno == ENXIO, name); /* only a hole is left */
    close(file);
}

static bool was_sent(const struct stat *file) {
    if (S_ISDIR(file->st_mode) || file->st_nlink < 2)
        return false;
    uint8_t *byte = &sent[(uint32_t)file->st_ino / 8], bit = 1 << file->st_ino % 8;
    bool was = *byte & bit;
    *byte |= bit;
    return was;
}

static void put_entry(const char *name, int depth);

static void put_folder(const char *name, int depth) {
    if (depth >= MAX_DEPTH) {
        put(LEAVE, 0, "", 0);
        return;
    }
    must(chdir(name) == 0, name);
    DIR *folder = opendir(".");
    must(folder, name);
    for (struct dirent *child; errno = 0, (child = readdir(folder));)
        if (strcmp(child->d_name, ".") && strcmp(child->d_name, ".."))
            put_entry(child->d_name, depth + 1);
    must(errno == 0 && chdir("..") == 0, name);
    closedir(folder);
    put(LEAVE, 0, "", 0);
}

static void put_entry(const char *name, int depth) {
    struct stat file;
    must(lstat(name, &file) == 0, name);
    struct entry entry = {file.st_mode, file.st_uid,  file.st_gid,
                          file.st_nlink, file.st_ino, file.st_rdev,
                          file.st_size, file.st_mtim.tv_sec, file.st_mtim.tv_nsec};
    char *end = stpcpy(mempcpy(bytes, &entry, sizeof entry), name);
    put(ENTRY, 0, bytes, end - bytes);
    if (was_sent(&file))
        return;
    put_xattrs(name);
    if (S_ISDIR(file.st_mode)) {
        put_folder(name, depth);
    } else if (S_ISREG(file.st_mode)) {
        put_content(name);
    } else if (S_ISLNK(file.st_mode)) {
        ssize_t size = readlink(name, bytes, sizeof bytes);
        must(size >= 0, name);
        put(DATA, 0, bytes, size);
    }
}

void export_tree(int out) {
    if (!(stream = fdopen(out, "w")))
        _exit(1);
    sent = mmap(NULL, UINT32_MAX / 8 + 1, PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    must(sent != MAP_FAILED, ".");
    madvise(sent, UINT32_MAX / 8 + 1, MADV_NOHUGEPAGE);
    put_entry(".", 0);
    _exit(fflush(stream) != 0);
}
