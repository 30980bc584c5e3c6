"""The SDK's entry points: `AsyncClient`, and its blocking twin `Client`."""

import builtins
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, BinaryIO, Self, Unpack

from dsec import cases, composition, creation, networks, nodes, projects, queries, report, volumes
from dsec._transport import paging
from dsec._transport.connection import Connection
from dsec.blocking import Portal, SyncWrapper, blocking, blocking_as
from dsec.compose.options import ComposeOptions, CompositionPlan, Paths
from dsec.composition import AsyncComposition, Composition
from dsec.creation import Options
from dsec.files import AnyPath
from dsec.functions import FunctionOptions, Functions
from dsec.images import importing, layers
from dsec.images.build.options import RUN_SECONDS, SandboxOptions
from dsec.jobs import AsyncJob, Job
from dsec.process import Command
from dsec.report import SECTIONS, Report
from dsec.result import Result
from dsec.rollouts import AsyncRollouts, Rollouts
from dsec.rows import Rows
from dsec.sandbox import AsyncSandbox, Sandbox, handle_on, sandboxes
from dsec.tasks import Check, TaskCheck, TaskOptions
from dsec.times import When
from dsec_events.api import control_calls, subjects
from dsec_events.api.compositions import CompositionInfo
from dsec_events.api.control_calls import (
    Call,
    GroupInfo,
    History,
    ImageInfo,
    ImageRef,
    Images,
    LayerInfo,
    Member,
    SandboxInfo,
    SandboxRef,
    Status,
)
from dsec_events.api.jobs import JobInfo, Jobs
from dsec_events.api.networks import NetworkInfo
from dsec_events.api.nodes import NodeInfo
from dsec_events.api.projects import ProjectInfo, Projects
from dsec_events.api.volumes import VolumeInfo
from dsec_events.model.errors import NotFound
from dsec_events.model.volumes import DEFAULT_SIZE_MB

if TYPE_CHECKING:
    from dsec.compose.preparing import Preparer


class AsyncClient:
    """An asyncio client for a dsec cluster.

    It connects to `url`, else to `DSEC_URL`, else to the cluster that runs in `DSEC_HOME`.

    While the bus or a service is unreachable, a call is retried for `patience` seconds and then
    raises `Unavailable`. The default is `DSEC_PATIENCE`, else 120.

    A `tls://` server is verified against the PEM file `ca`, else `DSEC_CA`, else the system's root
    certificates.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        patience: float | None = None,
        ca: str | os.PathLike[str] | None = None,
    ) -> None:
        self._connection = Connection(url, patience, ca)
        self._functions = Functions(self._connection)
        self._preparer: Preparer | None = None

    def __repr__(self) -> str:
        return "<AsyncClient>"

    async def __aenter__(self) -> Self:
        await self._connection.bus()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connection. The sandboxes that you created keep running."""
        await self._functions.close()
        await self._connection.close()

    async def create(self, image: str, **options: Unpack[Options]) -> AsyncSandbox:
        """Create a sandbox from `image`, and return it once it is running.

        The defaults are 1 CPU, 1,024 MiB of memory, 10 GiB of disk, 1,024 processes, an idle
        timeout of an hour and no lifetime. Given an `id`, calling again returns the same sandbox.
        """
        arguments = {"image": image, **options}
        info = await creation.create(self._connection, arguments, SandboxInfo)
        return handle_on(self._connection, info, creation.secrets_of(arguments))

    async def create_many(
        self, count: int, image: str, **options: Unpack[Options]
    ) -> builtins.list[AsyncSandbox]:
        """Create `count` identical sandboxes, with the ids `<id>-0`, `<id>-1` and so on.

        Either all of them start, or none does and an error is raised. `options` are those of
        `create`.
        """
        arguments = {"image": image, "count": count, **options}
        group = await creation.create(self._connection, arguments, GroupInfo)
        secrets = creation.secrets_of(arguments)
        return [handle_on(self._connection, member, secrets) for member in group.sandboxes]

    async def compose(
        self, path: Paths, *, id: str | None = None, **options: Unpack[ComposeOptions]
    ) -> AsyncComposition:
        """Start a new copy of a Compose file's services, and return once all are ready.

        `path` is a file, a list of files to merge, or a folder. `env` adds variables for them to
        interpolate. Images are built or pulled first. What dsec cannot honour is refused.

        Services reach each other, and outside only what `network` allows. That and the other
        options of `create` apply to every service, but a limit in the file wins.
        """
        plan = await self.prepare_compose(path, **options)
        return await self.create_composition(plan.services, volumes=plan.volumes, id=id)

    async def prepare_compose(
        self, path: Paths, **options: Unpack[ComposeOptions]
    ) -> CompositionPlan:
        """Do all that `compose` does before it starts anything, and return what it would start."""
        # Imported here, as it would slow the start of every program that reads no Compose file.
        from dsec.compose.preparing import Preparer

        self._preparer = self._preparer or Preparer(self._connection)
        return await self._preparer.plan(path, options)

    async def create_composition(
        self,
        services: creation.Settings,
        *,
        volumes: creation.Settings | None = None,
        savepoints: bool = False,
        id: str | None = None,
    ) -> AsyncComposition:
        """Create a sandbox for each service, all on one node, and return once all are ready.

        A service has an `image`, the options of `create`, and perhaps `depends_on`: other services,
        each with "started", "healthy" or "completed". `volumes` are the composition's own, each
        with a `size_mb` and a `layer` to start from, if any. Either all services start, or none
        does and an error is raised. With `savepoints`, all their files are kept after each step.

        Given an `id`, calling again returns the same composition.
        """
        if savepoints:
            services = {name: {**each, "savepoints": savepoints} for name, each in services.items()}
        return await composition.create(self._connection, services, volumes or {}, id)

    async def get_composition(self, id: str, *, from_history: bool = False) -> AsyncComposition:
        """Return the composition with this id, if it still exists or ended in the last hour.

        With `from_history`, it may have ended at any time, and only its savepoints are left.
        """
        try:
            info = await creation.get_composition(self._connection, id)
        except NotFound:
            if not from_history:
                raise
            rows = await self.sql(composition.PAST_MEMBERS, [id])
            return composition.from_history(self._connection, id, rows)
        return composition.handle(self._connection, info)

    async def list_compositions(
        self, *, job: str | None = None, labels: Mapping[str, str] | None = None
    ) -> builtins.list[CompositionInfo]:
        """Return the compositions, each with those of its members that match and have not ended."""
        return composition.group(await self.list_info(job=job, labels=labels))

    async def call(
        self, image: str, command: Command, **options: Unpack[FunctionOptions]
    ) -> Result:
        """Run one command in a fresh, stateless sandbox, and return its result.

        `files` maps paths to content, which is written before the command starts. `outputs` lists
        the paths to read afterwards: those that exist are in `result.files`, and the others in
        `result.missing`. The command runs at most once for its `id`. The other options are those of
        `Sandbox.run` and of `create`.
        """
        return await self._functions.call(image, command, options)

    async def call_many(
        self,
        image: str,
        command: Command,
        stdins: Iterable[bytes | str | None] | None = None,
        *,
        case_files: Iterable[Mapping[str, bytes | str]] | None = None,
        case_labels: Iterable[Mapping[str, str]] | None = None,
        **options: Unpack[FunctionOptions],
    ) -> builtins.list[Result]:
        """Run one command on many cases, each like a `call`, and return their results in order.

        `stdins`, `case_files` and `case_labels` have one item for each case. The last two add to
        `files` and `labels`, which all cases share. The other options are those of `call`, and a
        limit applies to each case.

        After an error, no more cases are sent. It is raised once those under way have ended, and
        its `results` has each case's result, or `None`.
        """
        listed = cases.listed(stdins, case_files, case_labels)
        return await cases.call_many(self._functions, image, command, listed, options)

    async def record_reward(
        self,
        result: Result | str,
        value: float,
        *,
        grader: str = "judge",
        metadata: Mapping[str, Any] | None = None,
        secrets: Mapping[str, str] | None = None,
    ) -> None:
        """Record a reward for the one call, case or command that gave `result`.

        It appears in the view `rewards`, with that step and its labels. A later reward from the
        same `grader` replaces it. `metadata` and `secrets` are as in `Sandbox.record_reward`.

        Given a sandbox's id in place of a result, this is that sandbox's `record_reward`, however
        long ago it ended.
        """
        id, step = (result, None) if isinstance(result, str) else (result.sandbox_id, result.step)
        await AsyncSandbox(self._connection, id, None).record_reward(
            value, grader=grader, metadata=metadata, step=step, secrets=secrets
        )

    async def check_task(
        self,
        image: str | CompositionPlan,
        command: Command,
        *,
        solution: Command,
        service: str | None = None,
        solution_files: AnyPath | None = None,
        test_layers: Sequence[str] = (),
        **options: Unpack[TaskOptions],
    ) -> TaskCheck:
        """Check that a task rewards its reference solution, and neither a no-op nor a cheat.

        The no-op, the `solution` and each stock cheat run in a sandbox of `image` and its
        `layers`. Each is graded by `command`, with the hidden `test_layers`. `solution` is a
        command, which finds the local folder `solution_files` at `/solution`. `options` are those
        of `create` and of `Sandbox.grade`.

        For a composition, give its plan in place of `image`, and the `service` that the agent has.
        """
        check = Check(self._connection, image, service, command, test_layers, options)
        return await check.run(solution, solution_files)

    async def get(self, id: str, *, from_history: bool = False) -> AsyncSandbox:
        """Return the sandbox with this id, if it still exists or ended in the last hour.

        With `from_history`, it may have ended at any time, and only its record and
        its savepoints are left: to grade, reward, diff or fork.
        """
        if from_history:
            await self._connection.call(subjects.HISTORY, paging.events_only(id), History)
            return AsyncSandbox(self._connection, id, None)
        request = SandboxRef(id=id)
        return self._handle(await self._connection.call(subjects.GET, request, SandboxInfo))

    async def list(
        self,
        *,
        job: str | None = None,
        state: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> builtins.list[AsyncSandbox]:
        """Return the sandboxes that match every filter, oldest first.

        Without a `state`, those that have ended are left out.
        """
        found = await self.list_info(job=job, state=state, labels=labels)
        return [self._handle(info) for info in found]

    async def list_info(
        self,
        *,
        job: str | None = None,
        state: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> builtins.list[SandboxInfo]:
        """Like `list`, but return each sandbox's `SandboxInfo` in place of a handle."""
        request = control_calls.List(job=job, state=state, labels=dict(labels or {}))
        return await paging.sandboxes(self._connection, request)

    def job(self, name: str) -> AsyncJob:
        """Return a handle on the job `name`: all sandboxes created with that `job`."""
        return AsyncJob(self._connection, name)

    def rollouts(self, job: str) -> AsyncRollouts:
        """Return a handle on the job's rollouts: agent loops that run on the platform."""
        return AsyncRollouts(self._connection, job)

    async def list_jobs(self) -> builtins.list[JobInfo]:
        """Return the jobs that have a sandbox or a lease."""
        return (await self._connection.call(subjects.JOB_LIST, Call(), Jobs)).jobs

    async def status(self) -> Status:
        """Return the cluster's nodes, and this project's quota and usage."""
        return await self._connection.call(subjects.STATUS, Call(), Status)

    async def history(self, id: str) -> History:
        """Return a sandbox's events and steps, including all acknowledged before this call."""
        return await paging.history(self._connection, id)

    async def sql(self, query: str, parameters: queries.Parameters = ()) -> Rows:
        """Run one SELECT over the SQL views, with `parameters` in place of its `?` marks."""
        return await queries.select(self._connection, query, parameters)

    async def sql_to_parquet(
        self,
        query: str,
        target: str | os.PathLike[str] | BinaryIO,
        parameters: queries.Parameters = (),
    ) -> int:
        """Write a query's result to `target` as Parquet, and return its size in bytes.

        The result may have up to 16 GiB. `target` is a binary file or a path. A path is replaced
        only once the whole result has arrived.
        """
        return await queries.to_parquet(self._connection, query, parameters, target)

    async def report(
        self,
        *sections: str,
        since: When | None = None,
        until: When | None = None,
        job: str | None = None,
    ) -> Report:
        """Report on the cluster's capacity, latency, failures, waste and more.

        Without `sections`, the report has them all. `since` and `until` each take text such as "2h
        ago", a datetime, a timedelta before now, or a Unix time.
        """
        return await report.make(self._connection, sections or SECTIONS, since, until, job)

    async def import_image(
        self,
        source: str | os.PathLike[str],
        name: str,
        *,
        at: str | None = None,
        owner: str | None = None,
        disk: bool = False,
        scrub: bool = False,
        no_cache: bool = False,
        login: tuple[str, str] | None = None,
        progress: Callable[[str], None] = lambda _: None,
    ) -> ImageInfo:
        """Import `source` as the image `name`.

        The source is a folder, a tar file, an OCI layout, a `docker save` file or an image in a
        registry. With `at`, a folder or tar file is placed at that path, as a layer to stack on an
        image. With `disk`, the source is a bootable disk, raw or qcow2, for the "vm" backend.
        `owner`, as `UID` or `UID:GID`, owns all that a folder or a tar file holds.

        `scrub` removes what the leak check finds, such as commits beyond a repository's HEAD.
        `no_cache` uploads even the layers that the cluster has. `login` is a user name and a
        password for the registry. `progress` receives status messages.
        """
        return await importing.import_image(
            self._connection,
            source,
            name,
            at,
            progress,
            scrub=scrub,
            no_cache=no_cache,
            disk=disk,
            owner=owner,
            login=login,
        )

    async def build_image(
        self,
        folder: str | os.PathLike[str],
        name: str,
        *,
        file: str | os.PathLike[str] | None = None,
        build_args: Mapping[str, str] | None = None,
        secrets: Mapping[str, str] | None = None,
        target: str | None = None,
        labels: Mapping[str, str] | None = None,
        no_cache: bool = False,
        scrub: bool = False,
        timeout: float = RUN_SECONDS,
        progress: Callable[[str], None] = lambda _: None,
        **options: Unpack[SandboxOptions],
    ) -> ImageInfo:
        """Build the image `name` from the folder's Dockerfile, or from `file`.

        `build_args`, `target` and `no_cache` are as in `docker build`. Each RUN gets a sandbox with
        `options`, and `timeout` seconds. One that fails raises `BuildFailed`. `progress` receives
        each step and each line of output. `scrub` is as in `import_image`. `secrets` has the
        values for `RUN --mount=type=secret`, by their ids. `labels` add to those of `LABEL`.
        """
        # Imported here, as it would slow the start of every program that never builds.
        from dsec.images.build import stages

        return await stages.build_image(
            self._connection,
            folder,
            name,
            file=file,
            build_args=build_args or {},
            secrets=secrets or {},
            target=target,
            labels=labels,
            no_cache=no_cache,
            scrub=scrub,
            timeout=timeout,
            options=options,
            progress=progress,
        )

    async def list_images(self) -> builtins.list[ImageInfo]:
        """Return this project's images, and the built-in images that have been made so far."""
        return (await self._connection.call(subjects.IMAGE_LIST, Call(), Images)).images

    async def inspect_image(self, name: str) -> ImageInfo:
        """Return the layers and settings of the image `name`, or raise `NotFound`."""
        return await self._connection.call(subjects.IMAGE_INSPECT, ImageRef(name=name), ImageInfo)

    async def tag_image(self, source: str, target: str) -> ImageInfo:
        """Give the image `source` another name, `target`, which is moved if it exists."""
        return await importing.add_name(self._connection, source, target)

    async def remove_image(self, name: str) -> ImageInfo:
        """Remove an image's name. Sandboxes and histories keep its layers."""
        info, request = await self.inspect_image(name), ImageRef(name=name)
        with suppress(NotFound):  # the call was sent again, and its first copy did the work
            await self._connection.call(subjects.IMAGE_REMOVE, request, ImageInfo)
        return info

    async def collect_layers(
        self, *, unused_for: float | None = None, dry_run: bool = False
    ) -> builtins.list[LayerInfo]:
        """Delete the layers that no image, sandbox or history needs, and return them.

        With `unused_for`, a history protects its layers only for that many seconds after its
        sandbox was requested. `dry_run` deletes nothing.
        """
        return await layers.collect(self._connection, unused_for, dry_run)

    async def create_volume(
        self,
        name: str,
        *,
        size_mb: int = DEFAULT_SIZE_MB,
        layer: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> VolumeInfo:
        """Create a volume: a folder that outlives the sandboxes that mount it.

        `size_mb` counts against the project's `stored_mb`. With `layer`, a digest, it starts as a
        copy of that layer. Calling again with the same arguments returns the same volume.
        """
        return await volumes.create(self._connection, name, size_mb, layer, labels)

    async def get_volume(self, name: str) -> VolumeInfo:
        """Return the volume or the published directory of this name, or raise `NotFound`."""
        return await volumes.get(self._connection, name)

    async def list_volumes(self) -> builtins.list[VolumeInfo]:
        """Return this project's volumes, and the published directories that it may mount."""
        return await volumes.list_all(self._connection)

    async def remove_volume(self, name: str) -> None:
        """Remove a volume, with its files. Raises `Conflict` while a sandbox uses it."""
        await volumes.remove(self._connection, name)

    async def create_network(
        self, name: str, *, subnet: str | None = None, labels: Mapping[str, str] | None = None
    ) -> NetworkInfo:
        """Declare a private network, so that it keeps a subnet and labels while it has no members.

        Raises `Conflict` if it exists. Sandboxes can also join a network that is not declared.
        """
        return await networks.create(self._connection, name, subnet, labels)

    async def get_network(self, name: str) -> NetworkInfo:
        """Return the private network of this name, with its members, or raise `NotFound`."""
        return await networks.get(self._connection, name)

    async def list_networks(self) -> builtins.list[NetworkInfo]:
        """Return the private networks that are declared or have members, but no composition's."""
        return await networks.list_all(self._connection)

    async def remove_network(self, name: str) -> None:
        """Remove a declared network. Raises `Conflict` while it has members."""
        await networks.remove(self._connection, name)

    async def create_project(self, name: str, **quota: Unpack[projects.Limits]) -> str:
        """Create a subproject, such as `team` or `team/ci`, and return the URL that logs in to it.

        Its usage counts against this project's quota too. Save the URL: dsec does not store its
        password.
        """
        return await projects.create(self._connection, name, quota)

    async def get_project(self, name: str | None = None) -> ProjectInfo:
        """Return the quota, usage and credentials of a subproject, or of this project."""
        return await projects.get(self._connection, name)

    async def list_projects(self) -> builtins.list[ProjectInfo]:
        """Return this project and all projects below it."""
        return (await self._connection.call(subjects.PROJECT_LIST, Call(), Projects)).projects

    async def set_quota(self, name: str, **quota: Unpack[projects.Limits]) -> ProjectInfo:
        """Change the given limits of a subproject. Lowering one stops no running sandbox."""
        return await projects.set_quota(self._connection, name, quota)

    async def remove_project(self, name: str) -> None:
        """Remove a subproject and all below it, with their sandboxes, images and credentials."""
        await projects.remove(self._connection, name)

    async def issue_credential(
        self, name: str, *, project: str | None = None, job: str | None = None
    ) -> str:
        """Create another credential for this project or a subproject, and return its URL.

        With `job`, the credential works only for that job's sandboxes.
        """
        return await projects.issue(self._connection, name, project, job)

    async def revoke_credential(self, name: str, *, project: str | None = None) -> None:
        """Revoke a credential, and return once its clients have been disconnected.

        Their sandboxes keep running.
        """
        await projects.revoke(self._connection, name, project)

    async def list_nodes(self) -> builtins.list[NodeInfo]:
        """Return every node, including those that have not joined yet. Root project only."""
        return await nodes.list_all(self._connection)

    async def drain_node(
        self, name: str, *, wait: bool = False, timeout: float | None = None
    ) -> NodeInfo:
        """Stop placing sandboxes on a node. Root project only.

        The sandboxes that remain after `timeout` seconds are stopped. With `wait`, return only once
        the node is empty.
        """
        return await nodes.drain(self._connection, name, wait, timeout)

    async def undrain_node(self, name: str) -> NodeInfo:
        """Let a node take sandboxes again, and cancel the drain's timeout. Root project only."""
        return await nodes.undrain(self._connection, name)

    async def remove_node(self, name: str, *, force: bool = False) -> None:
        """Remove a node and revoke its credential. Root project only.

        A node that still has sandboxes needs `force`, and they are then lost.
        """
        await nodes.remove(self._connection, name, force)

    def _handle(self, info: SandboxInfo | Member) -> AsyncSandbox:
        return handle_on(self._connection, info)


class Client(SyncWrapper[AsyncClient]):
    """A blocking client for a dsec cluster. Threads may share it.

    It connects at once: to `url`, else to `DSEC_URL`, else to the cluster that runs in `DSEC_HOME`.

    While the bus or a service is unreachable, a call is retried for `patience` seconds and then
    raises `Unavailable`. The default is `DSEC_PATIENCE`, else 120.

    A `tls://` server is verified against the PEM file `ca`, else `DSEC_CA`, else the system's root
    certificates.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        patience: float | None = None,
        ca: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(Portal(), AsyncClient(url, patience=patience, ca=ca))
        try:
            self._portal.wait(self._inner.__aenter__())
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection. The sandboxes that you created keep running."""
        self._portal.close(self._inner.close)

    def job(self, name: str) -> Job:
        """Return a handle on the job `name`: all sandboxes created with that `job`."""
        return Job(self._portal, self._inner.job(name))

    def rollouts(self, job: str) -> Rollouts:
        """Return a handle on the job's rollouts: agent loops that run on the platform."""
        return Rollouts(self._portal, self._inner.rollouts(job))

    create = blocking_as(Sandbox, AsyncClient.create)
    create_many = blocking_as(sandboxes, AsyncClient.create_many)
    compose = blocking_as(Composition, AsyncClient.compose)
    prepare_compose = blocking(AsyncClient.prepare_compose)
    create_composition = blocking_as(Composition, AsyncClient.create_composition)
    get_composition = blocking_as(Composition, AsyncClient.get_composition)
    list_compositions = blocking(AsyncClient.list_compositions)
    call = blocking(AsyncClient.call)
    call_many = blocking(AsyncClient.call_many)
    record_reward = blocking(AsyncClient.record_reward)
    check_task = blocking(AsyncClient.check_task)
    get = blocking_as(Sandbox, AsyncClient.get)
    list = blocking_as(sandboxes, AsyncClient.list)
    list_info = blocking(AsyncClient.list_info)
    list_jobs = blocking(AsyncClient.list_jobs)
    status = blocking(AsyncClient.status)
    history = blocking(AsyncClient.history)
    sql = blocking(AsyncClient.sql)
    sql_to_parquet = blocking(AsyncClient.sql_to_parquet)
    report = blocking(AsyncClient.report)
    import_image = blocking(AsyncClient.import_image)
    build_image = blocking(AsyncClient.build_image)
    list_images = blocking(AsyncClient.list_images)
    inspect_image = blocking(AsyncClient.inspect_image)
    tag_image = blocking(AsyncClient.tag_image)
    remove_image = blocking(AsyncClient.remove_image)
    collect_layers = blocking(AsyncClient.collect_layers)
    create_volume = blocking(AsyncClient.create_volume)
    get_volume = blocking(AsyncClient.get_volume)
    list_volumes = blocking(AsyncClient.list_volumes)
    remove_volume = blocking(AsyncClient.remove_volume)
    create_network = blocking(AsyncClient.create_network)
    get_network = blocking(AsyncClient.get_network)
    list_networks = blocking(AsyncClient.list_networks)
    remove_network = blocking(AsyncClient.remove_network)
    create_project = blocking(AsyncClient.create_project)
    get_project = blocking(AsyncClient.get_project)
    list_projects = blocking(AsyncClient.list_projects)
    set_quota = blocking(AsyncClient.set_quota)
    remove_project = blocking(AsyncClient.remove_project)
    issue_credential = blocking(AsyncClient.issue_credential)
    revoke_credential = blocking(AsyncClient.revoke_credential)
    list_nodes = blocking(AsyncClient.list_nodes)
    drain_node = blocking(AsyncClient.drain_node)
    undrain_node = blocking(AsyncClient.undrain_node)
    remove_node = blocking(AsyncClient.remove_node)
