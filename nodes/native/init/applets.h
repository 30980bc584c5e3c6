/* Programs built into the init, so that files and ports work in an empty image. Each runs in its
 * own confined child process, so none needs to free memory or clean up on failure. */
#pragma once
#include "base.h"

_Noreturn void applet_run(size_t argc, char **argv);
/* Unless `succeeded`, end the applet with errno and `subject`. */
void check(bool succeeded, const char *subject);
/* End the applet with `error` and `subject`. */
_Noreturn void applet_fail(int error, const char *subject);

/* Copy until `limit` bytes or the end, and return the count. */
uint64_t copy_bytes(int from, int to, uint64_t limit, const char *subject);
/* Unless its uid is -1, it gets the folders that the applet makes and the file that it writes. */
extern struct owner {
    uid_t uid;
    gid_t gid;
} new_owner;
/* As mkdir -p. */
bool make_folders(const char *path);
char *join_path(const char *folder, const char *name);
/* Call `visit` with the path and name of each entry of a folder, in order. */
void visit_folder(const char *path, void (*visit)(const char *path, const char *name));

/* A temporary file that gets its final name only once it is complete. */
struct atomic_file {
    int fd;
    char *folder;
    const char *path;
};
/* Creates the parent folders too. False, with errno, if no file can be created there. */
bool atomic_file_open(struct atomic_file *temp, const char *path);
void atomic_file_commit(struct atomic_file *temp);
/* Remove the open temporary file, if it has a name. */
void atomic_file_discard(void);
/* Whether this is the name that such a file has until it gets its own. */
bool atomic_file_is_hidden(const char *name);

/* Write each `struct file` as the `write` applet would. It may leave descriptors open. */
void write_files(const char *files, size_t size);

void applet_read(char **arguments);
void applet_write(char **arguments);
void applet_write_with(char **arguments);
void applet_list_attributes(char **arguments);
void applet_stat_attributes(char **arguments);
void applet_list(char **arguments);
void applet_list_tree(char **arguments);
void applet_stat(char **arguments);
void applet_remove(char **arguments);
void applet_remove_tree(char **arguments);
void applet_pack(char **arguments);
void applet_pack_exact(char **arguments);
void applet_unpack(char **arguments);
void applet_unpack_exact(char **arguments);
void applet_connect(char **arguments);
void applet_watch(char **arguments);
