#include "cgroup.h"

#include "tracer.h"

#include <linux/magic.h>
#include <linux/sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/vfs.h>

/* With no more free pids than this, or than a quarter of the limit, work/ counts as full. */
#define MIN_FREE_PIDS 8

struct group {
    struct group *next; /* a circular list */
    struct pool *pool;
    unsigned users;
    uint64_t owner;     /* the handle of the command whose tree this is */
    bool forks_blocked; /* pids.max is 0 */
    char path[24];
};

static struct pool {
    const char *name;
    struct group *latest;
    unsigned count;
    int64_t limit;
} work = {.name = "work"}, spare = {.name = "spare"};
static bool v2;

static const char *file_of(const char *folder, const char *name) {
    static char path[64];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return path;
}

/* "max", and what cannot be read, count as very many. */
static int64_t read_count(const char *folder, const char *name) {
    char text[24] = "", *end;
    int fd = openat(FD_CGROUP, file_of(folder, name), O_RDONLY | O_CLOEXEC);
    ssize_t size = read(fd, text, sizeof text - 1);
    close_fd(&fd);
    int64_t count = strtoll(text, &end, 10);
    return size > 0 && end != text ? count : INT32_MAX;
}

void cgroups_open(void) {
    struct statfs filesystem;
    work.limit = read_count(work.name, "pids.max");
    spare.limit = read_count(spare.name, "pids.max");
    v2 = fstatfs(FD_CGROUP, &filesystem) == 0 && filesystem.f_type == CGROUP2_SUPER_MAGIC;
    if (v2) {
        write_setting(FD_CGROUP, "work/cgroup.subtree_control", "+pids");
        write_setting(FD_CGROUP, "spare/cgroup.subtree_control", "+pids");
    }
}

bool cgroups_are_v2(void) { return v2; }

uint64_t cgroups_oom_kills(void) {
    static const char key[] = "oom_kill ";
    char text[256] = "";
    const char *line = pread(FD_OOM, text, sizeof text - 1, 0) > 0 ? strstr(text, key) : NULL;
    return line ? strtoull(line + strlen(key), NULL, 10) : 0;
}

static struct pool *choose_pool(void) {
    int64_t room = work.limit - read_count(work.name, "pids.current");
    if (room > MIN(MIN_FREE_PIDS, work.limit / 4))
        return &work;
    int64_t allowance = spare.limit - read_count(spare.name, "pids.current");
    return allowance > room ? &spare : &work;
}

static const char *join_file_of(const struct group *group) {
    /* Moving one thread, unlike moving a process, need not wait for an RCU grace period. */
    return file_of(group->path, v2 ? "cgroup.procs" : "tasks");
}

static struct group *make_group(struct pool *pool) {
    struct group *group = calloc(1, sizeof *group);
    if (!group)
        return NULL;
    bool made, existed;
    do { /* an earlier init may have left groups, and an empty one will do */
        snprintf(group->path, sizeof group->path, "%s/%u", pool->name, pool->count++);
        made = mkdirat(FD_CGROUP, group->path, 0755) == 0;
        existed = !made && errno == EEXIST;
    } while (existed && read_count(group->path, "pids.current") != 0);
    group->forks_blocked = existed; /* as they may be */
    /* Any uid may enter, for persistent shells. Only the init's children can name the file. */
    if (!(made || existed) || (!v2 && fchmodat(FD_CGROUP, join_file_of(group), 0666, 0) < 0)) {
        free(group);
        return NULL;
    }
    group->pool = pool;
    group->next = pool->latest ? pool->latest->next : group;
    if (pool->latest)
        pool->latest->next = group;
    return group;
}

/* On v2, the node may freeze single groups. */
static bool is_frozen(const struct group *group) {
    return v2 && read_count(group->path, "cgroup.freeze") == 1;
}

static struct group *find_empty(const struct pool *pool) {
    for (struct group *group = pool->latest; group; group = group->next) {
        if (group->users == 0 && read_count(group->path, "pids.current") == 0 && !is_frozen(group))
            return group;
        if (group->next == pool->latest)
            break;
    }
    return NULL;
}

struct group *group_take(void) {
    struct pool *pool = choose_pool();
    struct group *group = find_empty(pool);
    if (!group && !(group = make_group(pool)))
        return NULL;
    return group_ref(pool->latest = group);
}

bool group_is_reusable(const struct group *group) {
    return group->pool == choose_pool() && read_count(group->path, "pids.current") == 1;
}

void group_assign(struct group *group, uint64_t owner) {
    group->owner = owner;
    group_allow_forks(group, true);
}

static struct group *find_owned(const struct pool *pool, uint64_t owner) {
    for (struct group *group = pool->latest; group; group = group->next) {
        if (group->owner == owner)
            return group;
        if (group->next == pool->latest)
            break;
    }
    return NULL;
}

struct group *group_of(uint64_t owner) {
    struct group *group = find_owned(&work, owner);
    return group ? group : find_owned(&spare, owner);
}

const char *group_path_of(uint64_t owner) {
    const struct group *group = group_of(owner);
    return group ? group->path : "";
}

struct group *group_ref(struct group *group) {
    group->users++;
    return group;
}

void group_unref(struct group *group) { group->users--; }

pid_t group_fork(const struct group *group, bool *joined) {
    *joined = false;
    if (v2) {
        int folder = openat(FD_CGROUP, group->path, O_PATH | O_CLOEXEC);
        struct clone_args args = {
            .flags = CLONE_INTO_CGROUP, .exit_signal = SIGCHLD, .cgroup = folder};
        pid_t pid = syscall(SYS_clone3, &args, sizeof args);
        close_fd(&folder);
        /* A seccomp filter may hide clone3. */
        if ((*joined = pid >= 0))
            return pid;
    }
    return fork();
}

bool group_join(const struct group *group) {
    return write_setting(FD_CGROUP, join_file_of(group), "0");
}

int group_open_join_file(const struct group *group) {
    return openat(FD_CGROUP, join_file_of(group), O_WRONLY | O_CLOEXEC);
}

int group_open(const struct group *group, const char *name) {
    return openat(FD_CGROUP, file_of(group->path, name), O_RDONLY | O_CLOEXEC);
}

void group_allow_forks(struct group *group, bool allow) {
    if (group->forks_blocked == allow &&
        write_setting(FD_CGROUP, file_of(group->path, "pids.max"), allow ? "max" : "0"))
        group->forks_blocked = !allow;
}

/* Returns for how many members `act` succeeded. */
static size_t for_each_member(const struct group *group, int (*act)(pid_t, int), int signal,
                              pid_t spared, pid_t also_spared) {
    int fd = group_open(group, "cgroup.procs");
    char text[4 * KIB];
    size_t signalled = 0;
    pid_t pid = 0;
    for (ssize_t size; (size = read(fd, text, sizeof text)) > 0;) {
        for (const char *digit = text; digit < text + size; digit++) {
            if (*digit != '\n') {
                pid = pid * 10 + (*digit - '0');
                continue;
            }
            if (pid > 0 && pid != spared && pid != also_spared)
                signalled += act(pid, signal) == 0;
            pid = 0;
        }
    }
    close_fd(&fd);
    return signalled;
}

size_t group_signal(const struct group *group, int signal, pid_t spared, pid_t also_spared) {
    return for_each_member(group, kill, signal, spared, also_spared);
}

static int kill_tracers_of(pid_t pid, int signal) {
    (void)signal;
    kill_tracers(pid);
    return 0;
}

void group_kill_tracers(const struct group *group) {
    for_each_member(group, kill_tracers_of, 0, 0, 0);
}
