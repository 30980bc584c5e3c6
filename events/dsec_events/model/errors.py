"""What the platform did wrong, or refused to do. What a workload did is never an error."""

import errno
from collections.abc import Sequence
from typing import Any

import msgspec

BY_CODE: dict[str, type["Error"]] = {}


class Problem(msgspec.Struct, frozen=True, omit_defaults=True):
    """An error as data, for the bus and the log."""

    code: str
    message: str
    reason: str | None = None

    def exception(self) -> "Error":
        error = BY_CODE.get(self.code, Error)(self.message, reason=self.reason)
        error.code = self.code  # codes are an open set: one from a newer server survives
        return error


class Error(Exception):
    """The base of dsec's errors. `code` is stable; the message is for people."""

    code = "internal"
    results: Sequence[Any] = ()
    """From `call_many`: for each case, its `Result` if it finished, else `None`."""

    def __init_subclass__(cls) -> None:
        BY_CODE.setdefault(cls.code, cls)

    def __init__(self, message: str, *, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason

    def problem(self) -> Problem:
        return Problem(self.code, str(self), self.reason)


class InvalidRequest(Error):
    """The request is malformed, or asks for what no node can do. Sending it again will not help."""

    code = "invalid_request"


class NotFound(Error):
    """There is no such sandbox, image, process or file."""

    code = "not_found"


class Conflict(Error):
    """The id or name is taken by something else."""

    code = "conflict"


class QuotaExceeded(Error):
    """The project's quota does not allow it."""

    code = "quota_exceeded"


class Unauthorized(Error):
    """The server does not take the URL's credentials: they are wrong, or were revoked."""

    code = "unauthorized"


class Unavailable(Error):
    """The platform cannot do it now. Sending it again later may work."""

    code = "unavailable"


class SandboxEnded(Error):
    """The sandbox has ended; `reason` says why."""

    code = "sandbox_ended"


class SandboxLost(Error):
    """The platform lost the sandbox; `reason` says how. Do not score the rollout."""

    code = "sandbox_lost"


class OutcomeUnknown(Error):
    """The node restarted or was lost in a step, which may have acted. It is never run again."""

    code = "outcome_unknown"


class UploadLost(Error):
    """The node does not have the bytes that were sent ahead of a step. Send them again."""

    code = "upload_lost"


class FileError(Error):
    """The sandbox's file system refused; `reason` is the errno's name, such as `ENOTEMPTY`."""

    code = "file_error"


class PermissionDenied(FileError):
    """The user may not do that to the file."""

    code = "permission_denied"


class DiskFull(FileError):
    """The sandbox's disk has no free space for the file."""

    code = "disk_full"


class IsADirectory(FileError):
    """A folder is where a file was expected."""

    code = "is_a_directory"


class NotADirectory(FileError):
    """A file is where a folder was expected."""

    code = "not_a_directory"


_BY_ERRNO: dict[int, type[Error]] = {
    errno.ENOENT: NotFound,
    errno.ECONNREFUSED: NotFound,
    errno.EACCES: PermissionDenied,
    errno.EPERM: PermissionDenied,
    errno.EROFS: PermissionDenied,
    errno.ENOSPC: DiskFull,
    errno.EDQUOT: DiskFull,
    errno.EISDIR: IsADirectory,
    errno.ENOTDIR: NotADirectory,
}


def file_error(number: int, message: str) -> Error:
    """The error that stands for an errno."""
    return _BY_ERRNO.get(number, FileError)(message, reason=errno.errorcode.get(number))
