#include "names.h"

#include "loop.h"
#include "names_tcp.h"

#include <arpa/inet.h>
#include <time.h>

#define MAX_NAME 255
#define MAX_ANSWER 512 /* so that no client needs TCP */
#define MAX_FORWARDED 128
#define MAX_FILES 32
/* The init's time is outside the workload's limits, so queries get a fifth of a core. */
#define CPU_SHARE 5
#define BURST_US 500000

enum { HEADER = 12, QUESTION_TAIL = 4, RECORD_HEAD = 10, POINTER = 2 };
enum { NO_ERROR = 0, SERVER_FAILURE = 2, NO_SUCH_NAME = 3 };

/* A query up to the end of its question, to which answers are appended. */
struct message {
    struct sockaddr_in client;
    size_t size, name_size;
    uint8_t bytes[MAX_ANSWER];
};

static int server = -1;
/* Each network's table, and then the descriptor that we only hold. 0 marks a free slot. */
static int files[MAX_FILES];
static struct sockaddr_in upstream_address;
static uint64_t busy_until_us;
/* Each has a new socket, so that a replaced egress proxy gets the next one. 0 marks a free slot. */
static int forwarded_fds[MAX_FORWARDED];
static struct message forwarded[MAX_FORWARDED];

bool names_configure(int networks, const char *upstream) {
    for (int i = 0; i < MIN(2 * networks, MAX_FILES); i++)
        files[i] = FD_NAMES + 1 + i;
    upstream_address = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(53)};
    return inet_pton(AF_INET, upstream, &upstream_address.sin_addr) == 1 &&
           names_tcp_open(server = FD_NAMES);
}

static bool start_server(const struct names *names) {
    struct sockaddr_in own = {AF_INET, htons(names->port), {names->server}, {0}};
    upstream_address = (struct sockaddr_in){AF_INET, htons(53), {names->upstream}, {0}};
    server = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (bind(server, (void *)&own, sizeof own) < 0 || !names_tcp_open(server))
        close_fd(&server);
    return server >= 0;
}

bool names_hold(const struct names *names, int file) {
    if (names->index >= MAX_FILES || (server < 0 && !start_server(names)))
        return false;
    if (files[names->index])
        close(files[names->index]);
    files[names->index] = MAX(file, 0);
    return true;
}

/* The size of the uncompressed name at `name`, or 0 if there is none within `size` bytes. */
static size_t measure_name(const uint8_t *name, size_t size) {
    for (size_t at = 0; at < MIN(size, MAX_NAME) && name[at] < 64; at += name[at] + 1)
        if (name[at] == 0)
            return at + 1;
    return 0;
}

/* Copy a table's records. The caller frees them. */
static uint8_t *read_table(int fd, size_t *size) {
    struct {
        uint32_t version, offset, size;
    } before = {0}, after = {0};
    uint8_t *records = NULL;
    do {
        free(records);
        if (pread(fd, &before, sizeof before, 0) < 0 || !(records = malloc(before.size + 1ul)))
            return NULL;
        ssize_t count = pread(fd, records, before.size, before.offset);
        *size = MAX(count, 0);
    } while (pread(fd, &after, sizeof after, 0) > 0 && memcmp(&before, &after, sizeof after));
    return records;
}

/* Insert a record among the answers, at a random place, so that clients spread out. Once the
 * message is full, it takes that place or none. All answers to one question have one size. */
static void add_answer(struct message *message, size_t seen, const uint8_t *record, size_t size) {
    uint8_t *answers = message->bytes + HEADER + message->name_size + QUESTION_TAIL;
    size_t step = POINTER + size, count = message->bytes[7], place = random() % (seen + 1);
    if (message->size + step <= MAX_ANSWER && place <= count) {
        memmove(message->bytes + message->size, answers + place * step, place < count ? step : 0);
        message->size += step;
        message->bytes[7]++;
    }
    if (answers + (place + 1) * step <= message->bytes + message->size) {
        memcpy(answers + place * step, (uint8_t[]){0xC0, HEADER}, POINTER);
        memcpy(answers + place * step + POINTER, record, size);
    }
}

/* Add the records of the question's name and type. Returns whether the name has any at all. */
static bool look_up(struct message *message, const uint8_t *records, size_t size) {
    const uint8_t *asked = message->bytes + HEADER;
    bool known = false;
    for (size_t at = 0, seen = 0, name; (name = measure_name(records + at, size - at));) {
        const uint8_t *record = records + at + name;
        size_t left = size - at - name;
        size_t length = left < RECORD_HEAD ? SIZE_MAX : RECORD_HEAD + record[8] * 256u + record[9];
        if (length > left)
            break;
        if (name == message->name_size &&
            strncasecmp((const char *)asked, (const char *)records + at, name) == 0) {
            known = true;
            if (memcmp(asked + name, record, QUESTION_TAIL) == 0)
                add_answer(message, seen++, record, length);
        }
        at += name + length;
    }
    return known;
}

static void send_to_client(const struct message *query, const uint8_t *bytes, size_t size) {
    sendto(server, bytes, size, MSG_DONTWAIT, (void *)&query->client, sizeof query->client);
}

static void reply(struct message *message, uint8_t code) {
    message->bytes[2] = 0x80 | (message->bytes[2] & 1); /* a response; recursion as desired */
    message->bytes[3] = 0x80 | code;                    /* recursion is available */
    send_to_client(message, message->bytes, message->size);
}

static void forward(struct message *query) {
    static size_t next_dropped;
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || connect(fd, (void *)&upstream_address, sizeof upstream_address) < 0 ||
        send(fd, query->bytes, query->size, 0) < 0) {
        reply(query, errno == ENETUNREACH ? NO_SUCH_NAME : SERVER_FAILURE);
        close_fd(&fd);
        return;
    }
    size_t slot = 0;
    while (slot < MAX_FORWARDED && forwarded_fds[slot])
        slot++;
    if (slot == MAX_FORWARDED) /* that query's client asks again */
        close(forwarded_fds[slot = next_dropped++ % MAX_FORWARDED]);
    forwarded_fds[slot] = fd;
    forwarded[slot] = *query;
}

static void relay_answer(void *subject, short events) {
    (void)events;
    int *fd = subject;
    struct message *query = forwarded + (fd - forwarded_fds);
    uint8_t answer[4 * KIB];
    ssize_t size = recv(*fd, answer, sizeof answer, 0);
    if (size < 0 && errno == EAGAIN)
        return;
    if (size < 0)
        reply(query, SERVER_FAILURE);
    else
        send_to_client(query, answer, size);
    close(*fd);
    *fd = 0;
}

/* Receive a standard query with one question, and cut off what follows that. */
static bool receive(struct message *query) {
    socklen_t length = sizeof query->client;
    ssize_t size =
        recvfrom(server, query->bytes, MAX_ANSWER, MSG_DONTWAIT, (void *)&query->client, &length);
    if (size < HEADER || query->bytes[2] & 0xF8 || memcmp(query->bytes + 4, "\0\1", 2))
        return false;
    memset(query->bytes + 6, 0, HEADER - 6);
    query->name_size = measure_name(query->bytes + HEADER, size - HEADER);
    query->size = HEADER + query->name_size + QUESTION_TAIL;
    return query->name_size && query->size <= (size_t)size;
}

/* The first network that knows the name answers. */
static void answer(struct message *query) {
    for (int *table = files; table < files + MAX_FILES; table += 2) {
        if (!*table)
            continue;
        size_t size;
        uint8_t *records = read_table(*table, &size);
        if (!records)
            return reply(query, SERVER_FAILURE);
        bool known = look_up(query, records, size);
        free(records);
        if (known)
            return reply(query, NO_ERROR);
    }
    forward(query);
}

/* Count the CPU time since `began` against the queries' share. */
static void charge(clock_t began) {
    uint64_t spent_us = (clock() - began) * UINT64_C(1000000) / CLOCKS_PER_SEC;
    busy_until_us = MAX(busy_until_us, now_us()) + CPU_SHARE * spent_us;
}

static void serve_connection(void *subject, short events) {
    (void)events;
    clock_t began = clock();
    names_tcp_serve(subject);
    charge(began);
}

static void serve_query(void *subject, short events) {
    (void)subject, (void)events;
    clock_t began = clock();
    struct message query;
    if (receive(&query))
        answer(&query);
    charge(began);
}

void names_watch(void) {
    if (server < 0)
        return;
    for (int *fd = forwarded_fds; fd < forwarded_fds + MAX_FORWARDED; fd++)
        if (*fd)
            loop_watch(*fd, POLLIN, relay_answer, fd);
    if (busy_until_us > now_us() + BURST_US)
        return loop_wake_at(busy_until_us - BURST_US);
    /* After those, as it may close one of them. */
    loop_watch(server, POLLIN, serve_query, NULL);
    names_tcp_watch(serve_connection);
}
