#include "wire.h"

static bool parse_spawn(struct request *request, char *rest, size_t size) {
    const struct spawn *spawn = &request->spawn;
    if (spawn->kind > KIND_EXEC_PASSED || spawn->argc == 0 || spawn->limit > MAX_POLL ||
        spawn->max_output > MAX_OUTPUT ||
        (spawn->flags & SPAWN_LOSSLESS && spawn->max_output == 0) ||
        spawn->timeout_ms > UINT64_MAX / 2000)
        return false;
    if (spawn->strings_size == 0 || spawn->strings_size > size || rest[spawn->strings_size - 1])
        return false;

    uint64_t strings = 0;
    for (char *string = rest; string < rest + spawn->strings_size; string = next_string(string))
        strings++;
    if (strings != UINT64_C(2) + spawn->argc + spawn->envc)
        return false;

    request->user = rest;
    request->cwd = next_string(request->user);
    request->arguments = next_string(request->cwd);
    request->data += spawn->strings_size;
    request->data_size -= spawn->strings_size;
    return request->data_size <= MAX_FEED;
}

static bool parse_files(struct request *request) {
    if (request->with_files.files_size > request->data_size)
        return false;
    request->files = request->data;
    request->data += request->with_files.files_size;
    request->data_size -= request->with_files.files_size;
    for (const char *at = request->files; at < request->data; at = file_end((const void *)at)) {
        const struct file *file = (const void *)at;
        uint64_t left = request->data - at;
        if (left < sizeof *file || (uint64_t)file->path_size + file->size > left - sizeof *file ||
            file->path_size == 0 || file_path(file)[file->path_size - 1])
            return false;
    }
    return true;
}

bool request_parse(struct request *request, uint8_t op, char *body, size_t size) {
    static const size_t fixed_sizes[] = {
        [OP_HELLO] = 0,
        [OP_SPAWN] = sizeof(struct spawn),
        [OP_POLL] = sizeof(struct poll),
        [OP_FEED] = sizeof(struct feed),
        [OP_SIGNAL] = sizeof(struct signal),
        [OP_KILL] = sizeof request->handle,
        [OP_RESIZE] = sizeof(struct resize),
        [OP_RELEASE] = sizeof request->handle,
        [OP_LIST] = 0,
        [OP_SWEEP] = sizeof request->handle,
        [OP_REFUSALS] = 0,
        [OP_NAMES] = sizeof(struct names),
        [OP_SPAWN_TIMED] = sizeof(struct timed_spawn),
        [OP_EXPIRE] = sizeof(struct expire),
        [OP_TERMINAL] = sizeof request->handle,
        [OP_CGROUP] = sizeof request->handle,
        [OP_SPAWN_WITH_FILES] = sizeof(struct spawn_with_files),
        [OP_MARKS] = sizeof(struct marks_query),
        [OP_PID] = sizeof request->handle,
    };
    if (op < OP_HELLO || op >= COUNT(fixed_sizes) || size < fixed_sizes[op])
        return false;
    size_t fixed = fixed_sizes[op];
    memset(request, 0, sizeof *request);
    request->data = body + fixed;
    request->data_size = size - fixed;
    memcpy(request, body, fixed);

    switch (op) {
    case OP_SPAWN:
    case OP_SPAWN_TIMED:
        return parse_spawn(request, body + fixed, size - fixed);
    case OP_SPAWN_WITH_FILES:
        return parse_files(request) &&
               parse_spawn(request, body + size - request->data_size, request->data_size);
    case OP_FEED:
        return request->data_size <= MAX_FEED;
    case OP_POLL:
        return size == fixed && request->poll.limit <= MAX_POLL;
    default:
        return size == fixed;
    }
}
