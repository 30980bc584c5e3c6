/* The applet that reports what happens to a folder's entries. It writes a NUL once it is watching,
 * and then for each event a letter, a path below the folder and a NUL. */
#include "applets.h"

#include <dirent.h>
#include <sys/inotify.h>

#define CHANGES (IN_CREATE | IN_MODIFY | IN_ATTRIB | IN_DELETE | IN_MOVE)
#define WATCHED (CHANGES | IN_DELETE_SELF | IN_MOVE_SELF | IN_ONLYDIR | IN_DONT_FOLLOW)
#define TOP 1 /* the first watch descriptor */

static int inotify;
static bool recursive;
static size_t top_size;
static char **folders; /* by watch descriptor */
static int folder_count;

static void report(char kind, const char *path) {
    printf("%c%s%c", kind, path[top_size] ? path + top_size + 1 : ".", '\0');
}

static void remember(int wd, const char *path) {
    if (wd >= folder_count) {
        check((folders = reallocarray(folders, 2 * wd, sizeof *folders)), path);
        while (folder_count < 2 * wd)
            folders[folder_count++] = NULL;
    }
    free(folders[wd]);
    check((folders[wd] = strdup(path)), path);
}

/* A new folder may have been filled before it was watched, so its entries are reported. */
static void watch_folder(const char *path, bool is_new) {
    int wd = inotify_add_watch(inotify, path, WATCHED | IN_EXCL_UNLINK);
    if (wd < 0) {
        check(folder_count && (errno == ENOENT || errno == ENOTDIR || errno == EACCES), path);
        return;
    }
    remember(wd, path);
    DIR *folder = recursive ? opendir(path) : NULL;
    if (!folder) {
        check(!recursive || errno == ENOENT || errno == ENOTDIR || errno == EACCES, path);
        return;
    }
    for (const struct dirent *entry; (entry = readdir(folder));) {
        if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, ".."))
            continue;
        char *child = join_path(path, entry->d_name);
        if (is_new && !atomic_file_is_hidden(entry->d_name))
            report('a', child);
        if (entry->d_type == DT_DIR || entry->d_type == DT_UNKNOWN)
            watch_folder(child, is_new);
        free(child);
    }
    closedir(folder);
}

static void forget(int wd) {
    inotify_rm_watch(inotify, wd);
    free(folders[wd]);
    folders[wd] = NULL;
}

static void forget_tree(const char *path) {
    size_t size = strlen(path);
    for (int wd = 0; wd < folder_count; wd++)
        if (folders[wd] && !strncmp(folders[wd], path, size) && strchr("/", folders[wd][size]))
            forget(wd);
}

/* The kernel calls a file that has no name yet by its inode's number. */
static bool is_unnamed(const struct inotify_event *event, const char *path) {
    return event->mask & (IN_ATTRIB | IN_MODIFY) && event->name[0] == '#' &&
           !event->name[1 + strspn(event->name + 1, "0123456789")] && access(path, F_OK) < 0;
}

static void on_entry(const struct inotify_event *event, const char *path) {
    static uint32_t written; /* the cookie of the rename that ends an atomic write */
    uint32_t mask = event->mask;
    if (atomic_file_is_hidden(event->name) || is_unnamed(event, path)) {
        written = mask & IN_MOVED_FROM ? event->cookie : written;
        return;
    }
    if (mask & (IN_CREATE | IN_MOVED_TO)) {
        report('a', path);
        if (recursive && mask & IN_ISDIR)
            watch_folder(path, mask & IN_CREATE);
    }
    if (mask & IN_MODIFY || (mask & IN_MOVED_TO && event->cookie == written))
        report('m', path);
    if (mask & IN_ATTRIB)
        report('t', path);
    if (mask & IN_DELETE)
        report('d', path);
    if (mask & IN_MOVED_FROM) {
        report('v', path);
        if (mask & IN_ISDIR)
            forget_tree(path);
    }
}

static void on_event(const struct inotify_event *event, const char *top) {
    if (event->mask & IN_Q_OVERFLOW) {
        fflush(stdout);
        applet_fail(EOVERFLOW, top);
    }
    if (event->wd >= folder_count || !folders[event->wd])
        return;
    if (event->len) {
        char *path = join_path(folders[event->wd], event->name);
        on_entry(event, path);
        free(path);
    } else if (event->mask & IN_IGNORED) {
        forget(event->wd);
    } else if (event->wd == TOP && event->mask & (IN_DELETE_SELF | IN_MOVE_SELF)) {
        report(event->mask & IN_DELETE_SELF ? 'd' : 'v', top);
    }
}

void applet_watch(char **arguments) {
    static _Alignas(struct inotify_event) char buffer[64 * KIB];
    const char *top = join_path(arguments[0], "."); /* so that a link to it is followed */
    top_size = strlen(top);
    recursive = atoi(arguments[1]);
    check((inotify = inotify_init()) >= 0, top);
    watch_folder(top, false);
    putchar('\0');
    while (true) {
        check(fflush(stdout) == 0, top);
        ssize_t size = read(inotify, buffer, sizeof buffer);
        check(size > 0 || errno == EINTR, top);
        for (char *at = buffer; at < buffer + size;) {
            const struct inotify_event *event = (const void *)at;
            on_event(event, top);
            at += sizeof *event + event->len;
        }
    }
}
