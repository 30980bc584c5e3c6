#include "names_tcp.h"

#include "loop.h"

#include <netinet/in.h>
#include <sys/socket.h>

#define MAX_CONNECTIONS 32
#define MAX_MESSAGE KIB

enum { LENGTH = 2 };

/* It has one query under way at a time, so it waits for only one of its two sockets. */
static struct connection {
    int client, server;
    bool is_open, is_answered;
    size_t received;
    uint8_t bytes[LENGTH + MAX_MESSAGE];
} connections[MAX_CONNECTIONS];
static struct sockaddr_in address;
static int listener = -1;

bool names_tcp_open(int udp_server) {
    socklen_t size = sizeof address;
    close_fd(&listener); /* of an attempt that failed */
    listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    return getsockname(udp_server, (void *)&address, &size) == 0 &&
           bind(listener, (void *)&address, size) == 0 && listen(listener, SOMAXCONN) == 0;
}

static void hang_up(struct connection *connection) {
    close_fd(&connection->client);
    close_fd(&connection->server);
    connection->is_open = false;
}

/* With no slot free, they give way in turns. That client connects again. */
static void accept_client(void) {
    static size_t next_dropped;
    int client = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (client < 0)
        return;
    struct connection *slot = connections;
    while (slot < connections + MAX_CONNECTIONS && slot->is_open)
        slot++;
    if (slot == connections + MAX_CONNECTIONS)
        hang_up(slot = connections + next_dropped++ % MAX_CONNECTIONS);
    int server = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    *slot = (struct connection){client, server, .is_open = true, .is_answered = true};
    if (connect(server, (void *)&address, sizeof address) < 0)
        hang_up(slot);
}

/* The size of the query with its length, as far as that is known. */
static size_t expected(const struct connection *connection) {
    const uint8_t *bytes = connection->bytes;
    return LENGTH + (connection->received < LENGTH ? 0 : bytes[0] * 256u + bytes[1]);
}

/* These two return whether the connection goes on. */
static bool pass_query(struct connection *connection) {
    uint8_t *bytes = connection->bytes;
    size_t lacking = expected(connection) - connection->received;
    ssize_t count = recv(connection->client, bytes + connection->received, lacking, 0);
    if (count <= 0)
        return count < 0 && errno == EAGAIN;
    connection->received += count;
    size_t size = expected(connection);
    if (connection->received < size)
        return size <= sizeof connection->bytes;
    connection->received = 0;
    connection->is_answered = false;
    return send(connection->server, bytes + LENGTH, size - LENGTH, 0) >= 0;
}

static bool pass_answer(struct connection *connection) {
    uint8_t *bytes = connection->bytes;
    ssize_t size = recv(connection->server, bytes + LENGTH, MAX_MESSAGE, 0);
    if (size < 0)
        return errno == EAGAIN;
    bytes[0] = size / 256;
    bytes[1] = size % 256;
    connection->is_answered = true;
    return send(connection->client, bytes, LENGTH + size, MSG_NOSIGNAL) == LENGTH + size;
}

void names_tcp_serve(void *subject) {
    struct connection *connection = subject;
    if (!connection)
        accept_client();
    else if (!(connection->is_answered ? pass_query(connection) : pass_answer(connection)))
        hang_up(connection);
}

void names_tcp_watch(void (*charged)(void *subject, short events)) {
    for (struct connection *each = connections; each < connections + MAX_CONNECTIONS; each++)
        if (each->is_open)
            loop_watch(each->is_answered ? each->client : each->server, POLLIN, charged, each);
    loop_watch(listener, POLLIN, charged, NULL); /* last, as it may close one of those */
}
