/* The init's ends of a process's stdin, stdout and stderr. */
#pragma once
#include "marks.h"
#include "ring.h"
#include "wire.h"

struct output {
    int fd; /* -1 once the stream is complete */
    bool tty, end_reported;
    uint64_t remaining; /* after the exit: how many more bytes count as this process's */
    struct ring ring;
    struct streams *streams;
};

struct input {
    int fd; /* -1 once the process can get no more */
    bool tty, closing;
    struct ring ring;
};

struct streams {
    struct input in;
    struct output out[2];
    struct marks marks;
    uint64_t held_until_us; /* until then, output waits for a reader that is far behind */
};

/* Opens both sides. The caller closes those of `child` that are not -1, even on failure. */
bool streams_open(struct streams *streams, const struct request *request, int child[3]);
void streams_watch(struct streams *streams);
/* The process has ended: take what it wrote, and drop what its orphans write later. */
void streams_finish(struct streams *streams);
void streams_free(struct streams *streams);

/* Count bytes that were read into the ring's space. */
void output_add(struct output *output, size_t count);
/* Whether to read more now. If not, the loop wakes when that may have changed. */
bool output_has_room(const struct output *output);
/* Take what has been written so far, and drop all that comes later. */
void output_cut(struct output *output);
/* Let a lossless ring drop what is before `offset`. */
void output_consume(struct output *output, uint64_t offset);

/* False if `offset` would leave a gap. */
bool input_feed(struct input *input, uint64_t offset, const char *data, size_t size, bool close);
static inline bool input_closed(const struct input *input) {
    return input->fd < 0 || input->closing;
}

void orphans_watch(void);
