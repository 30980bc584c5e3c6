#include "applets.h"

#include "child.h"

#include <dirent.h>

static const struct applet {
    const char *name;
    size_t argument_count;
    void (*run)(char **arguments); /* NULL follows the last */
    bool takes_more;
} applets[] = {
    {"read", 1, applet_read, false},
    {"write", 3, applet_write, false},
    {"write-with", 5, applet_write_with, true},
    {"list-attributes", 1, applet_list_attributes, false},
    {"stat-attributes", 1, applet_stat_attributes, false},
    {"list", 1, applet_list, false},
    {"list-tree", 1, applet_list_tree, false},
    {"stat", 1, applet_stat, false},
    {"remove", 1, applet_remove, false},
    {"remove-tree", 1, applet_remove_tree, false},
    {"pack", 1, applet_pack, false},
    {"pack-exact", 1, applet_pack_exact, false},
    {"unpack", 1, applet_unpack, false},
    {"unpack-exact", 1, applet_unpack_exact, false},
    {"connect", 1, applet_connect, false},
    {"watch", 2, applet_watch, false},
};

void applet_run(size_t argc, char **argv) {
    for (const struct applet *applet = applets; applet < applets + COUNT(applets); applet++)
        if (strcmp(applet->name, argv[0]) == 0 &&
            (applet->takes_more ? argc > applet->argument_count
                                : argc == 1 + applet->argument_count)) {
            applet->run(argv + 1);
            _exit(0);
        }
    applet_fail(ENOSYS, argv[0]);
}

void applet_fail(int error, const char *subject) {
    atomic_file_discard();
    errno = error;
    child_fail(STAGE_APPLET, subject);
}

void check(bool succeeded, const char *subject) {
    if (!succeeded)
        applet_fail(errno, subject);
}

uint64_t copy_bytes(int from, int to, uint64_t limit, const char *subject) {
    static char buffer[256 * KIB];
    uint64_t copied = 0;
    while (copied < limit) {
        ssize_t count = read(from, buffer, MIN(sizeof buffer, limit - copied));
        if (count == 0)
            break;
        check(count > 0 && write_all(to, buffer, count), subject);
        copied += count;
    }
    return copied;
}

struct owner new_owner = {-1, -1};

static bool make_folder(const char *path) {
    if (mkdir(path, 0777) < 0)
        return errno == EEXIST;
    return new_owner.uid == (uid_t)-1 || lchown(path, new_owner.uid, new_owner.gid) == 0;
}

bool make_folders(const char *path) {
    /* Trying each ancestor of each folder would take a deep tree minutes. */
    if (make_folder(path))
        return true;
    char *copy = strdup(path);
    bool made = copy;
    for (char *end = copy; made && *end;) {
        end = strchrnul(end + 1, '/');
        char separator = *end;
        *end = '\0';
        made = make_folder(copy);
        *end = separator;
    }
    free(copy);
    return made;
}

char *join_path(const char *folder, const char *name) {
    char *path;
    check(asprintf(&path, "%s/%s", strcmp(folder, "/") ? folder : "", name) >= 0, name);
    return path;
}

static int by_name(const struct dirent **left, const struct dirent **right) {
    return strcmp((*left)->d_name, (*right)->d_name);
}

void visit_folder(const char *path, void (*visit)(const char *path, const char *name)) {
    struct dirent **entries;
    int count = scandir(path, &entries, NULL, by_name);
    check(count >= 0, path);
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        if (strcmp(name, ".") && strcmp(name, "..")) {
            char *child = join_path(path, name);
            visit(child, name);
            free(child);
        }
        free(entries[i]);
    }
    free(entries);
}
