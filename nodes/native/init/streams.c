#include "streams.h"

#include "loop.h"

#include <sys/ioctl.h>
#include <termios.h>

#define UNLIMITED UINT64_MAX
#define MAX_ORPHAN_PIPES 2048
#define BULK_PIPE_SIZE (256 * KIB)
/* More than the kernel buffers for a terminal, which cannot be asked how much that is. */
#define TTY_BACKLOG (128 * KIB)

/* Pipes of ended commands that their orphans still hold. Closing one would kill its writers. */
static int orphan_pipes[MAX_ORPHAN_PIPES];
static size_t orphan_count;

static void drain_orphan_pipe(void *subject, short events) {
    int *fd = subject;
    if (events & POLLIN)
        splice(*fd, NULL, STDOUT_FILENO, NULL, MIB, SPLICE_F_NONBLOCK); /* to /dev/null */
    else
        close_fd(fd);
}

void orphans_watch(void) {
    for (size_t i = 0; i < orphan_count;) {
        if (orphan_pipes[i] < 0) {
            orphan_pipes[i] = orphan_pipes[--orphan_count];
            continue;
        }
        loop_watch(orphan_pipes[i], POLLIN, drain_orphan_pipe, &orphan_pipes[i]);
        i++;
    }
}

static void leave_to_orphans(struct output *output) {
    if (output->fd >= 0 && !output->tty && orphan_count < MAX_ORPHAN_PIPES) {
        orphan_pipes[orphan_count++] = output->fd;
        output->fd = -1;
    }
    close_fd(&output->fd);
}

void output_add(struct output *output, size_t count) {
    struct output *both = output->streams->out;
    marks_add(&output->streams->marks, output - both, both[0].ring.size, both[1].ring.size);
    output->ring.size += count;
}

bool output_has_room(const struct output *output) {
    const struct ring *ring = &output->ring;
    uint64_t until_us = output->streams->held_until_us;
    if (ring->lossless || ring->size - ring->consumed <= ring->tail / 2 || now_us() >= until_us)
        return ring_room(ring) > 0;
    loop_wake_at(until_us);
    return false;
}

/* Returns whether it read something. */
static bool output_read(struct output *output) {
    if (output->fd < 0 || ring_room(&output->ring) == 0)
        return false;
    struct iovec space = ring_space(&output->ring);
    ssize_t count = read(output->fd, space.iov_base, MIN(space.iov_len, output->remaining));
    if (count <= 0) {
        if (count == 0 || errno != EAGAIN || output->remaining != UNLIMITED)
            close_fd(&output->fd);
        return false;
    }
    output_add(output, count);
    if (output->remaining != UNLIMITED && (output->remaining -= count) == 0)
        leave_to_orphans(output);
    return true;
}

static void output_read_remaining(struct output *output) {
    while (output->remaining != UNLIMITED && output_read(output))
        continue;
}

static void output_ready(void *subject, short events) {
    struct output *output = subject;
    if (events & POLLIN)
        output_read(output);
    else
        close_fd(&output->fd);
}

void output_consume(struct output *output, uint64_t offset) {
    struct ring *ring = &output->ring;
    ring->consumed = MAX(ring->consumed, MIN(offset, ring->size));
    output_read_remaining(output);
}

static void input_close(struct input *input) {
    close_fd(&input->fd);
    ring_free(&input->ring);
}

/* A terminal cannot be half closed; the nearest thing is Ctrl-D. In the middle of a line, that only
 * sends the line, and it takes a second one. Returns whether to try again. */
static bool send_eof(const struct input *input) {
    const struct ring *ring = &input->ring;
    char last = ring->size ? *(char *)ring_span(ring, ring->size - 1).iov_base : '\n';
    bool mid_line = last != '\n' && last != '\r' && last != CEOF;
    return write(input->fd, (char[]){CEOF, CEOF}, 1 + mid_line) < 0 && errno == EAGAIN;
}

static void input_write(void *subject, short events) {
    struct input *input = subject;
    struct ring *ring = &input->ring;
    if (events & (POLLERR | POLLHUP)) {
        input_close(input);
        return;
    }
    while (ring->consumed < ring->size) {
        struct iovec span = ring_span(ring, ring->consumed);
        ssize_t count = write(input->fd, span.iov_base, span.iov_len);
        if (count < 0) {
            if (errno != EAGAIN)
                input_close(input);
            return;
        }
        ring->consumed += count;
    }
    if (!input->closing)
        return;
    if (input->tty && send_eof(input))
        return;
    input_close(input);
}

bool input_feed(struct input *input, uint64_t offset, const char *data, size_t size, bool close) {
    struct ring *ring = &input->ring;
    if (input_closed(input))
        return true;
    if (offset > ring->size)
        return false;
    while (ring->size - offset < size) {
        struct iovec space = ring_space(ring);
        size_t taken = ring->size - offset, count = MIN(space.iov_len, size - taken);
        if (count == 0)
            break;
        memcpy(space.iov_base, data + taken, count);
        ring->size += count;
    }
    input->closing = close && ring->size - offset >= size;
    input_write(input, 0);
    return true;
}

/* The init's uid owns what it opens, and is nobody in the sandbox: without this mode, no command
 * could open /dev/stdout. */
#define REOPENABLE 0666

static bool open_pipe(int *ours, int *theirs, bool we_write, bool bulk) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return false;
    *ours = ends[we_write];
    *theirs = ends[!we_write];
    if (bulk)
        fcntl(*ours, F_SETPIPE_SZ, BULK_PIPE_SIZE); /* only for speed */
    return fchmod(*ours, REOPENABLE) == 0 && fcntl(*ours, F_SETFL, O_NONBLOCK) == 0;
}

static bool open_terminal(struct streams *streams, const struct spawn *spawn, int child[3]) {
    int flags = O_RDWR | O_NOCTTY | O_CLOEXEC;
    int master = streams->out[0].fd = open("/dev/pts/ptmx", flags | O_NONBLOCK);
    streams->in.tty = streams->out[0].tty = true;
    struct winsize size = {.ws_row = spawn->rows, .ws_col = spawn->columns};
    if (master < 0 || unlockpt(master) < 0 || ioctl(master, TIOCSWINSZ, &size) < 0)
        return false;
    for (int i = 0; i < 3; i++)
        if ((child[i] = ioctl(master, TIOCGPTPEER, flags)) < 0)
            return false;
    streams->in.fd = fcntl(master, F_DUPFD_CLOEXEC, 0);
    return streams->in.fd >= 0 && fchmod(child[0], REOPENABLE) == 0;
}

bool streams_open(struct streams *streams, const struct request *request, int child[3]) {
    const struct spawn *spawn = &request->spawn;
    bool lossless = spawn->flags & SPAWN_LOSSLESS, bulk = spawn->kind == KIND_APPLET;
    struct ring ring =
        lossless ? ring_lossless(spawn->max_output) : ring_head_and_tail(spawn->max_output);
    streams->in = (struct input){.fd = -1, .ring = ring_lossless(2 * MAX_FEED)};
    streams->out[0] = streams->out[1] =
        (struct output){.fd = -1, .remaining = UNLIMITED, .ring = ring, .streams = streams};
    child[0] = child[1] = child[2] = -1;

    if (spawn->flags & SPAWN_TTY) {
        bool opened = open_terminal(streams, spawn, child);
        if (opened || streams->out[0].fd >= 0 || errno != ENOSPC)
            return opened;
        /* The workload holds all of its terminals. That is no fault of the platform, so the child
         * gets pipes, fails to take its terminal, and says so as the command's result. */
        streams->in.tty = streams->out[0].tty = false;
    }
    bool has_input = spawn->flags & SPAWN_OPEN_STDIN || request->data_size;
    if ((has_input && !open_pipe(&streams->in.fd, &child[0], true, bulk)) ||
        !open_pipe(&streams->out[0].fd, &child[1], false, bulk))
        return false;
    if (spawn->flags & SPAWN_MERGE_OUTPUT)
        return (child[2] = fcntl(child[1], F_DUPFD_CLOEXEC, 0)) >= 0;
    return open_pipe(&streams->out[1].fd, &child[2], false, false);
}

void streams_watch(struct streams *streams) {
    struct input *input = &streams->in;
    if (input->closing || input->ring.consumed < input->ring.size)
        loop_watch(input->fd, POLLOUT, input_write, input);
    /* If both have bytes, those of the stream that was written last are likely the older. */
    for (int i = 0; i < 2; i++) {
        struct output *output = &streams->out[i ^ streams->marks.stream];
        if (output_has_room(output))
            loop_watch(output->fd, POLLIN, output_ready, output);
    }
}

void output_cut(struct output *output) {
    if (output->remaining != UNLIMITED)
        return;
    int waiting = output->tty ? TTY_BACKLOG : 0;
    if (output->fd >= 0 && !output->tty)
        ioctl(output->fd, FIONREAD, &waiting);
    output->remaining = waiting;
    if (waiting == 0)
        leave_to_orphans(output);
    output_read_remaining(output);
}

void streams_finish(struct streams *streams) {
    input_close(&streams->in);
    uint8_t first = streams->marks.stream;
    output_cut(&streams->out[first]);
    output_cut(&streams->out[!first]);
}

void streams_free(struct streams *streams) {
    free(streams->marks.list);
    input_close(&streams->in);
    for (struct output *output = streams->out; output < streams->out + 2; output++) {
        leave_to_orphans(output);
        ring_free(&output->ring);
    }
}
