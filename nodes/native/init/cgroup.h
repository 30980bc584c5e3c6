/* A cgroup for each command, so that its whole tree can be found however it hides. */
#pragma once
#include "base.h"

struct group;

void cgroups_open(void);
/* How often the kernel has killed for memory in this sandbox. */
uint64_t cgroups_oom_kills(void);

/* An empty group, under work/ or, when that is nearly full, under spare/. NULL on failure. */
struct group *group_take(void);
/* Whether a shell's next command can use its group: it holds only the shell, and is in the pool
 * that `group_take` would choose. */
bool group_is_reusable(const struct group *group);
/* Record the handle of a group's command. It stays until the group is empty and is reused. */
void group_assign(struct group *group, uint64_t owner);
struct group *group_of(uint64_t owner);
/* That group's path in the sandbox's cgroup, or "" if there is none. */
const char *group_path_of(uint64_t owner);
/* Take and drop a reference. An empty group with none can be reused. */
struct group *group_ref(struct group *group);
void group_unref(struct group *group);

/* As fork. The child is in `group` if `*joined`, and must otherwise call `group_join`. */
pid_t group_fork(const struct group *group, bool *joined);
bool group_join(const struct group *group);
/* Open the file that moves a process in, or return -1. The kernel checks who opened it: cgroup v2
 * wants the init's uid, and v1 the uid of the process that is moved. */
int group_open_join_file(const struct group *group);
/* One of the group's files, for reading, or -1. */
int group_open(const struct group *group, const char *name);
bool cgroups_are_v2(void);

void group_allow_forks(struct group *group, bool allow);
/* Signal every member but the two that are spared, and return how many that was. */
size_t group_signal(const struct group *group, int signal, pid_t spared, pid_t also_spared);
void group_kill_tracers(const struct group *group);
