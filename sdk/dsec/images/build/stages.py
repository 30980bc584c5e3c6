"""Builds the stages that the target needs, one instruction at a time."""

import asyncio
import os
import textwrap
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from dsec import creation
from dsec._transport.connection import Connection
from dsec.arguments import validated
from dsec.images import layers
from dsec.images.architectures import nodes_architecture
from dsec.images.build.changeset import Changeset
from dsec.images.build.context import Context, read_small
from dsec.images.build.copying import Copy, copy
from dsec.images.build.dockerfile import NOT_TEXT, Dockerfile, Instruction, paths_of
from dsec.images.build.environment import BuildEnvironment, Layers
from dsec.images.build.failures import at_line
from dsec.images.build.flags import flags_of, values_of
from dsec.images.build.main_process import checked_signal, healthcheck_of
from dsec.images.build.mounting import Mounts
from dsec.images.build.mounts import origin_of, parse_mount
from dsec.images.build.options import SandboxOptions
from dsec.images.build.running import command_of, run
from dsec.images.build.trees import absolute
from dsec.images.metadata import kept_labels, kept_ports
from dsec_events.api import node_calls
from dsec_events.api.control_calls import ImageInfo, ImageRef
from dsec_events.model.errors import InvalidRequest
from dsec_events.model.spec import DEFAULT_PATH, Image

DEFAULT_SHELL = ("/bin/sh", "-c")


async def build_image(
    connection: Connection,
    folder: str | os.PathLike[str],
    name: str,
    *,
    file: str | os.PathLike[str] | None,
    build_args: Mapping[str, str],
    secrets: Mapping[str, str],
    target: str | None,
    no_cache: bool,
    timeout: float,
    options: SandboxOptions,
    progress: layers.Progress,
    scrub: bool = False,
    labels: Mapping[str, str] | None = None,
) -> ImageInfo:
    # What is wrong with the arguments is found now, and not after an hour of building.
    if unknown := sorted(options.keys() - SandboxOptions.__optional_keys__):
        raise InvalidRequest(f"a build takes no argument {unknown[0]!r}")
    for key, value in build_args.items():
        if not isinstance(value, str) or NOT_TEXT.search(value):
            raise InvalidRequest(f"the build argument {key} must be UTF-8 text, not {value!r}")
    for key, value in secrets.items():
        if not isinstance(value, str) or NOT_TEXT.search(value):
            raise InvalidRequest(f"the secret {key} must be UTF-8 text")
    validated(ImageRef(name=name), ImageRef)
    labels = validated(Image(layers=(), labels=dict(labels or {})), Image).labels
    validated(node_calls.Run(sandbox="a", command="", timeout=timeout), node_calls.Run)
    options = {"job": f"build:{name}"[:256], **options}
    creation.parse({"image": name, **options})
    context = await asyncio.to_thread(Context, Path(folder), Path(file) if file else None)
    data = await asyncio.to_thread(read_small, context.dockerfile)
    architecture = await nodes_architecture(connection)
    dockerfile = Dockerfile(str(context.dockerfile), data, build_args, architecture, target)
    last = dockerfile.target(target)
    for unused in sorted(dockerfile.unused_arguments):
        progress(f"note: no ARG takes the build argument {unused}")

    environment = BuildEnvironment(connection, options, progress, no_cache=no_cache)
    build = _Build(dockerfile, context, environment, secrets, timeout, progress)
    built = await build.build(last)
    built.add_labels(labels)
    image = replace(built.image, layers=await environment.at_least_one_layer(built.image.layers))
    return await layers.tag(connection, name, image, scrub=scrub)


@dataclass
class _PartialStage:
    """A stage that is being built: its image and its ARGs so far."""

    image: Image
    arguments: dict[str, str] = field(default_factory=dict)
    """Those that no later ENV has replaced. As in BuildKit, they override an earlier ENV."""
    has_own_cmd: bool = False

    @property
    def variables(self) -> dict[str, str]:
        return {"PATH": DEFAULT_PATH, **self.image.env, **self.arguments}

    @property
    def shell(self) -> tuple[str, ...]:
        return self.image.shell or DEFAULT_SHELL

    @property
    def workdir(self) -> str:
        return self.image.workdir or "/"

    def set(self, **fields: Any) -> None:
        self.image = validated(replace(self.image, **fields), Image)

    def set_env(self, values: dict[str, str]) -> None:
        self.set(env=self.image.env | values)
        self.arguments = {k: v for k, v in self.arguments.items() if k not in values}

    def add_labels(self, labels: Mapping[str, str]) -> None:
        self.set(labels=kept_labels({**self.image.labels, **labels}))


@dataclass
class _Build:
    dockerfile: Dockerfile
    context: Context
    environment: BuildEnvironment
    secrets: Mapping[str, str]
    timeout: float
    progress: layers.Progress
    _built: dict[int, _PartialStage] = field(default_factory=dict)

    async def build(self, last: int) -> _PartialStage:
        for index in self.dockerfile.needed_for(last):
            if index not in self._built:
                self._built[index] = await self._build_stage(index)
        return self._built[last]

    async def _build_stage(self, index: int) -> _PartialStage:
        stage = self.dockerfile.stages[index]
        self._announce(stage.start)
        with at_line(self.dockerfile.file, stage.start.start_line):
            state = await self._begin(index)
            triggers = [self.dockerfile.trigger(index, text) for text in state.image.onbuild]
        state.set(onbuild=())
        for step in (*triggers, *stage.steps):
            self._announce(step)
            with at_line(self.dockerfile.file, step.start_line):
                await self._apply(state, step)
        return state

    def _announce(self, step: Instruction) -> None:
        self.progress(f"line {step.start_line}: {textwrap.shorten(step.original, 200)}")

    async def _begin(self, index: int) -> _PartialStage:
        if (parent := self.dockerfile.parent(index)) is not None:
            return _PartialStage(self._built[parent].image, dict(self._built[parent].arguments))
        base = self.dockerfile.stages[index].base
        return _PartialStage(
            Image(layers=()) if base == "scratch" else await self.environment.base(base)
        )

    async def _apply(self, state: _PartialStage, step: Instruction) -> None:
        variables = state.variables

        def expand(word: str) -> str:
            return self.dockerfile.expand(word, variables)

        match step.name:
            case "RUN" if not step.args:
                pass
            case "RUN":
                state.set(layers=await self._run(state, step))
            case "COPY" | "ADD":
                plan = await self._plan_copy(state, step)
                below = state.image.layers
                state.set(
                    layers=await copy(self.environment, self.context, self.secrets, below, plan)
                )
            case "WORKDIR":
                state.set(workdir=absolute(expand(step.args[0]), state.workdir))
                state.set(layers=await self._make_workdir(state))
            case "ENV":
                pairs = zip(step.args[::3], step.args[1::3], strict=True)
                state.set_env({expand(name): expand(value) for name, value in pairs})
            case "ARG":
                state.arguments |= self.dockerfile.arguments(step, variables)
            case "USER":
                state.set(user=expand(step.args[0]) or None)
            case "SHELL":
                state.set(shell=step.args)
            case "CMD":
                state.set(cmd=command_of(step, state.shell).argv)
                state.has_own_cmd = True
            case "ENTRYPOINT":  # the base's CMD was meant for the base's entry point
                cmd = state.image.cmd if state.has_own_cmd else ()
                state.set(entrypoint=command_of(step, state.shell).argv, cmd=cmd)
            case "VOLUME":
                if not all(paths := [*map(expand, step.args)]):
                    raise InvalidRequest("a path is empty; is one of its variables not set?")
                state.set(volumes=sorted({*state.image.volumes, *map(absolute, paths)}))
            case "HEALTHCHECK":
                state.set(healthcheck=healthcheck_of(step))
            case "STOPSIGNAL":
                state.set(stop_signal=checked_signal(expand(step.args[0])))
            case "ONBUILD":
                state.set(onbuild=(*state.image.onbuild, *step.args))
            case "LABEL":
                pairs = zip(step.args[::3], step.args[1::3], strict=True)
                state.add_labels({expand(name): expand(value) for name, value in pairs})
            case "EXPOSE":
                ports = " ".join(map(expand, step.args)).split()
                state.set(exposed_ports=kept_ports([*state.image.exposed_ports, *ports]))
            case _:
                assert step.name == "MAINTAINER"
                self.progress(f"note: {step.name} changes nothing in a sandbox")

    async def _run(self, state: _PartialStage, step: Instruction) -> Layers:
        command, below = command_of(step, state.shell), state.image.layers
        settings: creation.Options = {
            "env": state.variables,
            "user": state.image.user,
            "workdir": state.workdir,
        }

        if flags_of(step).get("network") == "none":
            settings["network"] = "none"
        mounts = await self._mounts(state, step)

        async def make(key: str) -> str:
            env = state.variables | self.dockerfile.proxies
            options = settings | {
                "env": env,
                "plain_env": sorted(k for k, v in state.image.env.items() if env[k] == v),  # public
                "secrets": mounts.secrets,
            }
            async with self.environment.sandbox(await mounts.stack_on(below), **options) as sandbox:
                await mounts.write_secrets(sandbox)
                await run(
                    sandbox, command, mounts.env, step.start_line, self.timeout, self.progress
                )
                await mounts.save_caches(sandbox)
                changes = await sandbox.pack_changes(
                    exclude=mounts.exclusions, key=key, trusted=True
                )
                return changes.layer.digest

        return await self.environment.step(below, ["RUN", command, settings, *mounts.inputs], make)

    async def _mounts(self, state: _PartialStage, step: Instruction) -> Mounts:
        mounts = Mounts(self.environment, self.context, self.secrets)
        expand = partial(self.dockerfile.expand, variables=state.variables)
        for text in values_of(step, "mount"):
            origin = await self._origin(name) if (name := origin_of(text)) else None
            await mounts.add(parse_mount(text, expand, state.workdir), origin)
        return mounts

    async def _make_workdir(self, state: _PartialStage) -> Layers:
        below, user = state.image.layers, state.image.user

        async def make(key: str) -> str:
            with ExitStack() as scratch:
                async with self.environment.rootfs(below, scratch) as image:
                    changes = Changeset(image, await image.owner(user) if user else None)
                    await changes.make_folder(state.workdir)
            return await self.environment.pack(changes, below, key)

        return await self.environment.step(below, ["WORKDIR", state.workdir, user], make)

    async def _plan_copy(self, state: _PartialStage, step: Instruction) -> Copy:
        file, variables = self.dockerfile, state.variables
        flags = {name: file.expand(value, variables) for name, value in flags_of(step).items()}
        *sources, destination = (file.expand(path, variables) for path in paths_of(step))
        return Copy(
            add=step.name == "ADD",
            sources=sources,
            heredocs=[(each.name, file.content(each, variables)) for each in step.heredocs],
            destination=destination,
            workdir=state.workdir,
            origin=await self._origin(flags["from"]) if "from" in flags else None,
            chown=flags.get("chown"),
            chmod=flags.get("chmod"),
            checksum=flags.get("checksum"),
            parents=flags.get("parents") == "true",
            exclude=tuple(values_of(step, "exclude")),
            keep_git_dir=flags.get("keep-git-dir"),
            unpack=flags.get("unpack"),
        )

    async def _origin(self, name: str) -> Layers:
        if (index := self.dockerfile.source(name)) is not None:
            return (await self.build(index)).image.layers  # a trigger's may not be built yet
        return (await self.environment.base(name)).layers
