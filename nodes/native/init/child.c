#include "child.h"

#include "applets.h"
#include "main_output.h"
#include "shell_shim.h"
#include "user.h"

#include <sched.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/utsname.h>

#define DEFAULT_PATH "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
/* As under Docker. Above this, programs that close every possible descriptor take minutes. */
#define SOFT_FILE_LIMIT (1 << 20)
/* Where a program that the node has passed finds its own file. */
#define FD_EXECUTABLE 3

static int cpu_count, join_count;
static const char *oom_score;
static bool confined;
static int report = -1;
static struct {
    bool given;
    long long soft, hard; /* -1 is RLIM_INFINITY */
} limits[RLIM_NLIMITS];

void child_configure(int cpus, int joins, const char *score, bool confine) {
    cpu_count = cpus;
    join_count = joins;
    oom_score = score;
    confined = confine;
}

bool child_add_limit(const char *text) {
    char *end;
    unsigned long resource = strtoul(text, &end, 10);
    if (resource >= COUNT(limits) || *end != ':')
        return false;
    limits[resource].soft = strtoll(end + 1, &end, 10);
    limits[resource].hard = *end == ':' ? strtoll(end + 1, &end, 10) : -1;
    return limits[resource].given = *end == '\0';
}

void child_fail(enum stage stage, const char *subject) {
    int error = errno;
    struct failure failure = {.cause = {stage, error, strnlen(subject, MAX_SUBJECT)}};
    memcpy(failure.subject, subject, failure.cause.subject_size);
    write_all(report, &failure, sizeof failure.cause + failure.cause.subject_size);
    if (stage == STAGE_APPLET)
        _exit(1);
    bool missing = stage == STAGE_EXEC && error == ENOENT;
    const char *reason = strerror(error);
    if (stage == STAGE_USER)
        reason = error == EINVAL ? "its id is out of range" : "no such user or group";
    dprintf(STDERR_FILENO, "dsec: %.*s: %s\n", MAX_SUBJECT, subject,
            missing ? "command not found" : reason);
    _exit(missing ? 127 : 126);
}

/* Only for steps that no workload can make fail: these count as the platform's fault. */
static void must(bool succeeded, const char *step) {
    if (!succeeded)
        child_fail(STAGE_SETUP, step);
}

/* Limit the CPU affinity, so that nproc reports the sandbox's CPUs. Starting from the current CPU
 * spreads the commands out. */
static void narrow_affinity(void) {
    cpu_set_t allowed, chosen;
    if (sched_getaffinity(0, sizeof allowed, &allowed) < 0 || CPU_COUNT(&allowed) <= cpu_count)
        return;
    CPU_ZERO(&chosen);
    int cpu = sched_getcpu();
    for (int left = cpu_count; left > 0; cpu = (cpu + 1) % CPU_SETSIZE)
        if (CPU_ISSET(cpu, &allowed)) {
            CPU_SET(cpu, &chosen);
            left--;
        }
    must(sched_setaffinity(0, sizeof chosen, &chosen) == 0, "sched_setaffinity");
}

void child_join_cgroups(const struct group *group, bool joined) {
    must(joined || group_join(group), "joining the command's cgroup");
    for (int i = 0; i < join_count; i++)
        must(write_all(FD_FIRST_JOIN + i, "0", 1), "joining the sandbox's cgroups");
}

static void enter_limits(const struct child *child) {
    child_join_cgroups(child->process->group, child->joined);
    /* The namespace's root must be the cpuacct cgroup that /sys shows, not the command's below it.
     * A shell shim stays outside, as it moves its shell between cgroups. */
    bool is_shim = child->request->spawn.kind == KIND_SHELL_COMMAND;
    must(!confined || is_shim || unshare(CLONE_NEWCGROUP) == 0, "unshare");
    must(cputime_join(&child->process->cputime, 0), "joining the command's cpuacct cgroup");
    narrow_affinity();
    /* Only a preference: when the host runs out of memory, the workload goes before the node. */
    write_setting(AT_FDCWD, "/proc/self/oom_score_adj", oom_score);
}

static void set_up_stdio(const struct child *child) {
    must(setsid() >= 0, "setsid");
    for (int fd = 0; fd < 3; fd++)
        must(child->stdio[fd] < 0 || dup2(child->stdio[fd], fd) == fd, "dup2");
    if (child->request->spawn.flags & SPAWN_TTY && ioctl(STDIN_FILENO, TIOCSCTTY, 0) < 0)
        child_fail(STAGE_EXEC, "taking the terminal");
}

/* Close the init's descriptors. This must precede any open of a path that the workload chose, as
 * /proc/self/fd/N would lead out of the sandbox. */
static void close_init_fds(const struct request *request) {
    int next = FD_LISTENER;
    if (request->spawn.kind == KIND_EXEC_PASSED)
        must(dup2(request->passed, next++) == FD_EXECUTABLE, "dup2");
    must(dup3(report, next, O_CLOEXEC) >= 0, "dup3");
    report = next;
    closefrom(report + 1);

    struct rlimit files;
    must(getrlimit(RLIMIT_NOFILE, &files) == 0, "getrlimit");
    files.rlim_cur = MIN(files.rlim_max, SOFT_FILE_LIMIT);
    must(setrlimit(RLIMIT_NOFILE, &files) == 0, "setrlimit");
}

/* No limit can go above the init's own hard one. */
static void set_limits(void) {
    for (size_t resource = 0; resource < COUNT(limits); resource++) {
        struct rlimit limit;
        if (!limits[resource].given)
            continue;
        must(getrlimit(resource, &limit) == 0, "getrlimit");
        limit.rlim_max = MIN(limit.rlim_max, (rlim_t)limits[resource].hard);
        limit.rlim_cur = MIN(limit.rlim_max, (rlim_t)limits[resource].soft);
        must(setrlimit(resource, &limit) == 0, "setrlimit");
    }
}

/* Unblock all signals. An applet ignores them, as the workload may signal all of its processes. */
static void unblock_signals(enum kind kind) {
    for (int number = 1; kind == KIND_APPLET && number < NSIG; number++)
        signal(number, SIG_IGN);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
}

static _Noreturn void fail_as_user(const struct child *child) {
    child_fail(STAGE_USER, *child->process->user ? child->process->user : "root");
}

static struct user find_user(const struct child *child) {
    struct user user;
    if (!user_find(&user, child->process->user)) {
        errno = ENOENT;
        fail_as_user(child);
    }
    return user;
}

/* Take the shell's own ids, whatever /etc/passwd says now, so that it can open the shim's files. */
static bool become_user_of(pid_t shell) {
    char path[32];
    struct stat folder;
    snprintf(path, sizeof path, "/proc/%d", shell);
    if (stat(path, &folder) == 0)
        return user_become(&(struct user){.uid = folder.st_uid, .gid = folder.st_gid});
    errno = ESRCH;
    return false;
}

static _Noreturn void run_shell_shim(const struct child *child) {
    const struct process *process = child->process, *shell = process->shell;
    bool moves = shell->group != process->group;
    int join_file = moves && cgroups_are_v2() ? group_open_join_file(process->group) : -1;
    if (!become_user_of(shell->pid))
        child_fail(STAGE_EXEC, "reaching the shell");
    if (moves && !cgroups_are_v2())
        join_file = group_open_join_file(process->group);
    if ((moves && dprintf(join_file, "%d", shell->pid) <= 0) ||
        !cputime_join(&process->cputime, shell->pid))
        child_fail(STAGE_EXEC, "reaching the shell");
    shell_shim_exec(shell->pid, shell->streams.in.fd, child->notify, &report,
                    child->request->arguments);
    child_fail(STAGE_EXEC, "reaching the shell");
}

/* Point at `count` strings and step over them, with a free slot before and after the list. */
static char **list_strings(char **strings, uint32_t count) {
    char **list = calloc((size_t)count + 3, sizeof *list);
    must(list, "calloc");
    for (uint32_t i = 1; i <= count; i++, *strings = next_string(*strings))
        list[i] = *strings;
    return list + 1;
}

/* Add those of Docker's default variables that the request lacks. */
static void add_default_variables(const struct user *user) {
    struct utsname system;
    must(uname(&system) == 0 && setenv("HOSTNAME", system.nodename, false) == 0 &&
             setenv("HOME", user->home, false) == 0 && setenv("PATH", DEFAULT_PATH, false) == 0,
         "env");
}

/* /bin comes first, and PATH only if nothing is there. Otherwise a new file early in PATH would
 * take the place of a protected shell. */
static _Noreturn void exec_script(char **arguments) {
    static char *const shells[] = {"/bin/bash", "/bin/sh"};
    char **argv = arguments - 1;
    for (size_t i = 0; i < COUNT(shells); i++) {
        argv[0] = shells[i];
        execvp(argv[0], argv);
        if (errno == ENOENT) {
            argv[0] += strlen("/bin/");
            execvp(argv[0], argv);
        }
        if (errno != ENOENT && errno != EACCES)
            break;
    }
    child_fail(STAGE_EXEC, argv[0]);
}

void child_run(const struct child *child) {
    const struct request *request = child->request;
    const struct spawn *spawn = &request->spawn;
    report = child->report;
    must(drop_ptrace_capability(), "capset");
    set_up_stdio(child);
    enter_limits(child);
    if (spawn->kind == KIND_SHELL_COMMAND)
        run_shell_shim(child);
    close_init_fds(request);
    unblock_signals(spawn->kind);

    struct user user = find_user(child);
    if (spawn->flags & SPAWN_MAKE_CWD && access(request->cwd, F_OK) < 0) {
        must(setresgid(0, 0, 0) == 0 && setresuid(0, 0, 0) == 0, "becoming root");
        if (!make_folders(request->cwd))
            child_fail(STAGE_CWD, request->cwd);
    }
    if (!user_become(&user))
        fail_as_user(child);
    if (chdir(request->cwd) < 0)
        child_fail(STAGE_CWD, request->cwd);

    char *strings = request->arguments;
    char **argv = list_strings(&strings, spawn->argc);
    if (spawn->kind == KIND_APPLET)
        applet_run(spawn->argc, argv);

    if (request->files) {
        write_files(request->files, request->with_files.files_size);
        closefrom(report + 1);
    }

    environ = list_strings(&strings, spawn->envc);
    add_default_variables(&user);
    if ((spawn->flags & (SPAWN_MAIN | SPAWN_TTY)) == SPAWN_MAIN)
        main_output_attach();
    set_limits();
    if (spawn->kind == KIND_SCRIPT)
        exec_script(argv);
    if (spawn->kind == KIND_EXEC_PASSED)
        fexecve(FD_EXECUTABLE, argv, environ);
    else
        execvp(argv[0], argv);
    child_fail(STAGE_EXEC, argv[0]);
}
