/* System calls that the seccomp filter hands to the init, to be refused and counted.
 * The exceptions are below, and in copy_up.h. */
#pragma once
#include "wire.h"

extern struct refusal refusals[MAX_REFUSALS];
extern size_t refusal_count;

/* Let each held `socket` call go on, once a byte has been written to this file. */
void refusals_mark_sockets(int fd);
void refusals_watch(void);
