/* The steps of a plan that take more than one system call. Each returns -1 if it fails. */
#ifndef DSEC_BUILTINS_H
#define DSEC_BUILTINS_H

#include <sys/types.h>

/* Makes a user namespace and returns the pid of a zombie that keeps it, for the plan to reap. */
long new_user_namespace(void);

/* Removes a cgroup, and those below it. */
long remove_cgroup(int folder, const char *name);

/* Returns the address of a copy of a small file's text. */
long save_text(int fd);

/* Fails with ESTALE unless the file still has the text that was saved. */
long expect_text(int fd, const char *saved);

/* Waits for a byte on `orders`, kills the child, and waits for its end. Fails if the child or the
 * stream ends first. */
long kill_on_order(int orders, pid_t child);

#endif
