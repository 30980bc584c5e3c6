/* PID 1 of a sandbox: it runs commands and moves files for the node. See docs/init.md. */
#include "child.h"
#include "clock.h"
#include "cputime.h"
#include "loop.h"
#include "main_output.h"
#include "names.h"
#include "refusals.h"
#include "server.h"
#include "shell_shim.h"
#include "user.h"

#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>

static int signals;
/* In a user's own guest, commands are ordinary processes, and their root is the real one. */
static bool confined = true;

static void read_signals(void *subject, short events) {
    (void)subject, (void)events;
    struct signalfd_siginfo signal;
    while (read(signals, &signal, sizeof signal) > 0)
        if (signal.ssi_signo == SIGURG)
            clock_follow_freezer();
}

/* Receive signals on a signalfd. PID 1 gets only those that it asks for, so the workload can send
 * it none that matters. */
static bool set_up_signals(void) {
    for (int number = 1; number < NSIG; number++)
        signal(number, SIG_DFL);
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGCHLD);
    sigaddset(&set, SIGURG);
    signals = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
    sigaddset(&set, SIGPIPE);
    return signals >= 0 && sigprocmask(SIG_SETMASK, &set, NULL) == 0;
}

static bool raise_file_limit(void) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) < 0)
        return false;
    files.rlim_cur = files.rlim_max;
    return setrlimit(RLIMIT_NOFILE, &files) == 0;
}

static bool adopt_orphans(void) { return prctl(PR_SET_CHILD_SUBREAPER, 1) == 0; }

static bool parse_options(int argc, char **argv) {
    if (argc < 7 || strcmp(argv[1], "--cpus") || strcmp(argv[3], "--join") ||
        strcmp(argv[5], "--oom-score"))
        return false;
    for (char **option = argv + 7; *option; option++) {
        if (strcmp(*option, "--unconfined") == 0)
            confined = false;
        else if (strcmp(*option, "--connected") == 0)
            server_use_connection();
        else if (strcmp(*option, "--cpuacct") == 0)
            cputime_configure(FD_FIRST_JOIN + atoi(argv[4]));
        else if (strcmp(*option, "--mark-sockets") == 0 && option[1])
            refusals_mark_sockets(atoi(*++option));
        else if (strcmp(*option, "--hold-mb") == 0 && option[1])
            processes_set_max_held(atoi(*++option) * (uint64_t)MIB);
        else if (strcmp(*option, "--names") == 0 && option[1] && option[2] &&
                 names_configure(atoi(option[1]), option[2]))
            option += 2;
        else if (strcmp(*option, "--ulimit") == 0 && option[1] && child_add_limit(option[1]))
            option++;
        else if (strcmp(*option, "--main-output") != 0 || !main_output_open())
            return false;
    }
    child_configure(atoi(argv[2]), atoi(argv[4]), argv[6], confined);
    return !confined || getpid() == 1;
}

int main(int argc, char **argv) {
    if (argc == 2 && strcmp(argv[0], SHELL_SHIM_NAME) == 0)
        return shell_shim_main(atoi(argv[1]));
    if (!parse_options(argc, argv)) {
        fputs("usage, as PID 1 of a sandbox: dsec-init --cpus N --join K --oom-score S\n", stderr);
        return 2;
    }
    umask(022);
    cgroups_open();
    if (prctl(PR_SET_DUMPABLE, 0) < 0 || !(confined ? bound_capabilities() : adopt_orphans()) ||
        !set_up_signals() || !raise_file_limit() || !server_open()) {
        perror("dsec-init: cannot start");
        return 1;
    }
    for (;;) {
        loop_watch(signals, POLLIN, read_signals, NULL);
        processes_watch();
        orphans_watch();
        refusals_watch();
        names_watch();
        server_watch();
        loop_wait();
        processes_step();
        server_step();
    }
}
