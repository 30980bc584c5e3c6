/* A cgroup for each command, so that its whole tree can be found however it hides. */
#pragma once
#include "base.h"

struct group;

void cgroups_open(void);
/* How often the kernel has killed for memory in this sandbox. */
uint64_t cgroups_oom_kills(void);

/* An empty group, under work/ or, when that is nearly full, under spare/. NULL on failure. */
struct group *group_take(void);
/* Whether a group holds just one task, and is where `group_take` would put it now. */
bool group_suits_tenant(const struct group *group);
/* A group is known by its command's handle until it is empty and goes to another. */
void group_assign(struct group *group, uint64_t owner);
struct group *group_of(uint64_t owner);
struct group *group_share(struct group *group);
void group_drop(struct group *group);

/* As fork. The child is in `group` if `*joined`, and must otherwise call `group_join`. */
pid_t group_fork(const struct group *group, bool *joined);
bool group_join(const struct group *group);
/* The file that moves a process in, or -1. The kernel judges a move by who opened this: version 2
 * wants the init's uid, and version 1 the uid of the process that is moved. */
int group_open_entrance(const struct group *group);
/* One of the group's files, for reading, or -1. */
int group_open(const struct group *group, const char *name);
bool cgroups_are_v2(void);

void group_allow_forks(struct group *group, bool allow);
/* Signal every member but the two that are spared, and return how many that was. */
size_t group_signal(const struct group *group, int signal, pid_t spared, pid_t also_spared);
void group_kill_tracers(const struct group *group);
