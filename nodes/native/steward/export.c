/* A tree as a stream of records, each a `struct record` and `size` bytes. A folder's entries come
 * between its ENTRY and its LEAVE. The first ENTRY is the root's, and its LEAVE ends the stream. */
#include "steward.h"

#include <dirent.h>
#include <sys/mman.h>
#include <sys/xattr.h>

#define DATA_BYTES (256 * KIB)
/* A deeper folder is closed while we are in one of its folders, so that depth has no limit. */
#define OPEN_LEVELS 64
/* In version 0, folders from the 256th level on seemed empty. */
#define VERSION 1

enum record_kind {
    ENTRY,   /* a `struct entry`, and its name; `number` is VERSION */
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
        if (size < 0 && errno == EINVAL)
            continue; /* an empty capability can be stored, and not read */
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

/* Returns whether it is a folder, whose entries must come next. */
static bool put_entry(const char *name) {
    struct stat file;
    must(lstat(name, &file) == 0, name);
    struct entry entry = {file.st_mode, file.st_uid,  file.st_gid,
                          file.st_nlink, file.st_ino, file.st_rdev,
                          file.st_size, file.st_mtim.tv_sec, file.st_mtim.tv_nsec};
    char *end = stpcpy(mempcpy(bytes, &entry, sizeof entry), name);
    put(ENTRY, VERSION, bytes, end - bytes);
    if (was_sent(&file))
        return false;
    put_xattrs(name);
    if (S_ISREG(file.st_mode)) {
        put_content(name);
    } else if (S_ISLNK(file.st_mode)) {
        ssize_t size = readlink(name, bytes, sizeof bytes);
        must(size >= 0, name);
        put(DATA, 0, bytes, size);
    }
    return S_ISDIR(file.st_mode);
}

/* Describes entries up to the next folder, and makes that the working one. False at the end. */
static bool put_until_folder(DIR *folder) {
    for (struct dirent *child; errno = 0, (child = readdir(folder));) {
        const char *name = child->d_name;
        if (strcmp(name, ".") && strcmp(name, "..") && put_entry(name)) {
            must(chdir(name) == 0, name);
            return true;
        }
    }
    must(errno == 0, ".");
    return false;
}

static void put_tree(void) {
    struct level {
        DIR *folder;
        long place; /* where to read on, if it had to be closed */
    } *levels = NULL;
    size_t room = 0;
    bool entered = put_entry(".");
    for (size_t depth = 0;; depth += entered ? 1 : -1) {
        if (depth == room) {
            room = 2 * room + OPEN_LEVELS;
            must((levels = realloc(levels, room * sizeof *levels)), ".");
        }
        struct level *level = &levels[depth];
        if (entered || depth >= OPEN_LEVELS)
            must((level->folder = opendir(".")), ".");
        if (!entered && depth >= OPEN_LEVELS)
            seekdir(level->folder, level->place);
        entered = put_until_folder(level->folder);
        level->place = telldir(level->folder);
        if (!entered || depth >= OPEN_LEVELS)
            closedir(level->folder);
        if (entered)
            continue;
        put(LEAVE, 0, "", 0);
        if (depth == 0)
            return;
        must(chdir("..") == 0, "..");
    }
}

void export_tree(int out) {
    if (!(stream = fdopen(out, "w")))
        _exit(1);
    sent = mmap(NULL, UINT32_MAX / 8 + 1, PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    must(sent != MAP_FAILED, ".");
    madvise(sent, UINT32_MAX / 8 + 1, MADV_NOHUGEPAGE);
    put_tree();
    _exit(fflush(stream) != 0);
}
