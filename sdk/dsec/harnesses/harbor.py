"""Harbor's environment: `harbor run --env dsec.harnesses.harbor:DsecEnvironment`."""

import asyncio
import os
import stat
from pathlib import Path, PurePath, PurePosixPath
from typing import Any
from weakref import WeakValueDictionary

import dsec
from dsec.harnesses.extras import imports_of

with imports_of("harbor", python="3.12"):
    from harbor.environments import definition
    from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
    from harbor.environments.capabilities import (
        EnvironmentCapabilities,
        EnvironmentResourceCapabilities,
    )
    from harbor.environments.options import EnvironmentOptions
    from harbor.models.task.config import NetworkMode, NetworkPolicy
    from harbor.utils.env import is_sensitive_env_key
    from pydantic import field_validator

    from dsec.harnesses import docker
    from dsec.harnesses.settings import Policy, Settings

__all__ = ["DsecEnvironment", "DsecOptions"]

MAX_OUTPUT_BYTES = 16 << 20

# Trials of one task take turns, so that the first builds or pulls and the others find it done.
_preparing: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()


class DsecOptions(Settings, EnvironmentOptions):
    """What `--ek` takes. Where the task says something too, the task wins."""

    build_network: Policy = docker.BUILD_NETWORK

    @field_validator("network")
    @classmethod
    def _is_the_tasks(cls, network: Policy | None) -> None:
        if network is not None:
            raise ValueError("the task decides this, by its network_mode")


class DsecEnvironment(BaseEnvironment):
    """A trial's sandbox."""

    options_model = DsecOptions
    options: DsecOptions

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._client: dsec.AsyncClient | None = None
        self._sandbox: dsec.AsyncSandbox | None = None
        self._secrets: dict[str, str] = {}
        self._warned_of: set[str] = set()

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
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        """Limits only: dsec overcommits, and reserves nothing."""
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

    def _validate_definition(self) -> None:
        if (compose := self.environment_dir / definition.COMPOSE_FILE_NAME).exists():
            raise ValueError(f"dsec cannot run {compose}. It takes a Dockerfile or a docker_image.")
        if self._host_mounts:
            raise ValueError("dsec mounts nothing of the host. Give the files as `--ek layers=`.")
        definition.require_agent_environment_definition(
            self.environment_dir, docker_image=self.task_env_config.docker_image
        )

    @property
    def sandbox(self) -> dsec.AsyncSandbox:
        """The SDK's handle, from `start` until `stop`."""
        if self._sandbox is None:
            raise RuntimeError(f"the environment {self.session_id} is not running")
        return self._sandbox

    async def start(self, force_build: bool) -> None:
        arguments = self._arguments()
        self._secrets = arguments["secrets"]
        self._client = dsec.AsyncClient()
        name, image = await self._prepare(self._client, force_build)
        self._sandbox = await self._client.create(name, **arguments)
        made = await self.ensure_dirs(self._mount_targets(writable_only=True))
        if made and made.return_code:
            raise RuntimeError(f"cannot make Harbor's folders in {name}: {made.stderr}")
        await docker.start_entrypoint(self._sandbox, image)
        await self._upload_environment_dir_after_start()

    def _arguments(self) -> dict[str, Any]:
        folder = self.trial_paths.trial_dir.absolute()
        arguments = self.options.arguments(
            f"harbor:{folder.parent.name}",
            harness="harbor",
            task=self.environment_name,
            trial=folder.name,
        )
        for name, value in self._startup_env().items():
            arguments["secrets" if is_sensitive_env_key(name) else "env"][name] = value
        asked = {
            "cpus": self._effective_cpus,
            "memory_mb": self._effective_memory_mb,
            "disk_mb": self._effective_storage_mb,
            "workdir": self.task_env_config.workdir,
            "network": _policy(self.network_policy),
        }
        return arguments | {name: value for name, value in asked.items() if value is not None}

    async def _prepare(
        self, client: dsec.AsyncClient, force_build: bool
    ) -> tuple[str, dsec.ImageInfo | None]:
        prebuilt = self.task_env_config.docker_image
        if prebuilt and definition.should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=prebuilt, force_build=force_build
        ):
            async with _preparing.setdefault(prebuilt, asyncio.Lock()):
                return prebuilt, await docker.pull_if_missing(client, prebuilt)
        name = docker.image_name("harbor", self.environment_name, self.environment_id)
        try:
            async with _preparing.setdefault(name, asyncio.Lock()):
                return name, await client.build_image(
                    self.environment_dir,
                    name,
                    no_cache=force_build,
                    network=self.options.build_network,
                    progress=self.logger.debug,
                )
        except dsec.BuildFailed as error:
            raise SandboxBuildFailedError(str(error)) from error

    async def stop(self, delete: bool) -> None:
        """The sandbox ends either way, as a container does. Its history and its image stay."""
        client, sandbox, self._client, self._sandbox = self._client, self._sandbox, None, None
        try:
            if sandbox is not None:
                await sandbox.stop()
        finally:
            if client is not None:
                await client.close()

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await self.sandbox.set_network(_policy(network_policy))

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        user, env = self._resolve_user(user), self._merge_env(env)
        self._warn_of_logged_keys(env or {})
        result = await docker.run_attached(
            self.sandbox,
            command,
            cwd=cwd or None,
            env=env,
            user=None if user is None else str(user),
            timeout=timeout_sec or None,
            max_output=MAX_OUTPUT_BYTES,
        )
        if result.outcome == "timed_out":
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")  # as under Docker
        return ExecResult(
            stdout=result.stdout.decode(errors="replace"),
            stderr=result.stderr.decode(errors="replace"),
            return_code=result.exit_code,
        )

    def _warn_of_logged_keys(self, env: dict[str, str]) -> None:
        for name in filter(is_sensitive_env_key, env.keys() - self._warned_of):
            if env[name] and env[name] not in self._secrets.values():
                self._warned_of.add(name)
                self.logger.warning(
                    f"dsec's log records the value of {name}. If it is a secret, export it and "
                    f"add --ek secrets={name}"
                )

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        if target_path.endswith("/") or await self.is_dir(target_path, user="root"):
            target_path = str(PurePosixPath(target_path, Path(source_path).name))
        await self.sandbox.upload(source_path, target_path, user="root")

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        """Only the content arrives: Harbor stages it in folders that nobody else may read."""
        try:
            mode = (await self.sandbox.stat(f"{target_dir}/.", user="root")).mode
        except dsec.NotFound:
            mode = 0o755
        await self.sandbox.upload(source_dir, target_dir, user="root")
        await self.sandbox.run(["chmod", f"{stat.S_IMODE(mode):o}", "--", target_dir], user="root")

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self._download(source_path, Path(target_path))

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self._download(source_dir, Path(target_dir))

    async def _download(self, path: str, local: Path) -> None:
        try:
            await self.sandbox.download(path, local, user="root")
        finally:
            _drop_outward_links(local)


def _policy(policy: NetworkPolicy) -> Policy:
    if policy.network_mode == NetworkMode.ALLOWLIST:
        return list(policy.allowed_hosts)
    return "open" if policy.network_mode == NetworkMode.PUBLIC else "none"


def _drop_outward_links(local: Path) -> None:
    """Harbor reads and writes in what it downloads, and would follow an agent's links."""
    folders = [local] if local.is_dir() else []
    while folders:
        folder = folders.pop()
        folder.chmod(folder.stat().st_mode | stat.S_IRWXU)
        for entry in folder.iterdir():
            if entry.is_symlink():
                target = PurePath(os.readlink(entry))
                if target.anchor or ".." in target.parts:
                    entry.unlink()
            elif entry.is_dir():
                folders.append(entry)
