#include "refusals.h"

#include "copy_up.h"
#include "loop.h"

#include <linux/audit.h>
#include <linux/seccomp.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

/* The init's time is outside the workload's limits. Past this rate, the callers wait. */
#define MAX_PER_PERIOD 100
#define PERIOD_US 100000
/* A 32-bit x86 program numbers its calls otherwise, so they are reported with this bit. */
#define I386_BIT (1 << 16)
#define I386_IOCTL (I386_BIT | 54)
#define I386_SETXATTR (I386_BIT | 226)
#define I386_SOCKET (I386_BIT | 359)

struct refusal refusals[MAX_REFUSALS];
size_t refusal_count;
static uint64_t period_end_us;
static unsigned in_period;
static int socket_mark = -1;

void refusals_mark_sockets(int fd) { socket_mark = fd; }

static void count(int32_t call, uint32_t request) {
    struct refusal *entry = refusals, *end = refusals + refusal_count;
    while (entry < end && (entry->call != call || entry->request != request))
        entry++;
    if (entry == end && call >= 0 && refusal_count >= MAX_REFUSALS - 1) {
        count(-1, 0);
        return;
    }
    if (entry == end)
        refusals[refusal_count++] = (struct refusal){call, request, 0};
    entry->count += entry->count < UINT32_MAX;
}

/* Once poll has seen a call, receiving does not block: it fails if the caller has gone. */
static void answer_call(void *subject, short events) {
    (void)subject, (void)events;
    if (now_us() >= period_end_us) {
        period_end_us = now_us() + PERIOD_US;
        in_period = 0;
    }
    in_period++;
    struct seccomp_notif call = {0};
    if (ioctl(FD_REFUSALS, SECCOMP_IOCTL_NOTIF_RECV, &call) < 0)
        return;
    int32_t number = call.data.nr | (call.data.arch == AUDIT_ARCH_I386 ? I386_BIT : 0);
    if (number == SYS_setxattr || number == I386_SETXATTR) {
        copy_up_start(&call);
        return;
    }
    struct seccomp_notif_resp answer = {.id = call.id};
    if ((number == SYS_socket || number == I386_SOCKET) && pwrite(socket_mark, "1", 1, 0) == 1) {
        answer.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
    } else {
        count(number, number == SYS_ioctl || number == I386_IOCTL ? call.data.args[1] : 0);
        answer.error = -EPERM;
    }
    ioctl(FD_REFUSALS, SECCOMP_IOCTL_NOTIF_SEND, &answer);
}

void refusals_watch(void) {
    if (copy_up_is_running())
        return;
    if (in_period < MAX_PER_PERIOD || now_us() >= period_end_us)
        loop_watch(FD_REFUSALS, POLLIN, answer_call, NULL);
    else
        loop_wake_at(period_end_us);
}
