/* The DNS server of a sandbox on private networks. It answers from each network's table of names,
 * and passes other queries on.
 *
 * A table is a file that the node rewrites. It starts with three u32s: a version, and the offset
 * and the size of its records. Those have DNS's own format, in lower case and uncompressed. */
#pragma once
#include "wire.h"

/* A bound UDP socket. Each network's table follows it, and then a descriptor that we only hold. */
enum { FD_NAMES = 256 };

bool names_configure(int networks, const char *upstream);
/* Keep `file`, or with -1 drop the one at that index. It starts the server if there is none. */
bool names_hold(const struct names *names, int file);
void names_watch(void);
