"""Which of E2B's errors each failure becomes. Its SDKs choose their exceptions by these."""

import logging
from enum import Enum

from aiohttp import web

import dsec

log = logging.getLogger(__name__)


class Code(Enum):
    """A kind of error, with its code in the Connect protocol and its HTTP status.

    The SDKs raise a `TimeoutException` for `unavailable`, so no fault of the platform has that.
    """

    INVALID = "invalid_argument", 400
    UNAUTHENTICATED = "unauthenticated", 401
    FORBIDDEN = "permission_denied", 403
    NOT_FOUND = "not_found", 404
    EXISTS = "already_exists", 409
    LIMITED = "resource_exhausted", 429
    INTERNAL = "internal", 500
    UNSUPPORTED = "unimplemented", 501
    GONE = "unavailable", 502
    """The SDKs take this status to mean that the sandbox is not running."""
    LOST = "data_loss", 500
    BUSY = "internal", 503
    TIMED_OUT = "deadline_exceeded", 504
    DISK_FULL = "internal", 507

    def __init__(self, connect: str, status: int) -> None:
        self.connect, self.status = connect, status


class Failure(Exception):
    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message.encode(errors="replace").decode())
        self.code = code


def gone(why: object) -> Failure:
    """The SDKs look for the words "was not found"."""
    return Failure(Code.GONE, f"The sandbox was not found: {why}")


def unsupported(what: str) -> Failure:
    return Failure(Code.UNSUPPORTED, f"dsec's gateway does not support {what}")


_CODES = {
    dsec.SandboxLost: Code.LOST,
    dsec.DiskFull: Code.DISK_FULL,
    dsec.PermissionDenied | dsec.Unauthorized: Code.FORBIDDEN,
    dsec.InvalidRequest | dsec.IsADirectory | dsec.NotADirectory: Code.INVALID,
    dsec.NotFound: Code.NOT_FOUND,
    dsec.Conflict: Code.EXISTS,
    dsec.QuotaExceeded: Code.LIMITED,
    dsec.Unavailable: Code.BUSY,
}


def failure_of(error: Exception) -> Failure:
    match error:
        case Failure():
            return error
        case dsec.SandboxEnded():
            return gone(error)
        case web.HTTPClientError():
            return Failure(Code.INVALID, error.text or error.reason)
        case dsec.Error():
            known = (code for kind, code in _CODES.items() if isinstance(error, kind))
            return Failure(next(known, Code.INTERNAL), str(error))
    log.error("a request to E2B's API failed", exc_info=error)
    return Failure(Code.INTERNAL, f"the gateway failed: {error!r}")


def sandbox_failure_of(error: Exception) -> Failure:
    """Like `failure_of`, inside a sandbox. One that dsec has forgotten is no missing file."""
    if isinstance(error, dsec.Conflict):  # the SDKs take `already_exists` for success
        return Failure(Code.INTERNAL, str(error))
    is_forgotten = isinstance(error, dsec.NotFound) and error.reason != "ENOENT"
    return gone(error) if is_forgotten else failure_of(error)
