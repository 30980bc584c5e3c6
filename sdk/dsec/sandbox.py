"""The handle on one sandbox: `AsyncSandbox`, and its blocking twin `Sandbox`."""

import builtins
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self, Unpack, cast

from dsec import (
    files,
    grading,
    main_process,
    networks,
    notes,
    port_connection,
    rewards,
    savepoints,
    snapshots,
    watch,
)
from dsec._transport import paging
from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient, as_bytes, step_id
from dsec.arguments import validated
from dsec.blocking import Portal, SyncWrapper, blocking, blocking_as
from dsec.console import AsyncConsole, Console
from dsec.creation import CommonOptions, Options, Policy
from dsec.files import MAX_DOWNLOAD_BYTES, MAX_READ_BYTES, AnyPath, Chunks, remote
from dsec.forward import AsyncForward, Forward
from dsec.grading import Grade
from dsec.logs import Logs
from dsec.port_connection import AsyncPortConnection, PortConnection
from dsec.process import (
    AsyncProcess,
    Command,
    Output,
    Process,
    RunOptions,
    StartOptions,
    find_process,
    launch,
)
from dsec.result import Result
from dsec.shell import AsyncShell, Shell
from dsec.snapshots import Changes, Paths
from dsec.watch import AsyncWatch, Watch
from dsec_events.api import grades, node_calls, subjects, wire
from dsec_events.api.control_calls import (
    ImageInfo,
    Member,
    PauseOrResume,
    Renew,
    SandboxInfo,
    SandboxRef,
)
from dsec_events.api.node_calls import Entry, SandboxStats
from dsec_events.api.savepoint_calls import FileDiff, Rewind
from dsec_events.masking.masks import Mask
from dsec_events.masking.notes import map_strings
from dsec_events.model.errors import InvalidRequest, NotFound
from dsec_events.model.main_process import MainStatus
from dsec_events.model.steps import Step


class AsyncSandbox:
    """A handle on a sandbox, from `Client.create` or `Client.get`.

    Leaving `async with` stops the sandbox. Dropping the handle does not.
    """

    def __init__(self, connection: Connection, id: str, node_name: str | None) -> None:
        self.id = id
        self._connection = connection
        self._node = NodeClient(connection, id, node_name)

    def __repr__(self) -> str:
        return f"<AsyncSandbox {self.id}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with suppress(NotFound):  # it ended so long ago that it has been forgotten
            await self.stop()

    async def info(self) -> SandboxInfo:
        """Return the sandbox's current state. This does not count as activity."""
        return await self._node.info()

    async def stats(self) -> SandboxStats:
        """Return the CPU, memory, disk and processes that the sandbox uses now.

        This takes 0.2 s. It does not wake a paused sandbox, and does not count as activity.
        """
        return (await self._node.call(node_calls.Stats(sandbox=self.id), SandboxStats))[0]

    async def renew(self, lifetime: float) -> SandboxInfo:
        """Let the sandbox live for `lifetime` seconds from now, whatever its lifetime was."""
        request = Renew(id=self.id, lifetime=lifetime)
        return await self._connection.call(subjects.RENEW, request, SandboxInfo)

    async def pause(self) -> SandboxInfo:
        """Freeze the sandbox and free its memory.

        A command or a file call wakes it, with its processes and files intact. While it is paused,
        its `idle_timeout` does not stop it, but its `retention` and its `lifetime` do.
        """
        request = PauseOrResume(id=self.id, call=wire.new_id())
        return await self._connection.call(subjects.PAUSE, request, SandboxInfo)

    async def resume(self) -> SandboxInfo:
        """Resume the sandbox. Resuming one that is running does nothing."""
        request = PauseOrResume(id=self.id, call=wire.new_id())
        return await self._connection.call(subjects.RESUME, request, SandboxInfo)

    async def steps(self, *, running: bool = False) -> builtins.list[Step]:
        """Return the sandbox's recorded steps, in order. A running step has no `result` yet.

        With `running`, return only those, straight from the node.
        """
        if running:
            call = node_calls.ListRunning(sandbox=self.id)
            return (await self._node.call(call, node_calls.RunningSteps))[0].steps
        return (await paging.history(self._connection, self.id)).steps

    async def stop(self) -> SandboxInfo:
        """Stop the sandbox, and return once it has ended. Stopping it again does nothing."""
        return await self._connection.call(subjects.STOP, SandboxRef(id=self.id), SandboxInfo)

    async def run(self, command: Command, **options: Unpack[RunOptions]) -> Result:
        """Run a command, wait for its end, and return its result.

        A string is run by bash, or by sh if there is no bash. A list is run as an argv. Stdin is
        empty unless `stdin` is given. An exit code other than 0 raises nothing.

        `timeout` and `cpu_timeout` kill the command and all that it started, unless `timeout_kills`
        is `"group"` or `"nothing"`. Of a stream longer than `max_output` (1 MiB by default), the
        head and the tail are kept. With `merge_output`, stderr goes into stdout, in the order
        written.

        The command runs at most once for its `id`: calling again returns the first run's result. On
        the function backend, `run` also takes `files` and `outputs`, as `Client.call` does.
        """
        return await (await launch(self._node, command, options)).wait()

    async def start(self, command: Command, **options: Unpack[StartOptions]) -> AsyncProcess:
        """Start a command in the background, and return a handle on it.

        It takes the options of `run`, and `max_output` defaults to 16 MiB. Unless `stdin` is given,
        stdin stays open for `write`. `tty` gives the command a terminal of `rows` and `columns`.
        With `lossless`, the command is blocked until its output is read, so one reader gets all of
        it, however much that is.
        """
        return await launch(self._node, command, options, background=True)

    async def process(self, id: str, *, latest: bool = True) -> AsyncProcess:
        """Return a handle on the command that has this id, whether or not it is still running.

        For `"main"`, it is the latest run of the main process or, without `latest`, the first.
        """
        return await find_process(self._node, id, latest=latest)

    def logs(self, *, follow: bool = False) -> AsyncIterator[Output]:
        """Yield what the main process has printed, in all of its runs, even after the stop.

        With `follow`, go on until it has exited for good.
        """
        return Logs(self._connection, self._node).read(follow=follow)

    async def start_main(self, *, id: str | None = None) -> None:
        """Start the main process of a sandbox that has `manual_start`, unless it is running.

        A program, a user or a directory that is missing raises `InvalidRequest`.
        """
        await self._node.run_step(node_calls.StartMain(sandbox=self.id, id=step_id(id)))

    async def stop_main(
        self,
        *,
        signal: str | int | None = None,
        timeout: float | None = None,
        id: str | None = None,
    ) -> None:
        """Stop the main process of a sandbox that has `manual_start`. The files stay.

        It gets `signal`, and is killed after `timeout` seconds. The defaults are its `stop_signal`
        and `stop_timeout`. Its restart policy does not start it again.
        """
        number = None if signal is None else main_process.signal_of(signal)
        call = {"sandbox": self.id, "signal": number, "timeout": timeout, "id": step_id(id)}
        await self._node.run_step(validated(call, node_calls.StopMain))

    async def watch_main(self, known: MainStatus | None = None) -> AsyncIterator[MainStatus]:
        """Yield the main process's status, and each later one, until `SandboxEnded` is raised.

        It skips the `known` status, and perhaps one that lasts only for a moment. While the process
        runs, watching it counts as activity.
        """
        while True:
            call = node_calls.WatchMain(sandbox=self.id, known=known)
            if (status := (await self._node.call(call, MainStatus))[0]) != known:
                yield (known := status)

    async def annotations(self) -> dict[str, Any]:
        """Return the `annotations` of its `create`, with the keys of its `env` unmasked."""
        masked, keys = (await self.info()).annotations, (await snapshots.describe(self._node)).keys
        return {name: map_strings(it, Mask(keys).unmask_text) for name, it in masked.items()}

    def shell(
        self,
        name: str = "default",
        *,
        env: Mapping[str, str] | None = None,
        cwd: AnyPath | None = None,
        user: str | None = None,
    ) -> AsyncShell:
        """Return the persistent shell `name`, which keeps its state between commands.

        `env`, `cwd` and `user` apply only when the shell has to be started.
        """
        return AsyncShell(self._node, name, {"env": env, "cwd": cwd, "user": user})

    async def read(
        self, path: AnyPath, *, user: str | None = None, max_bytes: int = MAX_READ_BYTES
    ) -> bytes:
        """Return a file's content. A relative path starts at the working directory.

        A file larger than `max_bytes` raises `FileError`.
        """
        return await files.read(self._node, path, user, max_bytes)

    def read_chunks(self, path: AnyPath, *, user: str | None = None) -> AsyncGenerator[bytes, None]:
        """Yield a file's content, of any size."""
        return files.read_chunks(self._node, path, user)

    def read_archive(
        self, path: AnyPath, *, user: str | None = None
    ) -> AsyncGenerator[bytes, None]:
        """Yield a tar archive of a file or a folder, whose member `.` is `path` itself.

        It has owners, modes, times, links, FIFOs and `user.` attributes. Do not trust its names.
        """
        return files.read_chunks(self._node, path, user, archive=True)

    async def write_archive(
        self, path: AnyPath, archive: Chunks, *, user: str | None = None, id: str | None = None
    ) -> None:
        """Unpack the chunks of a tar archive, which may be compressed, at `path`.

        It keeps modes, times, links and FIFOs and, for root, owners. A member `.` is `path` itself.
        """
        await files.write_archive(self._node, path, archive, user, step_id(id))

    async def write(
        self,
        path: AnyPath,
        data: bytes | str | Chunks,
        *,
        mode: int | None = None,
        owner: str | None = None,
        attributes: Mapping[str, str] | None = None,
        user: str | None = None,
        id: str | None = None,
    ) -> None:
        """Create or replace a file atomically, and create any missing parent folders.

        `data` may also be an iterable of chunks, of any size in all. `owner`, as `UID:GID`, gets
        the file and its new parents. `attributes` become its extended attributes, in `user.`.
        """
        if any("=" in name for name in attributes or ()):
            raise InvalidRequest("an attribute's name cannot hold `=`")
        call = node_calls.Write(
            sandbox=self.id,
            path=remote(path),
            mode=mode,
            owner=owner,
            attributes=tuple(f"{name}={value}" for name, value in (attributes or {}).items()),
            user=user,
            id=step_id(id),
        )
        if isinstance(data, Iterator | AsyncIterable | builtins.list | tuple):
            await files.write_chunks(self._node, call, data)
        else:
            await self._node.run_step(call, as_bytes(cast(bytes, data)))

    async def upload(
        self, local: AnyPath, path: AnyPath, *, user: str | None = None, id: str | None = None
    ) -> None:
        """Copy a local file or folder to `path`, with its modes and symlinks."""
        await files.upload(self._node, Path(local), path, user, step_id(id))

    async def download(
        self,
        path: AnyPath,
        local: AnyPath,
        *,
        user: str | None = None,
        max_bytes: int = MAX_DOWNLOAD_BYTES,
        outside_links: bool = False,
        left_out: Callable[[str], None] | None = None,
    ) -> None:
        """Copy a file or folder to `local`. Nothing is ever written outside of `local`.

        Symlinks that could lead out of `local` are left out, unless `outside_links` is true. The
        path of each, relative to `local`, is passed to `left_out`, or else logged in a warning.
        """
        links = await files.download(self._node, path, Path(local), user, max_bytes, outside_links)
        if left_out is not None:
            for link in links:
                left_out(link)
        elif links:
            files.warn_of_links(Path(local), links)

    async def list(
        self, path: AnyPath = ".", *, user: str | None = None, attributes: bool = False
    ) -> builtins.list[Entry]:
        """Return a folder's entries, sorted by name. `attributes` adds the extended ones."""
        return await files.entries(self._node, path, user, children=True, attributes=attributes)

    async def tree(self, path: AnyPath = ".", *, user: str | None = None) -> builtins.list[Entry]:
        """Return `path`, with an empty name, and all below it, named by their relative paths.

        It does not enter other mounts. Whatever changes later gets another `changed_at`.
        """
        return await files.entries(self._node, path, user, children=True, tree=True)

    async def stat(
        self, path: AnyPath, *, user: str | None = None, attributes: bool = False
    ) -> Entry:
        """Return a path's kind, size, mode and owner. A symlink is not followed."""
        return (await files.entries(self._node, path, user, children=False, attributes=attributes))[
            0
        ]

    async def remove(
        self,
        path: AnyPath,
        *,
        recursive: bool = False,
        user: str | None = None,
        id: str | None = None,
    ) -> None:
        """Remove a file, a symlink or an empty folder; with `recursive`, any folder."""
        call = node_calls.Remove(
            sandbox=self.id, path=remote(path), recursive=recursive, user=user, id=step_id(id)
        )
        await self._node.run_step(call)

    async def watch(
        self, path: AnyPath, *, recursive: bool = False, user: str | None = None
    ) -> AsyncWatch:
        """Start to watch a folder's entries or, with `recursive`, all that is below it."""
        return await watch.start(self._node, path, recursive, user)

    async def get_watch(self, id: str) -> AsyncWatch:
        """Return a handle on a watch, which reads on from where its last reader stopped."""
        return await watch.find(self._node, id)

    async def connect(self, port: int) -> AsyncPortConnection:
        """Open one TCP connection to `port` on the sandbox's loopback, without a local port."""
        return await port_connection.connect(self._node, port)

    def forward(self, port: int, local_port: int = 0, *, host: str = "127.0.0.1") -> AsyncForward:
        """Forward a local port to the TCP `port` on the sandbox's loopback interface.

        By default, a free local port is chosen. The sandbox needs no network for this.
        """
        return AsyncForward(self._node, port, host, local_port)

    def console(self) -> AsyncConsole:
        """Return the serial console of a `microvm` or a `vm`."""
        return AsyncConsole(self._node)

    async def screenshot(self) -> bytes:
        """Return the screen of a `vm` as a PNG image."""
        _, png = await self._node.call(node_calls.Screenshot(sandbox=self.id), node_calls.Done)
        return bytes(png)

    async def set_network(self, policy: Policy) -> None:
        """Replace the network policy. It takes the same forms as `network` in `Client.create`."""
        network = dict(policy) if isinstance(policy, Mapping) else policy
        call = validated({"sandbox": self.id, "network": network}, node_calls.SetNetwork)
        await self._node.run_step(call)

    async def join_network(
        self, name: str, *, aliases: Sequence[str] = (), address: str | None = None
    ) -> str:
        """Join a private network, and return the sandbox's address there.

        Raises `InvalidRequest` if the network's members are on another node.
        """
        return await networks.join(self._connection, self._node, name, aliases, address)

    async def leave_network(self, name: str) -> None:
        """Leave a private network. Its interface goes, and its names there."""
        await networks.leave(self._connection, self._node, name)

    async def snapshot(
        self,
        name: str,
        *,
        exclude: Paths = (),
        scrub: bool = False,
        trusted: bool = False,
        allow_secrets: bool = False,
    ) -> ImageInfo:
        """Save the sandbox's files as the image `name`. Its processes are frozen meanwhile.

        `exclude` takes absolute paths and globs, such as `/**/*.pyc`. Those paths stay as they are
        in the original image. `scrub` removes what the leak check finds from the new image, but not
        from the sandbox.

        Grading treats the changes as an agent's unless they are `trusted`, as a task's setup is. A
        file that holds one of the sandbox's secrets raises `InvalidRequest`, unless `allow_secrets`
        is true.
        """
        return await snapshots.snapshot(
            self._connection,
            self._node,
            name,
            exclude,
            scrub=scrub,
            trusted=trusted,
            allow_secrets=allow_secrets,
        )

    async def fork(
        self,
        count: int,
        *,
        at: int | None = None,
        exclude: Paths = (),
        memory: bool | None = None,
        trusted: bool = False,
        **overrides: Unpack[Options],
    ) -> builtins.list["AsyncSandbox"]:
        """Create `count` copies of the sandbox, with its files and settings.

        If it has `savepoints`, they can start `at` any step, with the files and the persistent
        shells' state from after that step. It may have ended since. 0 is its start.

        Forks of a `microvm` or a `vm` also get its memory, so its processes keep running in them.
        They do not if `memory` is false, or if an argument cannot apply to a running copy. With
        `memory=True`, such an argument is an error.

        `overrides` are the options of `Client.create`. `env`, `labels` and `layers` add to the
        parent's, and the others replace them. New commands get only the `secrets` given here. Given
        an `id`, calling again returns the same forks. `exclude` and `trusted` are as in `snapshot`.
        """
        group = await snapshots.fork(
            self._connection,
            self._node,
            count,
            exclude,
            overrides,
            memory=memory,
            trusted=trusted,
            at=at,
        )
        return [AsyncSandbox(self._connection, each.id, each.node) for each in group.sandboxes]

    async def diff(self, step: int | None = None) -> builtins.list[FileDiff]:
        """Return what one step changed in the files, or what all steps did together.

        The sandbox needs `savepoints`, and may have ended.
        """
        return await savepoints.diff(self._connection, self._node, step)

    async def rewind(self, step: int, *, id: str | None = None) -> None:
        """End all processes, and put the files and shells back as they were after `step`.

        The sandbox needs `savepoints`. 0 is its start. This is a step too, and erases no other.
        A member takes its whole composition back, whose main processes start again.
        """
        await self._node.run_step(
            validated({"sandbox": self.id, "to": step, "id": step_id(id)}, Rewind)
        )

    async def pack_changes(
        self,
        *,
        exclude: Paths = (),
        include: Paths | None = None,
        key: str | None = None,
        trusted: bool = False,
        volume: str | None = None,
    ) -> Changes:
        """Save the sandbox's changes as a layer, like a `snapshot` without a name.

        `Client.create` takes the layer's digest. With `include`, the layer has only the changes to
        those paths. `key` stores it in the project's layer cache, as a build does.

        With `volume`, a mount point, the layer has all of that volume instead, for `create_volume`.
        """
        return await snapshots.pack_changes(
            self._node, exclude=exclude, include=include, key=key, trusted=trusted, volume=volume
        )

    async def grade(
        self,
        command: Command,
        *,
        paths: Paths | None = None,
        sealed: Paths | None = None,
        tests: Iterable[str] | None = None,
        report: AnyPath | Literal[False] | None = None,
        reward_file: AnyPath | None = None,
        fallback: float = 0.0,
        timeout: float = grades.TIMEOUT_SECONDS,
        cpu_timeout: float | None = None,
        cwd: AnyPath | None = None,
        max_bytes: int = grades.MAX_FILE_BYTES,
        live: bool | None = None,
        name: str = "grade",
        at: int | None = None,
        **options: Unpack[CommonOptions],
    ) -> Grade:
        """Run `command` on the sandbox's files in a fresh sandbox, and record the reward.

        That sandbox, the grader, gets the changes in the working tree (or in `paths`), with the
        hidden tests' `layers` on top. It gets no changes to tests or to a test runner's
        configuration, and none of this sandbox's processes, network or secrets. `sealed` names the
        paths where no change may arrive, in place of the tests that dsec finds.

        The reward is 1 if tests were seen to pass and none failed, or if all the given `tests`
        passed, and else 0. For a runner that dsec does not know, name its JUnit file in `report`.
        For any other number, have the command write it to `reward_file`. If the agent's changes
        leave no reward, as when the command times out, the reward is `fallback`.

        A composition's member is graded beside the other services as the agent left them, apart
        from those that need a restart. With `live=False`, it is graded in a whole copy.

        `options` are those of `Client.create`, for the grader. Given an `id`, calling again returns
        the same grade. A sandbox that has ended can be graded again.

        With `at`, the files are those of that step's savepoint, and the reward is for that step.
        0 is the sandbox's start.
        """
        arguments = {
            "paths": paths,
            "sealed": sealed,
            "tests": tests,
            "report": report,
            "reward_file": reward_file,
            "fallback": fallback,
            "timeout": timeout,
            "cpu_timeout": cpu_timeout,
            "cwd": cwd,
            "max_bytes": max_bytes,
            "live": live,
            "name": name,
            "at": at,
        }
        request = grading.request_of(self.id, command, arguments, options)
        return await grading.grade(self._connection, self._node, request)

    async def note(
        self, data: object, *, id: str | None = None, secrets: Mapping[str, str] | None = None
    ) -> None:
        """Keep up to 1 MiB of JSON, such as a model's message, in order with the steps.

        It is kept once for its `id`, with the sandbox's secrets masked, and does not wake a paused
        sandbox. The values of `secrets` are masked too.

        A note is also kept for an hour after the end. dsec has forgotten the sandbox's secrets by
        then, so this raises `SandboxEnded` if they are neither given here nor known to this handle.
        """
        await notes.note(self._connection, self._node, data, step_id(id), secrets)

    async def record_reward(
        self,
        value: float,
        *,
        grader: str = "judge",
        metadata: Mapping[str, Any] | None = None,
        step: int | None = None,
        secrets: Mapping[str, str] | None = None,
    ) -> None:
        """Record a reward from your own judge. Each `grader` gives a sandbox one reward.

        It may have ended at any time. `metadata` is stored as JSON, so it cannot hold NaN or
        infinity. With `step`, the reward is for that step alone, and the grader's latest counts.

        The sandbox's secrets are masked in `metadata`, and so are the values of `secrets`. After
        its end, its text is withheld if the values are neither given here nor known to this handle.
        """
        await rewards.record(self._connection, self._node, value, grader, metadata, step, secrets)


def handle_on(
    connection: Connection, info: SandboxInfo | Member, secrets: Mapping[str, str] = {}
) -> AsyncSandbox:
    """Return a handle that already knows the sandbox's node, if it has started there."""
    has_started = info.state in ("running", "paused")
    handle = AsyncSandbox(connection, info.id, info.node if has_started else None)
    handle._node.secrets = secrets
    return handle


def sandboxes(portal: Portal, inner: list[AsyncSandbox]) -> list["Sandbox"]:
    return [Sandbox(portal, each) for each in inner]


class Sandbox(SyncWrapper[AsyncSandbox]):
    """A handle on a sandbox, from `Client.create` or `Client.get`.

    Leaving `with` stops the sandbox. Dropping the handle does not.
    """

    @property
    def id(self) -> str:
        return self._inner.id

    def logs(self, *, follow: bool = False) -> Iterator[Output]:
        """Yield what the main process has printed, in all of its runs, even after the stop.

        With `follow`, go on until it has exited for good.
        """
        return self._portal.iterate(self._inner.logs(follow=follow))

    def watch_main(self, known: MainStatus | None = None) -> Iterator[MainStatus]:
        """Yield the main process's status, and each later one, until `SandboxEnded` is raised.

        It skips the `known` status, and perhaps one that lasts only for a moment. While the process
        runs, watching it counts as activity.
        """
        return self._portal.iterate(self._inner.watch_main(known))

    def read_chunks(self, path: AnyPath, *, user: str | None = None) -> Iterator[bytes]:
        """Yield a file's content, of any size."""
        return self._portal.iterate(self._inner.read_chunks(path, user=user))

    def read_archive(self, path: AnyPath, *, user: str | None = None) -> Iterator[bytes]:
        """Yield a tar archive of a file or a folder, whose member `.` is `path` itself.

        It has owners, modes, times, links, FIFOs and `user.` attributes. Do not trust its names.
        """
        return self._portal.iterate(self._inner.read_archive(path, user=user))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._portal.wait(self._inner.__aexit__())

    def shell(
        self,
        name: str = "default",
        *,
        env: Mapping[str, str] | None = None,
        cwd: AnyPath | None = None,
        user: str | None = None,
    ) -> Shell:
        """Return the persistent shell `name`, which keeps its state between commands.

        `env`, `cwd` and `user` apply only when the shell has to be started.
        """
        return Shell(self._portal, self._inner.shell(name, env=env, cwd=cwd, user=user))

    def forward(self, port: int, local_port: int = 0, *, host: str = "127.0.0.1") -> Forward:
        """Forward a local port to the TCP `port` on the sandbox's loopback interface.

        By default, a free local port is chosen. The sandbox needs no network for this.
        """
        forward = self._inner.forward(port, local_port, host=host)
        return Forward(self._portal, self._portal.wait(forward.__aenter__()))

    def console(self) -> Console:
        """Return the serial console of a `microvm` or a `vm`."""
        return Console(self._portal, self._inner.console())

    info = blocking(AsyncSandbox.info)
    stats = blocking(AsyncSandbox.stats)
    renew = blocking(AsyncSandbox.renew)
    pause = blocking(AsyncSandbox.pause)
    resume = blocking(AsyncSandbox.resume)
    steps = blocking(AsyncSandbox.steps)
    stop = blocking(AsyncSandbox.stop)
    run = blocking(AsyncSandbox.run)
    start = blocking_as(Process, AsyncSandbox.start)
    process = blocking_as(Process, AsyncSandbox.process)
    start_main = blocking(AsyncSandbox.start_main)
    stop_main = blocking(AsyncSandbox.stop_main)
    annotations = blocking(AsyncSandbox.annotations)
    read = blocking(AsyncSandbox.read)
    write = blocking(AsyncSandbox.write)
    write_archive = blocking(AsyncSandbox.write_archive)
    upload = blocking(AsyncSandbox.upload)
    download = blocking(AsyncSandbox.download)
    list = blocking(AsyncSandbox.list)
    tree = blocking(AsyncSandbox.tree)
    stat = blocking(AsyncSandbox.stat)
    remove = blocking(AsyncSandbox.remove)
    watch = blocking_as(Watch, AsyncSandbox.watch)
    get_watch = blocking_as(Watch, AsyncSandbox.get_watch)
    connect = blocking_as(PortConnection, AsyncSandbox.connect)
    screenshot = blocking(AsyncSandbox.screenshot)
    join_network = blocking(AsyncSandbox.join_network)
    leave_network = blocking(AsyncSandbox.leave_network)
    set_network = blocking(AsyncSandbox.set_network)
    snapshot = blocking(AsyncSandbox.snapshot)
    fork = blocking_as(sandboxes, AsyncSandbox.fork)
    diff = blocking(AsyncSandbox.diff)
    rewind = blocking(AsyncSandbox.rewind)
    grade = blocking(AsyncSandbox.grade)
    note = blocking(AsyncSandbox.note)
    record_reward = blocking(AsyncSandbox.record_reward)
    pack_changes = blocking(AsyncSandbox.pack_changes)
