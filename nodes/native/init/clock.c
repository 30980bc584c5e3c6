#include "clock.h"

#include "loop.h"

static bool frozen;
static uint64_t frozen_at_us, skipped_us;

uint64_t clock_us(void) { return (frozen ? frozen_at_us : now_us()) - skipped_us; }

void clock_wake_at(uint64_t time_us) {
    if (!frozen && time_us != NEVER)
        loop_wake_at(time_us + skipped_us);
}

void clock_follow_freezer(void) {
    char state;
    if (pread(FD_FREEZER, &state, 1, 0) != 1 || (state == '1') == frozen)
        return;
    frozen = !frozen;
    if (frozen)
        frozen_at_us = now_us();
    else
        skipped_us += now_us() - frozen_at_us;
}
