#include "tar.h"

#define GNU_MAGIC "ustar  "

struct block {
    char name[TAR_NAME], mode[8], uid[8], gid[8], size[12], modified[12], checksum[8];
    char type, target[TAR_NAME], magic[8], unused[121];
    /* Our own, in the room for a sparse file's map, which other readers skip. */
    char nanoseconds[12], capability[TAR_CAPABILITY], padding[94];
};
_Static_assert(sizeof(struct block) == TAR_BLOCK, "a header is one block");

static int64_t checksum(struct block block) {
    memset(block.checksum, ' ', sizeof block.checksum);
    int64_t sum = 0;
    for (size_t i = 0; i < sizeof block; i++)
        sum += ((const unsigned char *)&block)[i];
    return sum;
}

/* Octal text or, after a first byte with its top bit set, big-endian two's complement. */
static bool decode_number(const char *field, size_t size, int64_t *number) {
    uint64_t value = 0;
    size_t i = 0;
    if (*field & 0x80) {
        value = *field & 0x40 ? UINT64_MAX : 0;
        for (i = 1; i < size; i++)
            value = value << 8 | (unsigned char)field[i];
    }
    while (i < size && field[i] == ' ')
        i++;
    for (; i < size && field[i] >= '0' && field[i] <= '7'; i++)
        value = value << 3 | (field[i] - '0');
    *number = value;
    return i == size || field[i] == ' ' || field[i] == '\0';
}

static void encode_number(char *field, size_t size, int64_t number) {
    bool octal = number >= 0 && number >> 3 * (size - 1) == 0;
    for (size_t i = size - octal; i-- > 0; number >>= octal ? 3 : 8)
        field[i] = octal ? '0' + (number & 7) : number & 0xff;
    if (!octal)
        *field |= 0x80;
}

#define DECODE(field, number) decode_number(field, sizeof field, number)
#define ENCODE(field, number) encode_number(field, sizeof field, number)

static bool stays_inside(const char *name) {
    if (*name == '/' || *name == '\0')
        return false;
    for (; *name; name += strspn(name, "/")) {
        size_t length = strcspn(name, "/");
        if (length == 2 && memcmp(name, "..", 2) == 0)
            return false;
        name += length;
    }
    return true;
}

enum tar_result tar_read(struct tar_member *member, bool (*fill)(void *data, size_t size)) {
    *member->name = *member->target = '\0';
    for (;;) {
        struct block block;
        int64_t sum, mode, uid, gid, size, seconds, nanoseconds;
        if (!fill(&block, sizeof block))
            return TAR_DAMAGED;
        if (memcmp(&block, &(struct block){0}, sizeof block) == 0)
            return *member->name || *member->target ? TAR_DAMAGED : TAR_END;
        if (memcmp(block.magic, GNU_MAGIC, sizeof block.magic) || !DECODE(block.checksum, &sum) ||
            sum != checksum(block) || !DECODE(block.mode, &mode) || !DECODE(block.size, &size) ||
            size < 0 || !DECODE(block.modified, &seconds) || !DECODE(block.uid, &uid) ||
            !DECODE(block.gid, &gid))
            return TAR_DAMAGED;

        if (block.type == TAR_LONG_NAME || block.type == TAR_LONG_TARGET) {
            char *text = block.type == TAR_LONG_NAME ? member->name : member->target;
            if (size == 0 || size > PATH_MAX || !fill(text, size + tar_padding(size)))
                return TAR_DAMAGED;
            text[MIN(size, PATH_MAX - 1)] = '\0';
            continue;
        }
        if (!*member->name)
            *(char *)mempcpy(member->name, block.name, TAR_NAME) = '\0';
        if (!*member->target)
            *(char *)mempcpy(member->target, block.target, TAR_NAME) = '\0';
        member->type = block.type ? block.type : TAR_FILE;
        member->mode = mode & ALLPERMS;
        member->uid = uid;
        member->gid = gid;
        member->size = size;
        if (!DECODE(block.nanoseconds, &nanoseconds) || (uint64_t)nanoseconds >= 1000000000)
            nanoseconds = 0;
        member->modified = (struct timespec){seconds, nanoseconds};
        memcpy(member->capability, block.capability, TAR_CAPABILITY);
        bool safe = member->type != TAR_HARD_LINK || stays_inside(member->target);
        return safe && stays_inside(member->name) ? TAR_MEMBER : TAR_DAMAGED;
    }
}

void tar_encode(char out[TAR_BLOCK], char type, const char *name, const char *target,
                const struct stat *file, const char capability[TAR_CAPABILITY]) {
    struct block block = {.type = type, .magic = GNU_MAGIC};
    bool has_content = type != TAR_FOLDER && type != TAR_SYMLINK && type != TAR_HARD_LINK;
    memcpy(block.name, name, MIN(strlen(name), TAR_NAME));
    memcpy(block.target, target, MIN(strlen(target), TAR_NAME));
    ENCODE(block.mode, file->st_mode & ALLPERMS);
    ENCODE(block.uid, file->st_uid);
    ENCODE(block.gid, file->st_gid);
    ENCODE(block.size, has_content ? file->st_size : 0);
    ENCODE(block.modified, file->st_mtime);
    ENCODE(block.nanoseconds, file->st_mtim.tv_nsec);
    if (capability)
        memcpy(block.capability, capability, TAR_CAPABILITY);
    ENCODE(block.checksum, checksum(block));
    memcpy(out, &block, sizeof block);
}
