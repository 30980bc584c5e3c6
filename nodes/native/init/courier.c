#include "courier.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/signalfd.h>

#define RETRY_MS 20
/* The shell traps it, and interrupts itself. SIGINT from outside would not do: a shell goes on
 * after that unless its foreground child died of SIGINT too. */
#define SIGNAL_UNWIND 64

enum { FD_SHELL = 3, FD_TEXT, FD_ANSWERS, FD_ANSWERS_WRITER, FD_REPORT };

void courier_exec(pid_t shell, int shell_input, int report, const char *text) {
    int script = memfd_create("command", 0), answers[2];
    char pid[16];
    snprintf(pid, sizeof pid, "%d", shell);
    if (script < 0 || !write_all(script, text, strlen(text)) || pipe(answers) < 0)
        return;
    /* The write end stays open too, or the pipe would signal its end between two answers. */
    int fds[] = {shell_input, script, answers[0], answers[1], report};
    for (size_t i = 0; i < COUNT(fds); i++)
        if ((fds[i] = fcntl(fds[i], F_DUPFD, FD_REPORT + 1)) < 0) /* out of each other's way */
            return;
    for (size_t i = 0; i < COUNT(fds); i++)
        dup2(fds[i], FD_SHELL + i);
    closefrom(FD_REPORT + 1);
    execve("/proc/self/exe", (char *[]){COURIER_NAME, pid, NULL}, (char *[]){NULL});
}

/* The shell answers in lines: a letter for the question, and its last status. The first newline
 * ends whatever an interrupted shell had half read. */
static void ask(char question) {
    if (dprintf(FD_SHELL, "\n\\command echo %c$? >/proc/%d/fd/%d || :\n", question, getpid(),
                FD_ANSWERS) < 0)
        raise(SIGKILL);
}

/* The status in the answer to `question`; -1 if time runs out, or `abort` becomes readable. */
static int await(char question, int abort, int timeout_ms) {
    struct pollfd fds[] = {{.fd = FD_ANSWERS, .events = POLLIN}, {.fd = abort, .events = POLLIN}};
    while (poll(fds, COUNT(fds), timeout_ms) > 0 && !fds[1].revents) {
        char text[PIPE_BUF] = "";
        if (read(FD_ANSWERS, text, sizeof text - 1) <= 0)
            break;
        const char *answer = strchr(text, question);
        if (answer)
            return atoi(answer + 1) & 0xff;
    }
    return -1;
}

/* Tries for ever: the init ends both of us if the shell does not come back. */
static void interrupt(pid_t shell) {
    kill(shell, SIGNAL_UNWIND);
    close(FD_REPORT);
    /* A signal may take the question that follows it along, so each gets a second one. */
    for (unsigned round = 1;; round++) {
        ask('i');
        if (await('i', -1, RETRY_MS) >= 0)
            break;
        if (round % 2 == 0)
            kill(shell, SIGINT); /* for builtins that block, and run no trap meanwhile */
    }
    /* A signal may still be pending. Let it hit one of these, and not the next command. */
    do
        ask('q');
    while (await('q', -1, RETRY_MS) < 0);
}

int courier_main(pid_t shell) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGNAL_ABORT);
    int abort = signalfd(-1, &set, 0), self = getpid();

    if (dprintf(FD_SHELL,
                "\n\\trap '\\trap \"\" %d; \\kill -INT $$' %d; \\command echo b >/proc/%d/fd/%d; "
                "\\. /proc/%d/fd/%d </proc/%d/fd/0 >/proc/%d/fd/1 2>/proc/%d/fd/2\n",
                SIGNAL_UNWIND, SIGNAL_UNWIND, self, FD_ANSWERS, self, FD_TEXT, self, self,
                self) < 0)
        raise(SIGKILL);
    /* An error or a signal makes a shell drop what it has read, so both the question and an abort
     * wait until the command has begun. */
    await('b', -1, -1);
    ask('s');
    int status = await('s', abort, -1);
    if (status >= 0)
        return status;
    interrupt(shell);
    return 128 + SIGKILL;
}
