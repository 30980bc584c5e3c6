/* The CPU time of one command's whole tree.
 *
 * On cgroup v2 the command's own cgroup counts it. On v1 that is in another hierarchy, so a command
 * whose time is wanted gets a second cgroup, in cpuacct. */
#pragma once
#include "cgroup.h"

struct cputime {
    bool counting;
    unsigned number;  /* on v1: names its cgroup */
    uint64_t base_us; /* on v2: what the cgroup's earlier commands used */
    uint64_t used_us;
};

/* On v1, `folder` is the sandbox's cpuacct cgroup. */
void cputime_configure(int folder);
/* Begin to count, before the command has a process. */
bool cputime_start(struct cputime *cputime, const struct group *group);
/* Have a process counted; 0 is the caller. On v1 the caller needs that process's uid. */
bool cputime_join(const struct cputime *cputime, pid_t pid);
/* The time so far or, once stopped, until then. 0 if it was never counted. */
uint64_t cputime_read(struct cputime *cputime, const struct group *group);
void cputime_stop(struct cputime *cputime, const struct group *group);
