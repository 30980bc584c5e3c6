#include "process.h"

#include "child.h"
#include "courier.h"
#include "loop.h"

#include <sys/wait.h>

/* The init's memory is outside the workload's limits, so it has one of its own. */
#define MAX_HELD_BYTES (512 * MIB)
#define KILL_PERIOD_US 1000
#define SHELL_GRACE_US 2000000

struct process *processes;

static bool is_doomed(const struct process *process) {
    return process->state.flags & (STATE_TIMED_OUT | STATE_KILLED);
}

struct process *process_find(uint64_t handle) {
    struct process *process = processes;
    while (process && (process->released || process->handle != handle))
        process = process->next;
    return process;
}

static bool has_room(const struct spawn *spawn) {
    uint64_t count = 0, bytes = UINT64_C(2) * spawn->max_output;
    for (const struct process *process = processes; process; process = process->next, count++) {
        const struct streams *streams = &process->streams;
        bytes += streams->in.fd < 0 ? 0 : MIN(streams->in.ring.size, streams->in.ring.tail);
        for (const struct output *output = streams->out; output < streams->out + 2; output++) {
            uint64_t capacity = output->ring.head + output->ring.tail;
            bytes += output->fd < 0 ? MIN(output->ring.size, capacity) : capacity;
        }
    }
    return count < MAX_PROCESSES && bytes <= MAX_HELD_BYTES;
}

static void destroy(struct process *process) {
    streams_free(&process->streams);
    close_fd(&process->report);
    free(process->user);
    free(process->subject);
    free(process);
}

/* A shell and its command share a cgroup, which must hold nothing from earlier commands. */
static struct group *choose_group(const struct process *shell) {
    return shell && group_suits_tenant(shell->group) ? group_share(shell->group) : group_take();
}

static bool start(struct process *process, const struct request *request) {
    struct child child = {.request = request, .process = process, .report = -1};
    int report[2];
    if (streams_open(&process->streams, request, child.stdio) && process->user &&
        pipe2(report, O_CLOEXEC | O_NONBLOCK) == 0) {
        process->report = report[0];
        child.report = report[1];
        process->group = choose_group(process->shell);
    }
    if (process->group && (process->pid = group_fork(process->group, &child.joined)) == 0)
        child_run(&child);
    if (process->pid < 0)
        group_drop(process->group);
    for (int i = 0; i < 3; i++)
        close_fd(&child.stdio[i]);
    close_fd(&child.report);
    return process->pid > 0;
}

static enum status check_shell(struct process *shell) {
    if (shell && process_ended(shell))
        process_release(shell); /* so that its handle can name a fresh one */
    if (!shell || shell->released)
        return NO_SHELL;
    return shell->command || is_doomed(shell) ? SHELL_BUSY : OK;
}

enum status process_spawn(const struct request *request) {
    const struct spawn *spawn = &request->spawn;
    if (process_find(spawn->handle))
        return OK;
    struct process *shell = NULL;
    if (spawn->kind == KIND_SHELL_COMMAND) {
        enum status status = check_shell(shell = process_find(spawn->shell));
        if (status != OK)
            return status;
    }

    struct process *process = has_room(spawn) ? malloc(sizeof *process) : NULL;
    if (!process)
        return FULL;
    uint64_t now = now_us();
    *process = (struct process){
        .handle = spawn->handle,
        .user = strdup(shell ? shell->user : request->user),
        .report = -1,
        .started_us = now,
        .deadline_us = spawn->timeout_ms ? now + spawn->timeout_ms * 1000 : NEVER,
        .oom_kills = cgroups_oom_kills(),
        .shell = shell,
    };
    if (!start(process, request)) {
        destroy(process);
        return FULL;
    }
    if (shell) {
        shell->command = process;
        group_drop(shell->group);
        shell->group = group_share(process->group);
    }
    struct process **end = &processes;
    while (*end)
        end = &(*end)->next;
    *end = process;

    bool close = !(spawn->flags & (SPAWN_OPEN_STDIN | SPAWN_TTY));
    input_feed(&process->streams.in, 0, request->data, request->data_size, close);
    return OK;
}

static void signal_main(const struct process *process, int signal) {
    if (process->pid)
        kill(process->pid, signal);
}

void process_signal(struct process *process, int signal) {
    if (process->shell)
        group_signal(process->group, signal, process->pid, process->shell->pid);
    else if (process->pid && kill(-process->pid, signal) < 0)
        signal_main(process, signal); /* too young to lead a group */
}

static void doom(struct process *process, uint8_t reason) {
    if (!process->pid || is_doomed(process))
        return;
    process->state.flags |= reason;
    if (process->shell) {
        signal_main(process, SIGNAL_ABORT);
        process->grace_us = now_us() + SHELL_GRACE_US;
    } else {
        signal_main(process, SIGKILL); /* it may not have joined its cgroup yet */
    }
    loop_wake_at(0);
}

void process_kill(struct process *process) { doom(process, STATE_KILLED); }

void process_release(struct process *process) {
    process->released = true;
    process_kill(process);
    loop_wake_at(0);
}

static void read_failure(struct process *process) {
    struct failure failure;
    ssize_t size = read(process->report, &failure, sizeof failure) - (ssize_t)sizeof failure.cause;
    close_fd(&process->report);
    if (size < 0 || size != failure.cause.subject_size || !(process->subject = malloc(size + 1)))
        return;
    memcpy(process->subject, failure.subject, size);
    process->state.cause = failure.cause;
}

static void finish(struct process *process) {
    process->state.duration_us = now_us() - process->started_us;
    process->state.flags |= STATE_ENDED;
    if (cgroups_oom_kills() > process->oom_kills)
        process->state.flags |= STATE_OOM_KILLED;
    read_failure(process);
    streams_finish(&process->streams);
    if (is_doomed(process))
        group_allow_forks(process->group, true);
    group_drop(process->group);
    if (process->shell && is_doomed(process))
        process->state.wait_status = SIGKILL; /* the courier's own says nothing of the command */
    if (process->shell)
        process->shell->command = NULL;
    process->shell = NULL;
}

/* A shell command's main process is its courier. Returns whether the shell has let go of it. */
static bool settle_with_shell(struct process *process) {
    struct process *shell = process->shell;
    if (!shell->pid || (is_doomed(process) && now_us() >= process->grace_us))
        signal_main(process, SIGKILL);
    if (process->pid)
        return false;
    if (WIFSIGNALED(process->state.wait_status)) {
        /* The courier never saw the prompt again: the command ends with the shell. */
        signal_main(shell, SIGKILL);
        if (shell->pid)
            return false;
        process->state.wait_status = shell->state.wait_status;
    }
    return true;
}

/* Kill what a doomed process has left. Returns whether there was nothing. */
static bool sweep(const struct process *process) {
    const struct process *shell = process->shell;
    if (shell && poll(&(struct pollfd){.fd = process->report}, 1, 0) <= 0)
        return false; /* see SIGNAL_ABORT */
    group_allow_forks(process->group, false);
    pid_t courier = shell ? process->pid : 0;
    return group_signal(process->group, SIGKILL, courier, shell ? shell->pid : 0) == 0;
}

static void step(struct process *process) {
    if (now_us() >= process->deadline_us)
        doom(process, STATE_TIMED_OUT);
    bool over = process->shell ? settle_with_shell(process) : !process->pid && !process->command;
    if ((!is_doomed(process) || sweep(process)) && over)
        finish(process);
}

static void reap(void) {
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | __WALL)) > 0;)
        for (struct process *process = processes; process; process = process->next)
            if (process->pid == pid) {
                process->pid = 0;
                process->state.wait_status = status;
            }
}

void processes_step(void) {
    reap();
    /* Commands first: a shell that ended one by exiting must be seen to end in the same turn. */
    for (struct process *process = processes; process; process = process->next)
        if (process->shell)
            step(process);
    for (struct process **link = &processes, *process; (process = *link);) {
        if (!process->shell && !process_ended(process))
            step(process);
        if (process->released && process_ended(process)) {
            *link = process->next;
            destroy(process);
        } else {
            link = &process->next;
        }
    }
}

void processes_watch(void) {
    for (struct process *process = processes; process; process = process->next) {
        streams_watch(&process->streams);
        if (!process_ended(process) && is_doomed(process))
            loop_wake_at(now_us() + KILL_PERIOD_US);
        else if (process->pid)
            loop_wake_at(process->deadline_us);
    }
}
