"""The request and the response of `/run_code`, with SandboxFusion's names and defaults."""

import base64
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from dsec import InvalidRequest
from dsec_gateways.sandbox_fusion.languages import LANGUAGES

MAX_FILES = 62
"""A call takes 64, with the code and what the compiler made of it."""
MAX_FETCH_FILES = 31
"""A call returns 32, with what the compiler made."""
MAX_SECONDS = 3600
IGNORED_FILE = "IGNORE_THIS_FILE"
"""SandboxFusion does not write a file that has this in its path."""

_Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
_Path = Annotated[str, Meta(min_length=1, max_length=1024, pattern=r"^[^\x00]*\Z")]


class RunCode(msgspec.Struct, frozen=True, kw_only=True):
    code: str
    language: str
    stdin: str | None = None
    compile_timeout: _Seconds = 10.0
    run_timeout: _Seconds = 10.0
    memory_limit_mb: Annotated[int, Meta(le=1 << 40)] = msgspec.field(
        default=-1, name="memory_limit_MB"
    )
    """Zero or less sets none."""
    files: Annotated[dict[_Path, str | None], Meta(max_length=MAX_FILES)] = {}
    """Each file's content, in base64."""
    fetch_files: Annotated[tuple[_Path, ...], Meta(max_length=MAX_FETCH_FILES)] = ()

    def decoded_files(self) -> dict[str, bytes]:
        """Return the content of the files that are to be written."""
        decoded = {}
        for path, content in self.files.items():
            if content is not None and IGNORED_FILE not in path:
                try:
                    decoded[path] = base64.b64decode(content)
                except ValueError as error:
                    raise InvalidRequest(f"the file {path!r} is not base64: {error}") from None
        return decoded


class CommandResult(msgspec.Struct, frozen=True, kw_only=True):
    status: Literal["Finished", "TimeLimitExceeded"]
    execution_time: float
    return_code: int | None
    stdout: str
    stderr: str


class RunCodeResponse(msgspec.Struct, frozen=True, kw_only=True):
    status: Literal["Success", "Failed", "SandboxError"]
    message: str = ""
    compile_result: CommandResult | None = None
    run_result: CommandResult | None = None
    executor_pod_name: str | None = None
    """The sandbox that has the last command in its history."""
    files: dict[str, bytes] = {}


# Like SandboxFusion, it takes a number in a string, and ignores a field that it does not know.
_DECODER = msgspec.json.Decoder(RunCode, strict=False)


def parse(body: bytes) -> RunCode:
    """Decode a request, or raise `InvalidRequest`."""
    try:
        request = _DECODER.decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidRequest(str(error)) from None
    if request.language not in LANGUAGES:
        raise InvalidRequest(
            f"the language {request.language[:40]!r} is not supported; "
            f"these are: {', '.join(LANGUAGES)}"
        )
    return request
