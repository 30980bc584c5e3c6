/* A plan is a list of system calls, written by dsec_nodes/isolation/plan.py.
 *
 * It is a sequence of items, each padded to 8 bytes, in the machine's byte order. A step is a
 * CALL item followed by its arguments. Only the node agent, which is root already, writes plans.
 */
#ifndef DSEC_PLAN_H
#define DSEC_PLAN_H

#include <stddef.h>
#include <stdint.h>

enum { MAX_PLAN_BYTES = 200 * 1024, MAX_PLAN_FDS = 96 };

enum kind {
    CALL,   /* value: a system call's number, or a builtin; size: how many arguments */
    NUMBER, /* value */
    BYTES,  /* a pointer to the `size` bytes that follow */
    RESULT, /* what step number `value` returned */
    PASSED, /* descriptor number `value` of those that came with the plan */
    VECTOR, /* a pointer to an array of the `size` arguments that follow */
};

/* The steps that are no system call. builtins.h describes those that have no comment here. */
enum builtin {
    NEW_USER_NAMESPACE = -1,
    IN_CHILD = -2, /* (clone flags, N): a child runs the next N steps. Returns its pid */
    REPEAT = -3,   /* the rest of the plan runs again and again, until a step fails */
    REMOVE_CGROUP = -4,
    SAVE_TEXT = -5,
    EXPECT_TEXT = -6,
    KILL_ON_ORDER = -7, /* (pid): the order comes on the stream for reports */
};

struct item {
    uint32_t kind;
    uint32_t size;
    int64_t value;
};

/* How a plan went: the step that failed, and its errno. A report with error 0 is sent just before
 * the last step. That is usually an exec, whose success only closes the stream, so without this
 * report it would look the same as being killed half way. A plan that repeats sends one each time. */
struct report {
    int32_t step;
    int32_t error;
};

struct plan {
    _Alignas(struct item) char bytes[MAX_PLAN_BYTES];
    size_t size;
    int fds[MAX_PLAN_FDS]; /* the first is the stream for reports */
    size_t fd_count;
};

void report(const struct plan *plan, int step, int error);

/* Runs the steps in this process. If one fails, reports it and exits. */
void run_plan(const struct plan *plan);

#endif
