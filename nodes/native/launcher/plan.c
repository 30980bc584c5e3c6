/* Runs a plan: decodes each step's arguments, and makes its system call. */
#define _GNU_SOURCE
#include "plan.h"

#include "builtins.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdbool.h>
#include <unistd.h>

enum { MAX_STEPS = 4096, MAX_ARGUMENTS = 6, MAX_VECTOR_WORDS = 256, CHILD_STACK_BYTES = 32768 };

struct run {
    const struct plan *plan;
    size_t offset, repeat_offset;
    int step, repeat_step;
    int childs_last_step, decoded_step; /* with `failed`, how far a child must get, and got */
    bool failed;
    size_t words_used;
    long words[MAX_VECTOR_WORDS]; /* the current step's vectors */
    long results[MAX_STEPS];
};

void report(const struct plan *plan, int step, int error) {
    struct report record = {step, error};
    /* This fails only if the agent is gone, and its successor will find what was made. */
    ssize_t written = write(plan->fds[0], &record, sizeof record);
    (void)written;
}

static _Noreturn void fail(struct run *run, int error) {
    run->failed = true;
    report(run->plan, run->step, error);
    _exit(1);
}

static void require(struct run *run, int well_formed) {
    if (!well_formed)
        fail(run, EBADMSG);
}

/* Returns the next `size` bytes of the plan, and skips their padding. */
static const void *read_bytes(struct run *run, size_t size) {
    size_t padded = (size + 7) & ~(size_t)7;
    require(run, padded <= run->plan->size - run->offset);
    run->offset += padded;
    return run->plan->bytes + run->offset - padded;
}

static long read_argument(struct run *run) {
    const struct item *item = read_bytes(run, sizeof *item);
    switch (item->kind) {
    case NUMBER:
        return item->value;
    case BYTES:
        return (long)read_bytes(run, item->size);
    case RESULT:
        require(run, item->value >= 0 && item->value < run->step);
        return run->results[item->value];
    case PASSED:
        require(run, (uint64_t)item->value < run->plan->fd_count);
        return run->plan->fds[item->value];
    case VECTOR: {
        require(run, item->size > 0 && item->size <= MAX_VECTOR_WORDS - run->words_used);
        long *vector = run->words + run->words_used;
        run->words_used += item->size;
        for (uint32_t i = 0; i < item->size; i++)
            vector[i] = read_argument(run);
        return (long)vector;
    }
    default:
        fail(run, EBADMSG);
    }
}

static void run_step(struct run *run);

static int run_childs_steps(void *shared) {
    struct run *run = shared;
    while (run->step < run->childs_last_step) {
        run->step++;
        run_step(run);
    }
    return 0;
}

/* The child shares `run`, so once it has exec'd or exited, we go on from its last step. */
static long in_child(struct run *run, int flags, int steps) {
    _Alignas(16) char stack[CHILD_STACK_BYTES];
    run->childs_last_step = run->step + steps;
    long pid = clone(run_childs_steps, stack + sizeof stack, flags | CLONE_VM | CLONE_VFORK, run);
    if (run->failed)
        _exit(1);
    if (pid > 0 && run->decoded_step != run->childs_last_step)
        fail(run, EINTR); /* it was killed */
    return pid;
}

static long perform(struct run *run, long call, const long *args) {
    switch (call) {
    case NEW_USER_NAMESPACE:
        return new_user_namespace();
    case IN_CHILD:
        return in_child(run, args[0], args[1]);
    case REPEAT:
        run->repeat_step = run->step;
        run->repeat_offset = run->offset;
        return 0;
    case REMOVE_CGROUP:
        return remove_cgroup(AT_FDCWD, (const char *)args[0]);
    case SAVE_TEXT:
        return save_text(args[0]);
    case EXPECT_TEXT:
        return expect_text(args[0], (const char *)args[1]);
    case KILL_ON_ORDER:
        return kill_on_order(run->plan->fds[0], args[0]);
    default:
        return syscall(call, args[0], args[1], args[2], args[3], args[4], args[5]);
    }
}

static void run_step(struct run *run) {
    int step = run->step;
    const struct item *call = read_bytes(run, sizeof *call);
    require(run, call->kind == CALL && call->size <= MAX_ARGUMENTS && step < MAX_STEPS);
    long args[MAX_ARGUMENTS] = {0};
    run->words_used = 0;
    for (uint32_t i = 0; i < call->size; i++)
        args[i] = read_argument(run);
    run->decoded_step = step;
    if (run->offset == run->plan->size)
        report(run->plan, step, 0);
    if ((run->results[step] = perform(run, call->value, args)) == -1)
        fail(run, errno);
}

void run_plan(const struct plan *plan) {
    struct run run; /* no initialiser: it would touch pages of results that few plans reach */
    run.plan = plan;
    run.offset = run.repeat_offset = 0;
    run.failed = false;
    for (run.step = 0; run.offset < plan->size; run.step++) {
        run_step(&run);
        if (run.offset == plan->size && run.repeat_offset) {
            run.offset = run.repeat_offset;
            run.step = run.repeat_step;
        }
    }
}
