"""Runs a request's code: one function call to compile it, if need be, and one to run it."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import dsec
from dsec_gateways.sandbox_fusion.languages import LANGUAGES
from dsec_gateways.sandbox_fusion.messages import CommandResult, RunCode, RunCodeResponse

FOLDER = "/tmp/run_code"
MAX_OUTPUT_BYTES = 8 << 20
MAX_FILES_BYTES = 64 << 20
MIN_SECONDS = 0.001
"""What a timeout of 0 becomes."""
START_SECONDS = 3600.0
"""The most that the platform allows. The first requests wait while a built-in image is made."""

_NOT_FOUND = 127
_BY_SIGNAL = 128


class CannotRun(Exception):
    """The request is well formed, but neither its code nor a passing fault kept it from running."""


@dataclass(frozen=True, slots=True)
class Runner:
    client: dsec.AsyncClient
    images: Mapping[str, str]
    """The image of each language."""
    default_memory_mb: int
    job: str | None = None

    async def run(self, request: RunCode) -> RunCodeResponse:
        """Return what the code did. A fault of the platform is raised, and never a response."""
        language = LANGUAGES[request.language]
        files = {_absolute(path): data for path, data in request.decoded_files().items()}
        files[_absolute(language.source)] = request.code.encode()
        wanted = [_absolute(path) for path in request.fetch_files]
        compiled = None
        if language.compile:
            artifact = _absolute(language.artifact)
            compiled = await self._call(
                request, language.compile, request.compile_timeout, files, [artifact, *wanted]
            )
            if compiled.exit_code != 0 or artifact not in compiled.files:
                return _response(request, compiled, None)
            files[artifact] = compiled.files[artifact]
        ran = await self._call(
            request, language.run, request.run_timeout, files, wanted, request.stdin
        )
        return _response(request, compiled, ran)

    async def _call(
        self,
        request: RunCode,
        command: str,
        seconds: float,
        files: Mapping[str, bytes],
        outputs: Sequence[str],
        stdin: str | None = None,
    ) -> dsec.Result:
        memory_mb = self.default_memory_mb
        if request.memory_limit_mb > 0:
            memory_mb = request.memory_limit_mb
            # SandboxFusion lets the stack grow to the limit too, and deep recursion relies on that.
            command = f"ulimit -S -s {memory_mb * 1024}; {command}"
        try:
            result = await self.client.call(
                self.images[request.language],
                ["sh", "-c", f"cd {FOLDER}; {command}"],
                files=files,
                outputs=outputs,
                stdin=stdin,
                timeout=max(seconds, MIN_SECONDS),
                memory_mb=memory_mb,
                max_output=MAX_OUTPUT_BYTES,
                max_files_bytes=MAX_FILES_BYTES,
                start_timeout=START_SECONDS,
                job=self.job,
                labels={"dsec.gateway": "sandbox_fusion", "language": request.language},
            )
        except dsec.Error as error:
            if isinstance(error, dsec.FileError) or error.reason == "ENOENT":
                raise CannotRun(f"cannot write the request's files: {error}") from None
            raise
        if result.exit_code == _NOT_FOUND:
            await self._check_tool(request.language)
        return result

    async def _check_tool(self, language: str) -> None:
        """Raise if the image lacks the language, which would otherwise look like wrong code."""
        image, tool = self.images[language], LANGUAGES[language].tool
        found = await self.client.call(image, ["sh", "-c", f"command -v {tool}"], job=self.job)
        if found.exit_code != 0:
            raise CannotRun(
                f"the image {image} has no `{tool}`, or no `sh`; "
                f"start `dsec gateway` with --code-image {language}=IMAGE"
            )


def _absolute(path: str) -> str:
    return posixpath.join(FOLDER, path)


def _response(
    request: RunCode, compiled: dsec.Result | None, ran: dsec.Result | None
) -> RunCodeResponse:
    last = ran or compiled
    assert last is not None
    notes = [
        f"{path} was left out, as it is past the limit of {MAX_FILES_BYTES >> 20} MiB"
        for path, reason in last.missing.items()
        if reason == "EFBIG"
    ]
    if last.truncated:
        notes.append(f"the middle of an output past {MAX_OUTPUT_BYTES >> 20} MiB was left out")
    return RunCodeResponse(
        status="Success" if ran and ran.exit_code == 0 else "Failed",
        message="; ".join(notes),
        compile_result=_command_result(compiled) if compiled else None,
        run_result=_command_result(ran) if ran else None,
        executor_pod_name=last.sandbox_id,
        files={
            path: last.files[_absolute(path)]
            for path in request.fetch_files
            if _absolute(path) in last.files
        },
    )


def _command_result(result: dsec.Result) -> CommandResult:
    timed_out = result.outcome == "timed_out"
    # As in Python's `subprocess`, a signal is a negative code.
    code = result.exit_code if result.outcome == "exited" else _BY_SIGNAL - result.exit_code
    return CommandResult(
        status="TimeLimitExceeded" if timed_out else "Finished",
        execution_time=max(0.0, result.duration - result.uncounted_seconds),
        return_code=None if timed_out else code,
        stdout=result.stdout.decode(errors="replace"),
        stderr=result.stderr.decode(errors="replace"),
    )
