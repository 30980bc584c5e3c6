#include "main_output.h"

#include "loop.h"

#include <sys/ioctl.h>

static const char *const paths[] = {"/dev/.stdout", "/dev/.stderr"};
static int fifos[] = {-1, -1};

/* They are opened for writing too, so that they never end. */
bool main_output_open(void) {
    for (int i = 0; i < 2; i++)
        if ((fifos[i] = open(paths[i], O_RDWR | O_NONBLOCK | O_CLOEXEC)) < 0)
            return false;
    return true;
}

/* The output of the running main process, if there is one. */
static struct output *output_for(int stream) {
    for (struct process *process = processes; process; process = process->next)
        if (process->spawn_flags & SPAWN_MAIN && !process_ended(process))
            return &process->streams.out[process->spawn_flags & SPAWN_TTY ? 0 : stream];
    return NULL;
}

/* Read once. Without a main process, it goes to /dev/null. */
static ssize_t take(int stream) {
    struct output *output = output_for(stream);
    struct iovec space = output ? ring_space(&output->ring) : (struct iovec){0};
    if (space.iov_len == 0)
        return splice(fifos[stream], NULL, STDOUT_FILENO, NULL, MIB, SPLICE_F_NONBLOCK);
    ssize_t count = read(fifos[stream], space.iov_base, space.iov_len);
    if (count > 0)
        output_add(output, count);
    return count;
}

/* The stream to read first, as in `streams_watch`. */
static int written_last(void) {
    const struct output *output = output_for(0);
    return output ? output->streams->marks.stream : 0;
}

static void fifo_ready(void *subject, short events) {
    (void)events;
    take((int *)subject - fifos);
}

void main_output_watch(void) {
    for (int n = 0, i = written_last(); n < 2 && fifos[i] >= 0; n++, i = !i) {
        const struct output *output = output_for(i);
        if (!output || output_has_room(output))
            loop_watch(fifos[i], POLLIN, fifo_ready, &fifos[i]);
    }
}

void main_output_drain(void) {
    for (int n = 0, i = written_last(); n < 2 && fifos[i] >= 0; n++, i = !i) {
        int waiting = 0;
        ioctl(fifos[i], FIONREAD, &waiting);
        for (ssize_t count; waiting > 0 && (count = take(i)) > 0;)
            waiting -= count;
    }
}

/* If the workload has removed one, the process keeps its own pipe. */
void main_output_attach(void) {
    for (int i = 0; i < 2 && fifos[i] >= 0; i++) {
        int fd = open(paths[i], O_WRONLY | O_CLOEXEC);
        if (fd >= 0)
            dup2(fd, STDOUT_FILENO + i);
    }
}
