/* A tracer can keep a killed process from ending, or from being reaped, for as long as it likes. */
#pragma once
#include "base.h"

/* Kill whatever traces a thread of this process. */
void kill_tracers(pid_t pid);
