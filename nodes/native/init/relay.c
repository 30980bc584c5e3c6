/* The applet that joins its stdin and stdout to a port on the sandbox's loopback. */
#include "applets.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>

/* One direction. It reads only when empty, so a slow receiver holds back its own sender alone. */
struct lane {
    int from, to;
    bool over;
    size_t start, end;
    char buffer[64 * KIB];
};

static int dial(const void *address, socklen_t size) {
    int fd = socket(((const struct sockaddr *)address)->sa_family, SOCK_STREAM, 0);
    if (fd >= 0 && connect(fd, address, size) < 0)
        close_fd(&fd);
    return fd;
}

static int dial_loopback(const char *port) {
    int number = atoi(port);
    if (number < 1 || number > UINT16_MAX)
        refuse(EINVAL, port);
    struct sockaddr_in v4 = {
        .sin_family = AF_INET, .sin_port = htons(number), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_in6 v6 = {
        .sin6_family = AF_INET6, .sin6_port = htons(number), .sin6_addr = in6addr_loopback};
    int fd = dial(&v4, sizeof v4), error = errno;
    if (fd < 0 && (fd = dial(&v6, sizeof v6)) < 0)
        refuse(error, port);
    return fd;
}

static struct pollfd interest(const struct lane *lane) {
    if (lane->start < lane->end)
        return (struct pollfd){.fd = lane->to, .events = POLLOUT};
    return (struct pollfd){.fd = lane->over ? -1 : lane->from, .events = POLLIN};
}

/* False, with errno, if the lane has broken. */
static bool advance(struct lane *lane) {
    if (lane->start == lane->end) {
        ssize_t count = read(lane->from, lane->buffer, sizeof lane->buffer);
        if (count < 0)
            return errno == EAGAIN;
        lane->start = 0;
        lane->end = count;
        if ((lane->over = count == 0))
            return true;
    }
    ssize_t count = write(lane->to, lane->buffer + lane->start, lane->end - lane->start);
    lane->start += MAX(count, 0);
    return count >= 0 || errno == EAGAIN;
}

void applet_connect(char **arguments) {
    static struct lane up, down;
    int server = dial_loopback(arguments[0]);
    up.from = STDIN_FILENO, up.to = server;
    down.from = server, down.to = STDOUT_FILENO;
    signal(SIGPIPE, SIG_IGN);
    setsockopt(server, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    check(fcntl(server, F_SETFL, O_NONBLOCK) == 0 && fcntl(down.to, F_SETFL, O_NONBLOCK) == 0,
          arguments[0]);

    while (!up.over || !down.over) {
        struct pollfd fds[] = {interest(&up), interest(&down)};
        check(poll(fds, COUNT(fds), -1) > 0, arguments[0]);
        if (fds[0].revents) {
            /* A server that stops reading may still have an answer on its way. */
            if (!advance(&up))
                up.over = true, up.start = up.end;
            if (up.over)
                shutdown(server, SHUT_WR);
        }
        if (fds[1].revents) {
            check(advance(&down), arguments[0]);
            if (down.over)
                close(STDOUT_FILENO);
        }
    }
}
