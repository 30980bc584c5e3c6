/* Atomic file writes. The file has no name while it is written, so even SIGKILL leaves no part of
 * it. Where the file system cannot do that (overlayfs before Linux 6.10), it has a hidden name. */
#include "applets.h"

#include "loop.h"

#include <inttypes.h>
#include <libgen.h>

#define HIDDEN ".dsec-"

static char *hidden_path;

bool atomic_file_is_hidden(const char *name) { return !strncmp(name, HIDDEN, strlen(HIDDEN)); }

static char *choose_hidden_path(const struct atomic_file *temp) {
    char name[48];
    snprintf(name, sizeof name, HIDDEN "%d-%" PRIx64, getpid(), now_us());
    return join_path(temp->folder, name);
}

bool atomic_file_open(struct atomic_file *temp, const char *path) {
    char *copy = strdupa(path);
    *temp = (struct atomic_file){.path = path, .folder = strdup(dirname(copy))};
    check(temp->folder, path);
    if (access(temp->folder, F_OK) < 0)
        check(make_folders(temp->folder), path);
    temp->fd = open(temp->folder, O_TMPFILE | O_RDWR, 0666);
    if (temp->fd < 0 && errno == EOPNOTSUPP) {
        hidden_path = choose_hidden_path(temp);
        temp->fd = open(hidden_path, O_CREAT | O_EXCL | O_RDWR, 0666);
    }
    return temp->fd >= 0;
}

void atomic_file_commit(struct atomic_file *temp) {
    if (!hidden_path) {
        char self[32];
        snprintf(self, sizeof self, "/proc/self/fd/%d", temp->fd);
        hidden_path = choose_hidden_path(temp);
        check(linkat(AT_FDCWD, self, AT_FDCWD, hidden_path, AT_SYMLINK_FOLLOW) == 0, temp->path);
    }
    check(close(temp->fd) == 0 && rename(hidden_path, temp->path) == 0, temp->path);
    free(temp->folder);
    free(hidden_path);
    hidden_path = NULL;
}

void atomic_file_discard(void) {
    if (hidden_path)
        unlink(hidden_path);
    hidden_path = NULL; /* or the next file would be taken to have that name */
}
