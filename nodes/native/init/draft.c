/* A draft has no name while it is written, so even SIGKILL leaves no part of it. Where the file
 * system cannot do that (overlayfs before Linux 6.10), it has a hidden one. */
#include "applets.h"

#include "loop.h"

#include <inttypes.h>
#include <libgen.h>

static char *hidden_path;

static char *choose_hidden_path(const struct draft *draft) {
    char name[48];
    snprintf(name, sizeof name, ".dsec-%d-%" PRIx64, getpid(), now_us());
    return join_path(draft->folder, name);
}

bool draft_open(struct draft *draft, const char *path) {
    char *copy = strdupa(path);
    *draft = (struct draft){.path = path, .folder = strdup(dirname(copy))};
    check(draft->folder, path);
    if (access(draft->folder, F_OK) < 0)
        check(make_folders(draft->folder), path);
    draft->fd = open(draft->folder, O_TMPFILE | O_RDWR, 0666);
    if (draft->fd < 0 && errno == EOPNOTSUPP) {
        hidden_path = choose_hidden_path(draft);
        draft->fd = open(hidden_path, O_CREAT | O_EXCL | O_RDWR, 0666);
    }
    return draft->fd >= 0;
}

void draft_publish(struct draft *draft) {
    if (!hidden_path) {
        char self[32];
        snprintf(self, sizeof self, "/proc/self/fd/%d", draft->fd);
        hidden_path = choose_hidden_path(draft);
        check(linkat(AT_FDCWD, self, AT_FDCWD, hidden_path, AT_SYMLINK_FOLLOW) == 0, draft->path);
    }
    check(close(draft->fd) == 0 && rename(hidden_path, draft->path) == 0, draft->path);
    free(draft->folder);
    free(hidden_path);
    hidden_path = NULL;
}

void draft_discard(void) {
    if (hidden_path)
        unlink(hidden_path);
}
