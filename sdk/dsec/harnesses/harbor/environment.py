"""Harbor's environment interface, implemented with one sandbox for each service of a trial."""

import asyncio
import copy
import stat
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import cached_property, partial
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.models.task.config import NetworkPolicy

import dsec
from dsec import api_keys
from dsec.harnesses import docker
from dsec.harnesses.faults import FaultGuard
from dsec.harnesses.harbor import verification
from dsec.harnesses.harbor.errors import RuntimeRequestError, trial_guard
from dsec.harnesses.harbor.options import DsecOptions
from dsec.harnesses.harbor.startup import Startup, policy_of
from dsec.harnesses.harbor.trajectory import TrajectoryFiles
from dsec.harnesses.harbor.validation import ValidatedAtStart
from dsec.harnesses.harbor.verification import Verification
from dsec.harnesses.harbor.verifier_hook import HookedEnvironment
from dsec.harnesses.messages import Messages
from dsec.harnesses.services import Services
from dsec_events.model.spec import GRADES

MAX_OUTPUT_BYTES = 16 << 20
BRIEF_SECONDS = 5
EMPTYING_SECONDS = 300
"""Timeouts for commands that Harbor does not limit, whose programs the agent may have replaced."""


class DsecEnvironment(ValidatedAtStart, Startup, HookedEnvironment, BaseEnvironment):
    """Runs a Harbor trial in a dsec sandbox, with one more for each sidecar."""

    options_model = DsecOptions
    options: DsecOptions

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._client: dsec.AsyncClient | None = None
        self._services: Services | None = None
        self.sandbox_id: str | None = None
        """The id of the agent's sandbox, also after `stop`."""
        self._working_at_start: frozenset[str] = frozenset()
        self._verification: Verification | None = None
        self._baseline_of: str | None = None
        self._trajectory: TrajectoryFiles | None = None

    @staticmethod
    def type() -> str:
        return "dsec"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            docker_compose=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        """Declare limits but no reservations, as dsec overcommits."""
        return EnvironmentResourceCapabilities(
            cpu_limit=True, memory_limit=True, fractional_cpus=True
        )

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        super().preflight(kwargs)
        try:
            dsec.Client().close()
        except dsec.Error as error:
            raise SystemExit(f"dsec: {error}") from None

    @cached_property
    def _guard(self) -> FaultGuard:
        return trial_guard(self.context_id)  # which Harbor sets after `__init__`

    @property
    def sandbox(self) -> dsec.AsyncSandbox:
        """The SDK's handle on the agent's sandbox, from `start` until `stop`."""
        return self._running.main

    @property
    def composition(self) -> dsec.AsyncComposition | None:
        """The SDK's handle on all of the services, if the task has a Compose file."""
        return self._running.composition

    @property
    def _running(self) -> Services:
        if self._services is None:
            raise RuntimeError(f"the environment {self.session_id} is not running")
        return self._services

    def _sandbox_of(self, service: str | None) -> dsec.AsyncSandbox:
        if service is None:
            return self.sandbox
        if service not in (found := self._running.sandboxes):
            raise RuntimeError(f"there is no service {service!r}; there are: {', '.join(found)}")
        return found[service]

    async def start(self, force_build: bool) -> None:
        try:
            with self._guard.call():
                await self._start(force_build)
        except RuntimeRequestError:
            raise
        except (dsec.Error, OSError, RuntimeError, ValueError) as error:
            # Under a name that Harbor does not know, a trial keeps the rewards of earlier steps.
            raise SandboxBuildFailedError(str(error)) from error

    async def _start(self, force_build: bool) -> None:
        self.validate()
        self._client = dsec.AsyncClient()
        # This label gives a sandbox the allowance of a grader under a quota.
        labels = {GRADES: self._baseline_of} if self._baseline_of else {}
        try:
            self._services = await self._start_services(
                self._client, labels, force_build=force_build
            )
        except dsec.BuildFailed as error:
            raise SandboxBuildFailedError(str(error)) from error
        self.sandbox_id = self.sandbox.id
        made = await self.ensure_dirs(self._mount_targets(writable_only=True))
        if made and made.return_code:
            raise RuntimeError(f"cannot make Harbor's folders in the sandbox: {made.stdout}")
        await self._upload_environment_dir_after_start()
        self._working_at_start = await verification.probe(self._run)
        if self._mount_targets() == [verification.FOLDER]:  # a separate verifier's environment
            self._verification = Verification(self._run, self._working_at_start)
        elif self._baseline_of is None:
            self._trajectory = TrajectoryFiles(self.trial_paths.agent_dir, Messages(self.sandbox))

    async def record_messages(self) -> None:
        """Keep the new messages of the agent's trajectory as notes of its sandbox."""
        if self._trajectory is not None:
            await self._trajectory.sync()

    async def stop(self, delete: bool) -> None:
        """Stop the sandboxes, whatever `delete` says. Their histories and images stay.

        A fault is raised once more, since Harbor and its agents swallow many exceptions.
        """
        client, services, self._client, self._services = self._client, self._services, None, None
        trajectory, self._trajectory = self._trajectory, None
        try:
            if trajectory is not None:
                await trajectory.messages.close(after_fault=self._guard.fault is not None)
            if services is not None:
                await services.check_sidecars(self._guard)
                await services.stop()
        except dsec.Error as error:  # too late to have changed the reward
            self.logger.warning(f"The sandbox is left to its idle timeout: {error}")
        finally:
            if client is not None:
                await client.close()
        self._guard.check()

    async def stop_service(self, service: str) -> None:
        with self._guard.call():
            await self._sandbox_of(service).stop()

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        self._guard.check()
        try:
            for sandbox in self._under_policy:
                await sandbox.set_network(policy_of(network_policy))
        except dsec.Error as error:  # even a refusal: Harbor would grade an agent that never ran
            raise self._guard.record(error) from error

    async def _run(
        self, command: str | list[str], service: str | None = None, **options: Any
    ) -> dsec.Result:
        return await docker.run_attached(
            self._sandbox_of(service), self._guard, command, merge_output=True, **options
        )

    @contextmanager
    def verifying(self, timeout: float | None) -> Iterator[None]:
        self._verification = self._verification or Verification(self._run, self._working_at_start)
        self._verification.seconds_left = timeout
        try:
            yield
        finally:
            self._verification = None

    @asynccontextmanager
    async def baseline(self) -> AsyncIterator[BaseEnvironment]:
        fresh = copy.copy(self)  # with this one's guard, user and network policy
        fresh._client, fresh._services, fresh.default_user = None, None, None
        fresh._baseline_of, fresh._trajectory = self.sandbox.id, None
        try:
            await fresh.start(force_build=False)
            await fresh.run_healthcheck()
            with fresh.with_default_user(self.default_user):
                yield fresh
        finally:
            await fresh.stop(delete=True)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        await self.record_messages()
        user, env = self._resolve_user(user), self._merge_env(env)
        if command == verification.FIRST_COMMAND and self._verification is None:
            self._verification = Verification(self._run, self._working_at_start)
        run = self._verification.run if self._verification else self._run
        if self.composition is not None:  # its main process has the file's directory
            cwd = cwd or self.task_env_config.workdir
        kills = "tree" if self._verification else "nothing"  # Docker's kills nothing
        result = await run(command, timeout_kills=kills, **_options(cwd, env, timeout_sec, user))
        if result is None:
            return ExecResult(return_code=0)  # on to the download, which gives the reward
        return _in_time(result, timeout_sec)

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """Run a command in a service. A sidecar gets none of the agent's defaults, and `sh`."""
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        options = _options(cwd, env, timeout_sec, user)
        result = await self._run(["sh", "-c", command], service, timeout_kills="nothing", **options)
        return _in_time(result, timeout_sec)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        if target_path.endswith("/") or await self.is_dir(target_path, user="root"):
            target_path = str(PurePosixPath(target_path, Path(source_path).name))
        await self._upload(source_path, target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        """Upload a folder's content.

        The target keeps its mode, as Harbor stages uploads in folders that nobody else may read.
        """
        try:
            with self._guard.call():
                mode = (await self.sandbox.stat(f"{target_dir}/.", user="root")).mode
        except (dsec.NotFound, dsec.FileError):
            mode = 0o755
        await self._upload(source_dir, target_dir)
        chmod = ["chmod", f"{stat.S_IMODE(mode):o}", "--", target_dir]
        await self._run(chmod, user="root", timeout=BRIEF_SECONDS)

    async def empty_dirs(
        self, dirs: Sequence[str | PurePath], *, chmod: bool = True
    ) -> ExecResult | None:
        if not dirs:
            return None
        command = self._empty_dirs_command(dirs, chmod=chmod)
        return _exec_result(await self._run(command, user="root", timeout=EMPTYING_SECONDS))

    async def _upload(self, local: Path | str, path: str) -> None:
        by_name = self._verification is None  # an agent's artifact must not choose what is masked
        if found := await asyncio.to_thread(api_keys.in_upload, Path(local), by_name=by_name):
            # The node masks a command's keys from then on, even if there is no such program.
            await self._run(["true"], env=found, timeout=BRIEF_SECONDS)
        try:
            with self._guard.call():
                await self.sandbox.upload(local, path, user="root")
        except (dsec.NotFound, dsec.FileError) as error:
            if self._verification is None or isinstance(error.__cause__, OSError):  # a local file
                raise
            self._verification.failure = f"{path} cannot be written: {error}"

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self._download(source_path, Path(target_path))

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        download = partial(self._download, source_dir, Path(target_dir))
        await self._collect(download, source_dir, Path(target_dir))

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        await self._download(source_path, Path(target_path), service)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        if self.is_main_service(service):
            await self.download_dir(source_dir, target_dir)
        else:
            await self._download(source_dir, Path(target_dir), service)

    async def download_dir_filtered(
        self, *, source_dir: str, target_dir: Path | str, **filters: Any
    ) -> None:
        download = partial(
            super().download_dir_filtered, source_dir=source_dir, target_dir=target_dir, **filters
        )
        await self._collect(download, source_dir, Path(target_dir))

    async def _collect(
        self, download: Callable[[], Awaitable[None]], path: str, local: Path
    ) -> None:
        """Download a folder. Downloading the verifier's folder ends its run."""
        if (ended := self._verification) is None or path != verification.FOLDER:
            await download()
            return
        self._verification = None
        await ended.collect(download, local)
        if ended.failure is not None:
            self.logger.warning(
                f"The reward is 0, as the agent left the verifier unable to run: {ended.failure}"
            )

    async def _download(self, path: str, local: Path, service: str | None = None) -> None:
        try:
            with self._guard.call():
                await self._sandbox_of(service).download(path, local, user="root")
        except dsec.DiskFull as error:  # this host's
            raise self._guard.record(error) from error
        finally:
            _make_accessible(local)


def _options(
    cwd: str | None, env: dict[str, str] | None, timeout_sec: int | None, user: str | int | None
) -> dict[str, Any]:
    return {
        "cwd": cwd or None,
        "env": env,
        "user": None if user is None else str(user),
        "timeout": timeout_sec or None,
        "max_output": MAX_OUTPUT_BYTES,
    }


def _in_time(result: dsec.Result, timeout_sec: int | None) -> ExecResult:
    if result.outcome == "timed_out":
        raise RuntimeError(f"Command timed out after {timeout_sec} seconds")  # as under Docker
    return _exec_result(result)


def _exec_result(result: dsec.Result) -> ExecResult:
    """As from Harbor's Docker backend: all output is in `stdout`, which is `None` if empty."""
    return ExecResult(stdout=result.text or None, return_code=result.exit_code)


def _make_accessible(local: Path) -> None:
    """Harbor reads and writes in the folders that it downloads, whatever modes they had."""
    folders = [local] if local.is_dir() else []
    while folders:
        folder = folders.pop()
        folder.chmod(folder.stat().st_mode | stat.S_IRWXU)
        folders += (each for each in folder.iterdir() if not each.is_symlink() and each.is_dir())
