/* PID 1 of a sandbox: it runs commands and moves files for the node. See docs/init.md. */
#include "child.h"
#include "courier.h"
#include "loop.h"
#include "refusals.h"
#include "server.h"
#include "user.h"

#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>

static int child_signals;

static void clear_signal(void *subject, short events) {
    (void)subject, (void)events;
    struct signalfd_siginfo signal;
    while (read(child_signals, &signal, sizeof signal) > 0)
        continue;
}

/* PID 1 gets no signal that it has not asked for, so the workload can send it none that matters. */
static bool take_signals(void) {
    for (int number = 1; number < NSIG; number++)
        signal(number, SIG_DFL);
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGCHLD);
    child_signals = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
    sigaddset(&set, SIGPIPE);
    return child_signals >= 0 && sigprocmask(SIG_SETMASK, &set, NULL) == 0;
}

static bool allow_all_files(void) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) < 0)
        return false;
    files.rlim_cur = files.rlim_max;
    return setrlimit(RLIMIT_NOFILE, &files) == 0;
}

int main(int argc, char **argv) {
    if (argc == 2 && strcmp(argv[0], COURIER_NAME) == 0)
        return courier_main(atoi(argv[1]));
    if (argc != 5 || strcmp(argv[1], "--cpus") || strcmp(argv[3], "--join") || getpid() != 1) {
        fputs("usage, as PID 1 of a sandbox: dsec-init --cpus N --join K\n", stderr);
        return 2;
    }
    children_configure(atoi(argv[2]), atoi(argv[4]));
    umask(022);
    cgroups_open();
    if (prctl(PR_SET_DUMPABLE, 0) < 0 || !bound_capabilities() || !take_signals() ||
        !allow_all_files() || !server_open()) {
        perror("dsec-init: cannot start");
        return 1;
    }
    for (;;) {
        loop_watch(child_signals, POLLIN, clear_signal, NULL);
        processes_watch();
        orphans_watch();
        refusals_watch();
        server_watch();
        loop_wait();
        processes_step();
        server_step();
    }
}
