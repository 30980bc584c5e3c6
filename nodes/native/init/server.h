/* Serves the node's one connection. It sends only replies. */
#pragma once
#include "base.h"

bool server_open(void);
/* FD_LISTENER is no listener, but the one connection to the node. */
void server_use_connection(void);
void server_watch(void);
/* Carry out the requests that have arrived, and answer those whose wait is over. */
void server_step(void);
