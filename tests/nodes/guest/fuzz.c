/* Feeds mutations of sample inputs to one of the init's parsers: fuzz PARSER ROUNDS SAMPLE...
 * Prints how many were accepted. The sanitizers and the assertions are the judges. */
#include "tar.h"
#include "wire.h"

#include <assert.h>

static const char *unread;
static size_t unread_size;

static bool fill(void *data, size_t size) {
    if (size > unread_size)
        return false;
    memcpy(data, unread, size);
    unread += size, unread_size -= size;
    return true;
}

/* Without this, hardly a mutation would get past the checksum. */
static void mend_checksum(char *block) {
    unsigned sum = 0;
    memset(block + 148, ' ', 8);
    for (int i = 0; i < TAR_BLOCK; i++)
        sum += (unsigned char)block[i];
    snprintf(block + 148, 8, "%06o", sum % 01000000);
}

static bool try_tar(char *data, size_t size) {
    for (size_t at = 0; at + TAR_BLOCK <= size; at += TAR_BLOCK)
        if (memcmp(data + at + 257, "ustar", 5) == 0 && rand() % 16)
            mend_checksum(data + at);
    unread = data, unread_size = size;
    struct tar_member member;
    memset(&member, 'x', sizeof member);
    enum tar_result result;
    while ((result = tar_read(&member, fill)) == TAR_MEMBER) {
        assert(memchr(member.name, 0, PATH_MAX) && memchr(member.target, 0, PATH_MAX));
        assert(*member.name != '/' && strncmp(member.name, "../", 3));
        assert(!strstr(member.name, "/../") && member.size <= INT64_MAX);
    }
    return result == TAR_END;
}

/* The first byte is the operation. */
static bool try_request(char *data, size_t size) {
    struct request request;
    if (size == 0 || !request_parse(&request, *data, data + 1, size - 1))
        return false;
    assert(request.data + request.data_size == data + size);
    if (*data == OP_SPAWN || *data == OP_SPAWN_TIMED || *data == OP_SPAWN_WITH_FILES) {
        char *string = request.arguments;
        for (uint64_t i = 0; i < (uint64_t)request.spawn.argc + request.spawn.envc; i++)
            string = next_string(string);
        assert(string == request.data);
    }
    for (const char *at = request.files; at && at != request.user; at = file_end((const void *)at))
        assert(strlen(file_path((const void *)at)) < ((const struct file *)at)->path_size);
    return true;
}

int main(int argc, char **argv) {
    bool (*try)(char *, size_t) = strcmp(argv[1], "tar") == 0 ? try_tar : try_request;
    static char sample[64 * KIB];
    static const char notable[] = {0, 1, '.', '/', '7', 'L', 'K', 0x7f, (char)0x80, (char)0xff};
    long accepted = 0;
    srand(1);
    for (int i = 3; i < argc; i++) {
        int fd = open(argv[i], O_RDONLY);
        ssize_t whole = read(fd, sample, sizeof sample);
        assert(whole > 0);
        for (int round = atoi(argv[2]); round > 0; round--) {
            size_t size = rand() % 4 ? whole : 1 + rand() % (whole + 8);
            char *data = memcpy(malloc(size), sample, size); /* exact, so that an overrun shows */
            for (int changes = rand() % 6; changes > 0; changes--)
                data[rand() % size] = rand() % 2 ? notable[rand() % sizeof notable] : rand();
            accepted += try(data, size);
            free(data);
        }
    }
    printf("%ld\n", accepted);
}
