#include "loop.h"

#include <sys/mman.h>
#include <time.h>

/* Three streams for each process, the orphans' pipes, and the init's own few. */
#define MAX_WATCHES 8192

static struct pollfd fds[MAX_WATCHES];
static struct watch {
    void (*ready)(void *, short);
    void *subject;
} watches[MAX_WATCHES];
static size_t watched;
static uint64_t wake_us = NEVER;

uint64_t now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * UINT64_C(1000000) + now.tv_nsec / 1000;
}

void loop_watch(int fd, short events, void (*ready)(void *, short), void *subject) {
    if (fd < 0 || watched == MAX_WATCHES)
        return;
    fds[watched] = (struct pollfd){.fd = fd, .events = events};
    watches[watched++] = (struct watch){ready, subject};
}

void loop_wake_at(uint64_t time_us) { wake_us = MIN(wake_us, time_us); }

void loop_wait(void) {
    uint64_t now = now_us(), left = wake_us > now ? wake_us - now : 0;
    struct timespec timeout = {left / 1000000, left % 1000000 * 1000};
    if (ppoll(fds, watched, wake_us == NEVER ? NULL : &timeout, NULL) > 0)
        for (size_t i = 0; i < watched; i++)
            if (fds[i].revents && watches[i].ready)
                watches[i].ready(watches[i].subject, fds[i].revents);
    watched = 0;
    wake_us = NEVER;
}

void *map_lazily(size_t size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (memory == MAP_FAILED)
        return NULL;
    madvise(memory, size, MADV_NOHUGEPAGE);
    return memory;
}

void *map_unshared(size_t size) {
    void *memory = map_lazily(size);
    if (memory)
        madvise(memory, size, MADV_DONTFORK);
    return memory;
}
