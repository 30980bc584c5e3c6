/* The launcher starts containers, so that the node agent never has to fork.
 *
 * Its standard input is a packet socket, and each packet is a plan. It runs the first plan
 * itself, to prepare what all containers inherit. Each later one runs in a child that is PID 1
 * of new PID and mount namespaces. It exits when the socket closes; its children live on.
 */
#define _GNU_SOURCE
#include "plan.h"

#include <err.h>
#include <errno.h>
#include <linux/magic.h>
#include <linux/sched.h>
#include <signal.h>
#include <stdbool.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Kept occupied, so that a plan can dup onto them without hitting a descriptor that it needs. */
enum { RESERVED_FDS = 16 };

/* Reads one plan and its descriptors. Returns false once the node agent has closed the socket. */
static bool receive_plan(struct plan *plan) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof plan->fds)];
    struct iovec body = {plan->bytes, sizeof plan->bytes};
    struct msghdr message = {
        .msg_iov = &body,
        .msg_iovlen = 1,
        .msg_control = control,
        .msg_controllen = sizeof control,
    };
    ssize_t size = recvmsg(STDIN_FILENO, &message, MSG_CMSG_CLOEXEC);
    if (size < 0)
        err(1, "cannot read a plan");
    if (size == 0)
        return false;
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    if (!rights || message.msg_flags & (MSG_TRUNC | MSG_CTRUNC))
        errx(1, "a plan is too large, or came without a stream for its report");
    plan->size = size;
    plan->fd_count = (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int);
    memcpy(plan->fds, CMSG_DATA(rights), plan->fd_count * sizeof(int));
    return true;
}

/* Runs a plan in a child that is PID 1 of new PID and mount namespaces. */
static void spawn(const struct plan *plan) {
    struct clone_args child = {.flags = CLONE_NEWPID | CLONE_NEWNS, .exit_signal = SIGCHLD};
    /* If the last descriptor is a v2 cgroup, start in it. Moving there afterwards would wait for
     * an RCU grace period. */
    int last = plan->fds[plan->fd_count - 1];
    struct statfs kind;
    if (fstatfs(last, &kind) == 0 && kind.f_type == CGROUP2_SUPER_MAGIC) {
        child.flags |= CLONE_INTO_CGROUP;
        child.cgroup = last;
    }
    long pid = syscall(SYS_clone3, &child, sizeof child);
    if (pid < 0)
        report(plan, -1, errno);
    if (pid == 0) {
        /* A child that kept our socket would keep the plans in it waiting after our death. */
        dup2(STDOUT_FILENO, STDIN_FILENO);
        run_plan(plan);
        _exit(0);
    }
}

/* Ignored and blocked signals survive exec, so ours would reach every command. */
static void reset_signals(void) {
    for (int number = 1; number < NSIG; number++)
        signal(number, SIG_DFL);
    sigset_t set;
    sigemptyset(&set);
    sigprocmask(SIG_SETMASK, &set, NULL);
    sigaction(SIGCHLD, &(struct sigaction){.sa_flags = SA_NOCLDWAIT}, NULL);
}

static void ignore(int number) {
    (void)number;
}

int main(void) {
    static struct plan plan;

    reset_signals();
    signal(SIGPIPE, ignore); /* unlike SIG_IGN, a handler ends at exec */
    for (int fd = STDERR_FILENO + 1; fd < RESERVED_FDS; fd++)
        if (dup2(STDOUT_FILENO, fd) < 0)
            err(1, "cannot reserve descriptor %d", fd);

    for (bool first = true; receive_plan(&plan); first = false) {
        if (first)
            run_plan(&plan);
        else
            spawn(&plan);
        for (size_t i = 0; i < plan.fd_count; i++)
            close(plan.fds[i]);
    }
    return 0;
}
