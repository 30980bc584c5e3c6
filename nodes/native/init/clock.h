/* The workload's clock, for timeouts and durations. It stands still while the workload does. */
#pragma once
#include "base.h"

uint64_t clock_us(void);
void clock_wake_at(uint64_t time_us);
/* The node asks for this with a signal. A workload can send that too, but cannot set the state. */
void clock_follow_freezer(void);
