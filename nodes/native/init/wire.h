/* The frames between node and init. The Python side is dsec_nodes/guest/wire.py. */
#pragma once
#include "base.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "frames are copied as structs");

#define WIRE_VERSION 1
#define MAX_FEED (512 * KIB)
#define MAX_POLL (1 * MIB)
#define MAX_OUTPUT (64 * MIB)
#define MAX_REQUEST (3 * MIB)
#define MAX_REPLY (2 * MAX_POLL + 8 * KIB)
#define MAX_PROCESSES 1024
#define MAX_SUBJECT 4000
#define MAX_REFUSALS 32
#define MAX_MARKS 2048

enum op {
    OP_HELLO = 1,
    OP_SPAWN,
    OP_POLL,
    OP_FEED,
    OP_SIGNAL,
    OP_KILL,
    OP_RESIZE,
    OP_RELEASE,
    OP_LIST,
    OP_SWEEP,
    OP_REFUSALS,
    OP_SPAWN_TIMED,
    OP_EXPIRE,
    OP_TERMINAL,
    OP_CGROUP,
    OP_SPAWN_WITH_FILES,
    OP_MARKS,
    OP_PID,
    OP_NAMES,
};
enum status { OK, UNKNOWN_HANDLE, FULL, INVALID, SHELL_BUSY, NO_SHELL };
enum kind { KIND_EXEC, KIND_SCRIPT, KIND_APPLET, KIND_SHELL_COMMAND, KIND_EXEC_PASSED };
enum stage { STAGE_SETUP = 1, STAGE_USER, STAGE_CWD, STAGE_EXEC, STAGE_APPLET };
enum {
    SPAWN_OPEN_STDIN = 1,
    SPAWN_TTY = 2,
    SPAWN_LOSSLESS = 4,
    SPAWN_MAKE_CWD = 8,
    SPAWN_MERGE_OUTPUT = 16,
    SPAWN_TIMEOUT_KILLS_GROUP = 32, /* with neither of these two, it kills the whole tree */
    SPAWN_TIMEOUT_KILLS_NOTHING = 64,
    SPAWN_MAIN = 128, /* see main_output.h */
};
enum {
    STATE_ENDED = 1,
    STATE_TIMED_OUT = 2,
    STATE_KILLED = 4,
    STATE_OOM_KILLED = 8,
    STATE_REFUSALS = 16, /* the init holds some, of whichever process */
};

struct PACKED header {
    uint32_t size, id;
    uint8_t code; /* an op, or in a reply a status */
};

/* Followed by user, cwd, argv and env, each ended by NUL, and then the start of stdin. */
struct PACKED spawn {
    uint64_t handle, shell, timeout_ms;
    uint32_t max_output, limit, wait_ms;
    uint8_t kind, flags;
    uint16_t rows, columns;
    uint32_t argc, envc, strings_size;
};

/* A SPAWN whose limits the node watches. Its `timeout_ms` is only a backstop. */
struct PACKED timed_spawn {
    struct spawn spawn;
    uint32_t elapsed_ms; /* what the command has spent already, on starting its shell */
    uint8_t count_cpu;
};

/* A SPAWN_TIMED whose process writes files before it executes. They come before the strings. */
struct PACKED spawn_with_files {
    struct timed_spawn timed;
    uint32_t files_size;
};

/* Followed by the path, with its NUL, and then the content. */
struct PACKED file {
    uint32_t path_size, size;
    uint16_t mode;
};

/* End the process as timed out, if it has run for this long. Answered by its times. */
struct PACKED expire {
    uint64_t handle, limit_us;
};

struct PACKED times {
    uint64_t elapsed_us, cpu_us;
};

struct PACKED poll {
    uint64_t handle, offsets[2];
    uint32_t limit, wait_ms;
    uint8_t until_end;
};

/* Followed by the data. */
struct PACKED feed {
    uint64_t handle, offset;
    uint32_t wait_ms;
    uint8_t close;
};

struct PACKED signal {
    uint64_t handle;
    uint8_t number;
};

struct PACKED resize {
    uint64_t handle;
    uint16_t rows, columns;
};

/* Asks for the marks from these offsets on, and last for one of the present. For `hold_ms`, the
 * process then waits for its reader where its output would be dropped. */
struct PACKED marks_query {
    uint64_t handle, offsets[2];
    uint32_t hold_ms;
};

/* The output from these sizes of stdout and stderr on was written from this time on. */
struct PACKED mark {
    uint64_t time_us, sizes[2];
};

/* The answer to TERMINAL. Each is 0 or 1. */
struct PACKED terminal {
    uint8_t echo, canonical, leader_in_foreground;
};

/* One of a private network's files, which comes with the request. Answered by its descriptor. */
struct PACKED names {
    uint8_t index, has_file;
    uint16_t port;
    uint32_t server, upstream; /* in network order */
};

struct PACKED cause {
    uint8_t stage; /* 0 if nothing failed */
    uint16_t error, subject_size;
};

/* SPAWN and POLL are answered by a state, a stdin_state, two chunks and the cause's subject. */
struct PACKED state {
    uint8_t flags;
    uint16_t wait_status;
    uint64_t duration_us;
    struct cause cause;
};

struct PACKED stdin_state {
    uint64_t offset;
    uint8_t closed;
};

/* Followed by `length` bytes. */
struct PACKED chunk {
    uint64_t offset, size;
    uint32_t length;
    uint8_t last;
};

/* REFUSALS is answered by a list of these. */
struct PACKED refusal {
    int32_t call;     /* a system call's number; -1 for all that found no room in the list */
    uint32_t request; /* of an ioctl */
    uint32_t count;
};

struct request {
    union {
        uint64_t handle;
        struct spawn spawn;
        struct timed_spawn timed; /* after a plain SPAWN, the rest of it is zero */
        struct spawn_with_files with_files;
        struct expire expire;
        struct names names;
        struct poll poll;
        struct feed feed;
        struct signal signal;
        struct resize resize;
        struct marks_query marks;
    };
    char *user, *cwd, *arguments; /* of a SPAWN; the environment follows the arguments */
    const char *files; /* `with_files.files_size` bytes of them */
    int passed; /* the descriptor that came with it, or -1 */
    const char *data;
    size_t data_size;
};

/* Check a request's body and point into it. No I/O. */
bool request_parse(struct request *request, uint8_t op, char *body, size_t size);

static inline const char *file_path(const struct file *file) { return (const char *)(file + 1); }
static inline const char *file_end(const struct file *file) {
    return file_path(file) + file->path_size + file->size;
}
static inline char *next_string(char *string) { return string + strlen(string) + 1; }
