#include "marks.h"

#include <time.h>

#define RESOLUTION_US 10000

struct mark mark_now(uint64_t stdout_size, uint64_t stderr_size) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t time_us = now.tv_sec * UINT64_C(1000000) + now.tv_nsec / 1000;
    return (struct mark){time_us, {stdout_size, stderr_size}};
}

/* Keep at most half of the older half, evenly spread in time. */
static void thin_out(struct marks *marks) {
    struct mark *list = marks->list;
    uint32_t half = marks->count / 2, kept = 1;
    uint64_t gap_us = (list[half].time_us - list[0].time_us) / (half / 2);
    for (uint32_t i = 1; i < marks->count; i++)
        if (i >= half || (kept < half / 2 && list[i].time_us - list[kept - 1].time_us > gap_us))
            list[kept++] = list[i];
    marks->count = kept;
}

static bool make_room(struct marks *marks) {
    if (marks->count == MAX_MARKS)
        thin_out(marks);
    if (marks->count < marks->capacity)
        return true;
    uint32_t capacity = MAX(2 * marks->capacity, 8);
    struct mark *list = realloc(marks->list, capacity * sizeof *list);
    if (list) {
        marks->list = list;
        marks->capacity = capacity;
    }
    return list;
}

void marks_add(struct marks *marks, uint8_t stream, uint64_t stdout_size, uint64_t stderr_size) {
    struct mark mark = mark_now(stdout_size, stderr_size);
    bool continues = marks->count && stream == marks->stream &&
                     mark.time_us - marks->list[marks->count - 1].time_us < RESOLUTION_US;
    marks->stream = stream;
    if (!continues && make_room(marks))
        marks->list[marks->count++] = mark;
}

uint32_t marks_find(const struct marks *marks, uint64_t stdout_offset, uint64_t stderr_offset) {
    uint32_t index = marks->count - (marks->count > 0);
    while (index > 0 && (marks->list[index].sizes[0] > stdout_offset ||
                         marks->list[index].sizes[1] > stderr_offset))
        index--;
    return index;
}
