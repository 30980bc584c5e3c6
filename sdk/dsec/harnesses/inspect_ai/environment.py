"""Inspect's `SandboxEnvironment`, implemented with one sandbox for each service of a sample.

A fault of the platform stays a `dsec.Error`, which makes its sample an error. Inspect would show
its own `SandboxUnavailableError` to the model, go on, and score the sample.
"""

import errno
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, overload

import anyio
from inspect_ai.tool import ToolError
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    sandboxenv,
)
from inspect_ai.util._sandbox.environment import HostMapping, PortMapping

import dsec
from dsec.harnesses.docker import run_attached
from dsec.harnesses.inspect_ai.config import CONFIG_FILES, DsecConfig
from dsec.harnesses.inspect_ai.run import Run, orphans, remove, with_its_sidecars
from dsec.harnesses.inspect_ai.sample import Sample

_MAX_OUTPUT_BYTES = 64 << 20  # the most that `run` keeps of a stream
_CANNOT_RUN = 126

# Inspect hands what `task_init` binds to later calls of it, to the samples and to `task_cleanup`.
_run: ContextVar[Run] = ContextVar("dsec_run")


@sandboxenv(name="dsec")
class DsecEnvironment(SandboxEnvironment):
    """Runs one service of an Inspect sample in a dsec sandbox.

    `sandbox().as_type(DsecEnvironment).sandbox` is the SDK's handle on it, and `.composition` that
    on all of the services of a Compose file.
    """

    def __init__(self, sample: Sample, service: str) -> None:
        super().__init__()
        self.sandbox = sample.services.sandboxes[service]
        self.composition = sample.services.composition
        self._sample = sample
        self._service = service
        self._guard = sample.guard

    @classmethod
    def config_files(cls) -> list[str]:
        return CONFIG_FILES

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> DsecConfig:
        return DsecConfig.model_validate(config)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        if (run := _run.get(None)) and not run.ended:
            await run.prepare(config)
            return
        _run.set(run := Run())
        try:
            await run.prepare(config)
        except BaseException:  # no `task_cleanup` follows
            with anyio.CancelScope(shield=True):
                await run.end(cleanup=True)
            raise

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        sample = await _run.get().start(config, task_name, metadata)
        return {service: cls(sample, service) for service in await sample.running()}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        sample = next(iter(environments.values())).as_type(cls)._sample
        await _run.get().stop(sample, interrupted=interrupted)

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        if kept := await _run.get().end(cleanup=cleanup):
            print("These stay until their idle timeout, or `inspect sandbox cleanup dsec`:")
            print(*(f"  dsec shell {id}" for id in kept), sep="\n")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        try:
            async with dsec.AsyncClient() as client:
                if id is None:
                    sandboxes, names = await orphans(client)
                else:
                    sandboxes, names = await with_its_sidecars(client, id), []
                await remove(client, sandboxes, names)
        except dsec.Error as error:
            raise SystemExit(f"dsec: {error}") from None
        print(f"Sandboxes stopped: {len(sandboxes)}")

    def default_polling_interval(self) -> float:
        return 0.5  # a poll is quick, but each is a step in the sandbox's history

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        command = ["dsec", "shell", self.sandbox.id, *(["--user", user] if user else [])]
        ports = [
            PortMapping(
                container_port=port,
                protocol="tcp",
                mappings=[HostMapping(host_ip=host, host_port=local)],
            )
            for port, (host, local) in (await self._sample.forwards(self._service)).items()
        ]
        return SandboxConnection(type="dsec", command=shlex.join(command), ports=ports or None)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        _refuse_nul(*cmd, cwd or "")
        await self._sample.messages.flush()
        try:
            result = await run_attached(
                self.sandbox,
                self._guard,
                cmd,
                stdin=input,
                cwd=cwd or None,
                env=env,
                user=user,
                timeout=timeout or None,
                timeout_kills="group",  # as the `timeout` program does in its Docker sandbox
                max_output=min(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE, _MAX_OUTPUT_BYTES),
            )
        except (dsec.InvalidRequest, UnicodeEncodeError) as error:  # such as too long a command
            raise _tool_error(errno.EINVAL, str(error)) from error
        if result.outcome == "timed_out":
            message = f"Command timed out after {timeout} seconds"
            raise SandboxTimeoutError(message, result.text, reason="command")
        if result.truncated:
            limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            raise OutputLimitExceededError(limit, result.text)
        stdout, stderr = (each.decode(errors="replace") for each in (result.stdout, result.stderr))
        if (result.exit_code, stderr) == (_CANNOT_RUN, f"dsec: {cmd[0]}: Permission denied\n"):
            raise _os_error(errno.EACCES, cmd[0])
        return ExecResult(result.exit_code == 0, result.exit_code, stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        await self._sample.messages.flush()
        with _file_errors(file), self._guard.call():
            await self.sandbox.write(file, contents, user=user)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        limit = SandboxEnvironmentLimits
        try:
            with _file_errors(file), self._guard.call():
                data = await self.sandbox.read(file, user=user, max_bytes=limit.MAX_READ_FILE_SIZE)
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise OutputLimitExceededError(limit.MAX_READ_FILE_SIZE_STR, None) from None
            raise
        return data.decode() if text else data


def _refuse_nul(*words: str) -> None:
    if any("\0" in word for word in words):
        raise ValueError("embedded null byte")  # by these words Inspect knows a model's mistake


@contextmanager
def _file_errors(file: str) -> Iterator[None]:
    """Turn a file error in the sandbox into the `OSError` that Inspect expects."""
    _refuse_nul(file)
    try:
        yield
    except dsec.PermissionDenied as error:  # also on a read-only file system
        raise _os_error(errno.EACCES, file) from error
    except (dsec.InvalidRequest, UnicodeEncodeError) as error:  # such as too long a name
        raise _tool_error(errno.EINVAL, str(error), file) from error
    except (dsec.FileError, dsec.NotFound) as error:
        if (number := getattr(errno, error.reason or "", None)) is None:
            raise
        raise _os_error(number, file) from error


def _os_error(number: int, file: str) -> OSError:
    return _tool_error(number, os.strerror(number), file)


def _tool_error(number: int, message: str, file: str | None = None) -> OSError:
    """Return an `OSError` that a tool shows to the model.

    Inspect does that for only a few errnos. Any other, such as that of a full disk, would make the
    sample an error, and so let the model escape its score.
    """
    kind = type(OSError(number, message))  # such as FileNotFoundError, which callers catch
    error: OSError = type(kind.__name__, (kind, ToolError), {})(number, message, file)
    vars(error)["message"] = str(error)
    return error
