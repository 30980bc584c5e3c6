#include "tracer.h"

#include <dirent.h>
#include <signal.h>

static pid_t tracer_of(int tasks, const char *thread) {
    static const char key[] = "\nTracerPid:";
    char path[NAME_MAX + sizeof "/status"], text[512] = "";
    snprintf(path, sizeof path, "%s/status", thread);
    int fd = openat(tasks, path, O_RDONLY | O_CLOEXEC);
    const char *line = read(fd, text, sizeof text - 1) > 0 ? strstr(text, key) : NULL;
    close_fd(&fd);
    return line ? atoi(line + strlen(key)) : 0;
}

void kill_tracers(pid_t pid) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/task", pid);
    DIR *tasks = opendir(path);
    if (!tasks)
        return;
    for (const struct dirent *entry; (entry = readdir(tasks));) {
        pid_t tracer = *entry->d_name == '.' ? 0 : tracer_of(dirfd(tasks), entry->d_name);
        if (tracer > 1)
            kill(tracer, SIGKILL);
    }
    closedir(tasks);
}
