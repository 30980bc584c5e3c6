/* The steward: PID 1 of a virtual machine, or with --agent a service in a user's own guest.
 *
 * It runs the host's plans, one of which starts the init, and joins the host to that init. What a
 * sandbox is, it does not know. See docs/machines.md.
 */
#include "steward.h"

#include <dirent.h>
#include <libgen.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/un.h>
#include <sys/wait.h>

/* Kept occupied, so that a plan can dup onto them without hitting a descriptor that it needs. */
enum { RESERVED_FDS = 16 };

#define FOLDER "/run/dsec"
/* A link to the init's folder in /proc while it lives, for plans to find it by. */
#define INIT_LINK FOLDER "/init"
static const struct sockaddr_un INIT_ADDRESS = {AF_UNIX, FOLDER "/socket"};

static bool is_agent;
static struct port host, init_port;
static pid_t init, relayer, exporter;
static struct tag relay_tag;
static int init_program, exported = -1;
static char text[MAX_ANSWER];

static void answer(struct tag tag, int error, const void *body, size_t size) {
    struct header header = {tag, error, size};
    bool sent = write_all(host.stream, &header, sizeof header) && write_all(host.stream, body, size);
    if (!sent && host.listener >= 0)
        close_fd(&host.stream);
}

static void refuse(const struct request *request, int error) {
    answer(request->header.tag, error, NULL, 0);
}

static void tell(const struct request *request, const struct outcome *outcome) {
    answer(request->header.tag, 0, outcome->reports, outcome->size);
}

/* Returns how much came before the end or before `text` was full, or -1. */
static ssize_t read_text(int fd) {
    size_t size = 0;
    ssize_t count;
    while ((count = read(fd, text + size, sizeof text - size)) > 0)
        size += count;
    return count < 0 ? -1 : (ssize_t)size;
}

static ssize_t list_folder(int fd) {
    DIR *folder = fdopendir(dup(fd));
    if (!folder)
        return -1;
    size_t size = 0;
    struct stat file;
    for (struct dirent *entry; (entry = readdir(folder)) && size + PATH_MAX < sizeof text;)
        if (entry->d_name[0] != '.' && fstatat(fd, entry->d_name, &file, AT_SYMLINK_NOFOLLOW) == 0)
            size += sprintf(text + size, "%u %s\n", file.st_mode, entry->d_name);
    closedir(folder);
    return size;
}

static void serve_read(const struct request *request) {
    snprintf(text, PATH_MAX, "%.*s", (int)request->header.size, request->body);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    ssize_t size = fd < 0 ? -1 : read_text(fd);
    if (size < 0 && errno == EISDIR)
        size = list_folder(fd);
    answer(request->header.tag, size < 0 ? errno : 0, text, MAX(size, 0));
    close_fd(&fd);
}

static void serve_start(const struct request *request) {
    if (init)
        return refuse(request, EEXIST);
    unlink(INIT_ADDRESS.sun_path);
    unlink(INIT_LINK);
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (bind(listener, (struct sockaddr *)&INIT_ADDRESS, sizeof INIT_ADDRESS) < 0 ||
        listen(listener, 16) < 0) {
        refuse(request, errno);
    } else {
        int fds[] = {listener, init_program};
        struct outcome outcome = run_child(request, fds, COUNT(fds), !is_agent, -1);
        init = MAX(outcome.child, 0);
        sprintf(text, "/proc/%d", init);
        if (init && symlink(text, INIT_LINK) < 0)
            warn("cannot make %s", INIT_LINK);
        tell(request, &outcome);
    }
    close_fd(&listener);
}

static void serve_relay(const struct request *request) {
    if (request->header.size != NONCE_BYTES)
        return refuse(request, EINVAL);
    end_child(&relayer);
    int stream = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (connect(stream, (struct sockaddr *)&INIT_ADDRESS, sizeof INIT_ADDRESS) < 0) {
        refuse(request, errno == ENOENT ? ECONNREFUSED : errno);
    } else if ((relayer = fork_child()) == 0) {
        close_fd(&host.stream);
        relay(&init_port, request->body, stream);
    } else {
        relay_tag = request->header.tag;
        answer(relay_tag, relayer < 0 ? errno : 0, NULL, 0);
    }
    close_fd(&stream);
}

static void serve_export(const struct request *request) {
    end_child(&exporter);
    close_fd(&exported);
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return refuse(request, errno);
    fcntl(exported = ends[0], F_SETPIPE_SZ, MAX_ANSWER);
    struct outcome outcome = run_child(request, NULL, 0, false, ends[1]);
    close(ends[1]);
    exporter = outcome.child;
    tell(request, &outcome);
}

static void serve(const struct request *request) {
    struct tag tag = request->header.tag;
    switch (request->header.code) {
    case OP_HELLO:
        return answer(tag, 0, (uint32_t[]){WIRE_VERSION, init != 0}, 2 * sizeof(uint32_t));
    case OP_RUN: {
        struct outcome outcome = run_child(request, NULL, 0, false, -1);
        return tell(request, &outcome);
    }
    case OP_START:
        return serve_start(request);
    case OP_READ:
        return serve_read(request);
    case OP_RELAY:
        return serve_relay(request);
    case OP_EXPORT:
        return serve_export(request);
    case OP_MORE: {
        ssize_t size = read_text(exported);
        return answer(tag, size < 0 ? errno : 0, text, MAX(size, 0));
    }
    default:
        return refuse(request, ENOSYS);
    }
}

static void reap(int signals) {
    for (struct signalfd_siginfo signal; read(signals, &signal, sizeof signal) > 0;)
        continue;
    for (pid_t pid; (pid = waitpid(-1, NULL, WNOHANG)) > 0;) {
        if (pid == init) {
            init = 0;
            unlink(INIT_LINK);
        } else if (pid == exporter) {
            exporter = 0;
        } else if (pid == relayer) {
            relayer = 0;
            answer(relay_tag, EPIPE, NULL, 0); /* the end of a serial port's stream does not show */
        }
    }
}

static int take_signals(void) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGCHLD);
    signal(SIGCHLD, SIG_DFL);
    int signals = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
    sigaddset(&set, SIGPIPE);
    if (signals < 0 || sigprocmask(SIG_SETMASK, &set, NULL) < 0)
        err(1, "cannot take signals");
    return signals;
}

static int open_init_program(void) {
    char own[PATH_MAX] = "";
    if (readlink("/proc/self/exe", own, sizeof own - 1) < 0)
        err(1, "cannot read /proc/self/exe");
    sprintf(text, "%s/dsec-init", dirname(own));
    int program = open(text, O_PATH | O_CLOEXEC);
    if (program < 0)
        err(1, "cannot open %s, which belongs beside this program", text);
    return program;
}

int main(int argc, char **argv) {
    is_agent = argc == 2 && strcmp(argv[1], "--agent") == 0;
    if (is_agent ? geteuid() != 0 : getpid() != 1)
        errx(2, "usage, as root in a virtual machine of dsec's: dsec-steward --agent");
    if (!is_agent)
        boot();
    for (int fd = 0; fd < RESERVED_FDS - 1;)
        if ((fd = open("/dev/null", O_RDWR | O_CLOEXEC)) < 0)
            err(1, "cannot open /dev/null");
    mkdir("/run", 0755);
    if (mkdir(FOLDER, 0700) < 0 && errno != EEXIST)
        err(1, "cannot make %s", FOLDER);
    /* The host must reach us whatever the workload does. The init's plan takes both back. */
    setpriority(PRIO_PROCESS, 0, -10);
    write_setting(AT_FDCWD, "/proc/self/oom_score_adj", "-1000");

    init_program = open_init_program();
    int signals = take_signals();
    init_port = port_open(PORT_INIT, !is_agent);
    host = port_open(PORT_STEWARD, !is_agent);
    if (is_agent) /* a serial port's stream outlives us, and even a reboot */
        write_all(host.stream, MAGIC, sizeof MAGIC);
    for (struct request request;;)
        if (request_next(&host, &request, signals))
            serve(&request);
        else
            reap(signals);
}
