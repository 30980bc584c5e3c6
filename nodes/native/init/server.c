#include "server.h"

#include "cgroup.h"
#include "loop.h"
#include "names.h"
#include "process.h"
#include "refusals.h"

#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <termios.h>

#define MAX_WAITERS 4096
#define RESIDENT_BYTES (16 * KIB) /* of each buffer, while the init holds no process */

/* A request whose answer waits for a process. */
struct waiter {
    uint32_t id;
    bool feeding;
    uint64_t deadline_us;
    struct poll poll;
};

/* The bytes from `start` to `end` are still to be handled or sent. */
static struct buffer {
    char *memory;
    size_t start, end, touched;
} in, out;
static int listener = FD_LISTENER, node = -1;
static int passed = -1; /* a descriptor from the node, until a request takes it */
static struct waiter waiters[MAX_WAITERS];
static size_t waiter_count;

static void disconnect(void) {
    close_fd(&node);
    close_fd(&passed);
    in.start = in.end = out.start = out.end = waiter_count = 0;
}

/* One reply is on its way at a time, so a node that stops reading costs no memory. */
static bool can_reply(void) { return node >= 0 && out.end == 0; }

static void flush(void) {
    ssize_t count = send(node, out.memory + out.start, out.end - out.start, MSG_NOSIGNAL);
    if (count < 0 && errno != EAGAIN)
        disconnect();
    else if (count > 0 && (out.start += count) == out.end)
        out.start = out.end = 0;
}

static void *reserve(size_t size) {
    out.end = MAX(out.end, sizeof(struct header)) + size;
    return out.memory + out.end - size;
}

static void put(const void *data, size_t size) {
    if (size)
        memcpy(reserve(size), data, size);
}

/* Send what was `put`. */
static void reply(uint32_t id, enum status status) {
    reserve(0);
    *(struct header *)out.memory = (struct header){out.end - sizeof(struct header), id, status};
    out.touched = MAX(out.touched, out.end);
    flush();
}

/* Returns whether the chunk is the stream's last. */
static bool put_chunk(const struct output *output, uint64_t asked, uint32_t limit) {
    const struct ring *ring = &output->ring;
    struct chunk *chunk = reserve(sizeof *chunk);
    *chunk = (struct chunk){.offset = ring_seek(ring, asked), .size = ring->size};
    while (chunk->length < limit) {
        struct iovec span = ring_span(ring, chunk->offset + chunk->length);
        size_t count = MIN(span.iov_len, limit - chunk->length);
        if (count == 0)
            break;
        put(span.iov_base, count);
        chunk->length += count;
    }
    chunk->last = output->fd < 0 && chunk->offset + chunk->length == ring->size;
    return chunk->last;
}

static void answer(const struct waiter *waiter, struct process *process) {
    struct streams *streams = &process->streams;
    struct stdin_state input_state = {streams->in.ring.size, input_closed(&streams->in)};
    if (waiter->feeding) {
        put(&input_state, sizeof input_state);
    } else {
        struct state state = process_ended(process) ? process->state : (struct state){0};
        if (state.flags && refusal_count)
            state.flags |= STATE_REFUSALS;
        put(&state, sizeof state);
        put(&input_state, sizeof input_state);
        for (int i = 0; i < 2; i++)
            if (put_chunk(&streams->out[i], waiter->poll.offsets[i], waiter->poll.limit))
                streams->out[i].end_reported |= !waiter->poll.until_end;
        put(process->subject, state.cause.subject_size);
    }
    reply(waiter->id, OK);
}

static bool is_due(const struct waiter *waiter, const struct process *process) {
    const struct streams *streams = &process->streams;
    if (process_ended(process) || now_us() >= waiter->deadline_us)
        return true;
    if (waiter->feeding)
        return input_closed(&streams->in) || ring_room(&streams->in.ring) >= MAX_FEED;
    for (int i = 0; i < 2; i++) {
        const struct output *output = &streams->out[i];
        bool has_bytes = output->ring.size > waiter->poll.offsets[i];
        /* The end of a lossless stream wakes a poll: it is how a forwarded connection half
         * closes. */
        bool has_ended = output->ring.lossless && output->fd < 0 && !output->end_reported;
        bool is_stuck = has_bytes && ring_room(&output->ring) == 0;
        if (waiter->poll.until_end ? is_stuck : has_bytes || has_ended)
            return true;
    }
    return false;
}

static void answer_waiters(void) {
    for (size_t i = 0; i < waiter_count && can_reply();) {
        struct waiter waiter = waiters[i];
        struct process *process = process_find(waiter.poll.handle);
        if (process && !is_due(&waiter, process)) {
            i++;
            continue;
        }
        waiters[i] = waiters[--waiter_count];
        if (process)
            answer(&waiter, process);
        else
            reply(waiter.id, UNKNOWN_HANDLE);
    }
}

static void wait_for(uint32_t id, bool feeding, struct poll poll) {
    if (waiter_count == MAX_WAITERS)
        reply(id, FULL);
    else
        waiters[waiter_count++] =
            (struct waiter){id, feeding, now_us() + poll.wait_ms * UINT64_C(1000), poll};
}

static void serve_spawn(uint32_t id, struct request *request) {
    const struct spawn *spawn = &request->spawn;
    request->passed = passed;
    enum status status = process_spawn(request);
    if (spawn->kind == KIND_EXEC_PASSED)
        close_fd(&passed);
    if (status == OK)
        wait_for(id, false, (struct poll){spawn->handle, {0}, spawn->limit, spawn->wait_ms, true});
    else
        reply(id, status);
}

static enum status hold_names(const struct names *names) {
    int file = names->has_file ? passed : -1;
    if ((names->has_file && passed < 0) || !names_hold(names, file))
        return INVALID;
    if (names->has_file)
        passed = -1;
    put(&file, sizeof file);
    return OK;
}

static enum status put_terminal(const struct process *process) {
    int master = process->streams.out[0].fd;
    struct termios settings;
    if (!process->streams.in.tty || tcgetattr(master, &settings) < 0)
        return INVALID;
    struct terminal terminal = {
        .echo = (settings.c_lflag & ECHO) != 0,
        .canonical = (settings.c_lflag & ICANON) != 0,
        .leader_in_foreground = process->pid && tcgetpgrp(master) == process->pid,
    };
    put(&terminal, sizeof terminal);
    return OK;
}

static void put_marks(struct streams *streams, struct marks_query query) {
    const struct marks *marks = &streams->marks;
    uint32_t first = marks_find(marks, query.offsets[0], query.offsets[1]);
    if (marks->count)
        put(marks->list + first, (marks->count - first) * sizeof *marks->list);
    struct mark present = mark_now(streams->out[0].ring.size, streams->out[1].ring.size);
    put(&present, sizeof present);
    streams->held_until_us = MAX(streams->held_until_us, now_us() + query.hold_ms * UINT64_C(1000));
}

static void serve_process(uint32_t id, enum op op, const struct request *request,
                          struct process *process) {
    struct streams *streams = &process->streams;
    const struct feed *feed = &request->feed;
    enum status status = OK;
    if (op == OP_POLL) {
        for (int i = 0; i < 2; i++)
            output_consume(&streams->out[i], request->poll.offsets[i]);
        wait_for(id, false, request->poll);
        return;
    } else if (op == OP_FEED) {
        struct input *input = &streams->in;
        if (input_feed(input, feed->offset, request->data, request->data_size, feed->close)) {
            wait_for(id, true, (struct poll){.handle = feed->handle, .wait_ms = feed->wait_ms});
            return;
        }
        status = INVALID;
    } else if (op == OP_SIGNAL) {
        process_signal(process, request->signal.number);
    } else if (op == OP_KILL) {
        process_kill(process);
    } else if (op == OP_EXPIRE) {
        struct times times = process_expire(process, request->expire.limit_us);
        put(&times, sizeof times);
    } else if (op == OP_RELEASE) {
        process_release(process);
    } else if (op == OP_TERMINAL) {
        status = put_terminal(process);
    } else if (op == OP_MARKS) {
        put_marks(streams, request->marks);
    } else if (op == OP_PID) {
        put(&process->pid, sizeof process->pid);
    } else if (streams->in.tty) {
        struct winsize size = {.ws_row = request->resize.rows, .ws_col = request->resize.columns};
        ioctl(streams->out[0].fd, TIOCSWINSZ, &size);
    } else {
        status = INVALID;
    }
    reply(id, status);
}

static void serve(struct header header, char *body) {
    struct request request;
    struct process *process;
    if (!request_parse(&request, header.code, body, header.size)) {
        reply(header.id, INVALID);
    } else if (header.code == OP_HELLO) {
        put(&(uint32_t){WIRE_VERSION}, sizeof(uint32_t));
        reply(header.id, OK);
    } else if (header.code == OP_LIST) {
        for (process = processes; process; process = process->next)
            if (!process->released)
                put(&process->handle, sizeof process->handle);
        reply(header.id, OK);
    } else if (header.code == OP_REFUSALS) {
        put(refusals, refusal_count * sizeof *refusals);
        refusal_count = 0;
        reply(header.id, OK);
    } else if (header.code == OP_NAMES) {
        reply(header.id, hold_names(&request.names));
    } else if (header.code == OP_SWEEP) {
        put(&(uint8_t){process_kill_orphans(request.handle)}, 1);
        reply(header.id, OK);
    } else if (header.code == OP_CGROUP) {
        const char *path = group_path_of(request.handle);
        put(path, strlen(path));
        reply(header.id, OK);
    } else if (header.code == OP_SPAWN || header.code == OP_SPAWN_TIMED ||
               header.code == OP_SPAWN_WITH_FILES) {
        serve_spawn(header.id, &request);
    } else if ((process = process_find(request.handle))) {
        serve_process(header.id, header.code, &request, process);
    } else {
        reply(header.id, header.code == OP_RELEASE ? OK : UNKNOWN_HANDLE);
    }
}

static void serve_requests(void) {
    while (can_reply() && in.end - in.start >= sizeof(struct header)) {
        struct header header = *(struct header *)(in.memory + in.start);
        char *body = in.memory + in.start + sizeof header;
        if (header.size > MAX_REQUEST - sizeof header) {
            disconnect();
            return;
        }
        if (in.end - in.start < sizeof header + header.size)
            break;
        in.start += sizeof header + header.size;
        serve(header, body);
    }
    if (in.start) {
        memmove(in.memory, in.memory + in.start, in.end -= in.start);
        in.start = 0;
    }
}

static void trim(struct buffer *buffer) {
    if (buffer->end == 0 && buffer->touched > RESIDENT_BYTES) {
        madvise(buffer->memory, buffer->touched, MADV_DONTNEED);
        buffer->touched = 0;
    }
}

void server_step(void) {
    answer_waiters();
    serve_requests();
    answer_waiters();
    if (!processes) {
        trim(&in);
        trim(&out);
    }
}

static void connect_to(int stream) {
    disconnect();
    node = stream;
    setsockopt(node, SOL_SOCKET, SO_SNDBUF, &(int){MAX_REPLY}, sizeof(int));
}

static void accept_node(void *subject, short events) {
    (void)subject, (void)events;
    int fresh = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fresh >= 0)
        connect_to(fresh);
}

void server_use_connection(void) {
    connect_to(listener);
    listener = -1;
}

/* As read, and keeps any descriptor that comes with the bytes. */
static ssize_t receive(void *buffer, size_t size) {
    _Alignas(struct cmsghdr) char control[CMSG_LEN(sizeof passed)];
    struct msghdr message = {
        .msg_iov = &(struct iovec){buffer, size},
        .msg_iovlen = 1,
        .msg_control = control,
        .msg_controllen = sizeof control,
    };
    ssize_t count = recvmsg(node, &message, MSG_CMSG_CLOEXEC);
    if (count > 0 && CMSG_FIRSTHDR(&message)) {
        close_fd(&passed);
        memcpy(&passed, CMSG_DATA((struct cmsghdr *)control), sizeof passed);
    }
    return count;
}

static void node_ready(void *subject, short events) {
    (void)subject, (void)events;
    if (out.end) {
        flush();
        return;
    }
    ssize_t count = receive(in.memory + in.end, MAX_REQUEST - in.end);
    if (count > 0)
        in.end += count;
    else if (count == 0 || errno != EAGAIN)
        disconnect();
    in.touched = MAX(in.touched, in.end);
}

void server_watch(void) {
    loop_watch(node, out.end ? POLLOUT : POLLIN, node_ready, NULL);
    loop_watch(listener, POLLIN, accept_node, NULL);
    for (size_t i = 0; i < waiter_count && can_reply(); i++)
        loop_wake_at(waiters[i].deadline_us);
}

bool server_open(void) {
    in.memory = map_lazily(MAX_REQUEST); /* a child reads its arguments from here */
    out.memory = map_unshared(MAX_REPLY);
    return in.memory && out.memory && fcntl(FD_LISTENER, F_SETFL, O_NONBLOCK) == 0;
}
