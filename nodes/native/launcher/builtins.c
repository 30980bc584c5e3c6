#define _GNU_SOURCE
#include "builtins.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MAX_TEXT_BYTES = 32 * 1024 };

static long fail_with(int error) {
    errno = error;
    return -1;
}

static int exit_at_once(void *unused) {
    (void)unused;
    return 0;
}

/* Idmapped mounts need the namespace before the plan enters it. Creating one takes a process: this
 * one shares our memory and exits at once. With no exit signal, it stays a zombie. */
long new_user_namespace(void) {
    _Alignas(16) char stack[1024];
    return clone(exit_at_once, stack + sizeof stack, CLONE_NEWUSER | CLONE_VM | CLONE_VFORK, NULL);
}

long remove_cgroup(int folder, const char *name) {
    if (unlinkat(folder, name, AT_REMOVEDIR) == 0) /* most have none below them */
        return 0;
    DIR *entries = fdopendir(openat(folder, name, O_RDONLY | O_CLOEXEC));
    if (!entries)
        return -1;
    for (const struct dirent *entry; (entry = readdir(entries));)
        if (entry->d_type == DT_DIR && entry->d_name[0] != '.')
            remove_cgroup(dirfd(entries), entry->d_name);
    closedir(entries);
    return unlinkat(folder, name, AT_REMOVEDIR);
}

/* The text lasts until the next call. */
static const char *read_text(int fd) {
    static char text[MAX_TEXT_BYTES];
    size_t size = 0;
    ssize_t count;
    while ((count = pread(fd, text + size, sizeof text - 1 - size, size)) > 0)
        size += count;
    text[size] = '\0';
    return count == 0 ? text : NULL;
}

long save_text(int fd) {
    const char *text = read_text(fd), *copy = text ? strdup(text) : NULL;
    return copy ? (long)copy : -1;
}

long expect_text(int fd, const char *saved) {
    const char *text = read_text(fd);
    return text && strcmp(text, saved) == 0 ? 0 : fail_with(ESTALE);
}

long kill_on_order(int orders, pid_t child) {
    int pidfd = syscall(SYS_pidfd_open, child, 0);
    if (pidfd < 0)
        return -1;
    struct pollfd events[] = {{.fd = pidfd, .events = POLLIN}, {.fd = orders, .events = POLLIN}};
    char order;
    bool ended = poll(events, 2, -1) > 0 && !events[0].revents && read(orders, &order, 1) == 1 &&
                 syscall(SYS_pidfd_send_signal, pidfd, SIGKILL, NULL, 0) == 0 &&
                 poll(events, 1, -1) == 1;
    close(pidfd);
    return ended ? 0 : fail_with(ESRCH);
}
