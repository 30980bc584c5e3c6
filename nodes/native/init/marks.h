/* When a process wrote to which stream, so that a reader can restore the order of its output. */
#pragma once
#include "wire.h"

struct marks {
    struct mark *list;
    uint32_t count, capacity;
    uint8_t stream; /* the one that was written last */
};

/* Note that bytes are being added to `stream`, when the two have these sizes. */
void marks_add(struct marks *marks, uint8_t stream, uint64_t stdout_size, uint64_t stderr_size);
/* The index of the last mark that is not past these offsets. */
uint32_t marks_find(const struct marks *marks, uint64_t stdout_offset, uint64_t stderr_offset);
struct mark mark_now(uint64_t stdout_size, uint64_t stderr_size);
