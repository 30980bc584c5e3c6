/* The one connection from the node: requests in, replies out, and never a word unasked. */
#pragma once
#include "base.h"

bool server_open(void);
void server_watch(void);
/* Carry out the requests that have arrived, and answer those whose wait is over. */
void server_step(void);
