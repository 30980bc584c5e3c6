/* Programs built into the init, so that files and ports work in an image with nothing in it.
 * Each runs in a confined child of its own, which is why none frees what it holds or unwinds. */
#pragma once
#include "base.h"

_Noreturn void applet_run(size_t argc, char **argv);
/* Unless `succeeded`, end the applet with errno and `subject`. */
void check(bool succeeded, const char *subject);
_Noreturn void refuse(int error, const char *subject);

/* Copy until `limit` bytes or the end, and return the count. */
uint64_t copy_bytes(int from, int to, uint64_t limit, const char *subject);
/* As mkdir -p. */
bool make_folders(const char *path);
char *join_path(const char *folder, const char *name);
/* Call `visit` with the path and name of each entry of a folder, in order. */
void visit_folder(const char *path, void (*visit)(const char *path, const char *name));

/* A file that takes its name only once it is whole. */
struct draft {
    int fd;
    char *folder;
    const char *path;
};
/* Makes the parents. False, with errno, if the folder takes no new file. */
bool draft_open(struct draft *draft, const char *path);
void draft_publish(struct draft *draft);
/* Remove the open draft, if it has a name. */
void draft_discard(void);

void applet_read(char **arguments);
void applet_write(char **arguments);
void applet_list(char **arguments);
void applet_stat(char **arguments);
void applet_remove(char **arguments);
void applet_remove_tree(char **arguments);
void applet_pack(char **arguments);
void applet_unpack(char **arguments);
void applet_connect(char **arguments);
