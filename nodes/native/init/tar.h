/* GNU tar headers, to and from memory. No I/O. */
#pragma once
#include "base.h"

#define TAR_BLOCK 512
#define TAR_NAME 100
#define TAR_CAPABILITY 20 /* the size of this xattr in revision 2 */
#define CAPABILITY_XATTR "security.capability"

enum tar_type {
    TAR_FILE = '0',
    TAR_HARD_LINK = '1',
    TAR_SYMLINK = '2',
    TAR_FOLDER = '5',
    TAR_FIFO = '6',
    TAR_PAX = 'x',         /* only written */
    TAR_LONG_TARGET = 'K', /* its content is the next member's target */
    TAR_LONG_NAME = 'L',   /* its content is the next member's name */
};

struct tar_member {
    char type, name[PATH_MAX], target[PATH_MAX];
    uint32_t mode, uid, gid;
    uint64_t size;
    struct timespec modified;
    char capability[TAR_CAPABILITY]; /* all zeros for none */
};

enum tar_result { TAR_MEMBER, TAR_END, TAR_DAMAGED };

/* Read the headers of the next member, by a `fill` that gives exactly `size` bytes or fails. The
 * member's name, and a hard link's target, are relative and have no "..". */
enum tar_result tar_read(struct tar_member *member, bool (*fill)(void *data, size_t size));
/* The name and target are cut to TAR_NAME bytes. `capability` may be NULL. */
void tar_encode(char block[TAR_BLOCK], char type, const char *name, const char *target,
                const struct stat *file, const char capability[TAR_CAPABILITY]);

static inline size_t tar_padding(uint64_t size) { return -size % TAR_BLOCK; }
