"""Creates a replay's sandboxes, with the original layers and specs but no job or labels."""

import asyncio
from collections.abc import AsyncIterator, Container, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

from msgspec import UNSET
from msgspec.structs import replace

from dsec import AsyncClient, AsyncSandbox, creation, volumes
from dsec._transport.connection import Connection
from dsec.images import layers
from dsec.sandbox import handle_on
from dsec.worker import ROLLOUT
from dsec_events.api import subjects
from dsec_events.api.control_calls import SandboxInfo
from dsec_events.masking.keys import keys_of
from dsec_events.model.errors import Error, InvalidRequest, NotFound, Unauthorized
from dsec_events.model.spec import SHARED, Image, OwnVolume, Spec, settings_of, stack
from dsec_replay.clients import connection_of
from dsec_replay.recording import Recording
from dsec_replay.rerun.installing import resolve_image

REPLAY_OF = "dsec.replay_of"
"""The label by which a replay names its original."""
NO_SUCH_LAYER = "no_such_layer"
"""The `reason` of the `NotFound` for a swap of what the sandbox did not have."""
STOP_SECONDS = 15.0


class Fresh(NamedTuple):
    """What one of a replay's sandboxes is to be created from."""

    original: Spec
    spec: Spec
    image: Image
    secrets: Mapping[str, str]

    def arguments(self, own_volumes: Container[str] = ()) -> dict[str, Any]:
        """Those of `create`. A replay can write to no volume or directory but its own."""
        keys = [*keys_of(self.spec.env)]  # the record has them in the clear already
        arguments = self.spec.given() | {"secrets": self.secrets, "plain_env": keys}
        if shared := [each for each in self.spec.volume_mounts() if each.name not in own_volumes]:
            arguments["volumes"] = (self.spec.volumes or {}) | volumes.read_only(shared)
        return arguments


async def check_allowed(client: AsyncClient, recording: Recording) -> None:
    """Refuse a replay that would act in the original's job."""
    spec = recording.spec
    if ROLLOUT in spec.labels:
        raise InvalidRequest(
            f"sandbox {recording.id} is a rollout's worker, whose replay would make sandboxes in "
            "its job. Replay the sandboxes that it made."
        )
    if spec.job is not None:
        try:
            await client.status()
        except Unauthorized as error:
            raise Unauthorized(
                f"a replay needs a project's credential, or it would join the job: {error}"
            ) from None


async def swapped(
    client: AsyncClient, recordings: Sequence[Recording], swap: Mapping[str, str]
) -> list[Image]:
    """Return the recorded images, with each old name's layers replaced by those of its new name."""
    if not swap:
        return [each.image for each in recordings]
    found = [await _swapped(client, each, swap) for each in recordings]
    if unused := [old for old in swap if not any(old in used for _, used in found)]:
        had = dict.fromkeys(name for each in recordings for name in _names(each))
        raise NotFound(
            f"{describe(recordings)} had no layer {unused[0]}, only {', '.join(had)}",
            reason=NO_SUCH_LAYER,
        )
    return [image for image, _ in found]


def describe(recordings: Sequence[Recording]) -> str:
    member = recordings[0].spec.member
    return f"composition {member.composition}" if member else f"sandbox {recordings[0].id}"


def _names(recording: Recording) -> list[str]:
    return [name.removesuffix(":latest") for name in (recording.spec.image, *recording.spec.layers)]


async def _swapped(
    client: AsyncClient, recording: Recording, swap: Mapping[str, str]
) -> tuple[Image, set[str]]:
    """Return one image, and those of the old names that it had."""
    names, used = _names(recording), set()
    if len(parts := list(recording.parts)) != len(names):
        raise InvalidRequest(f"the recording of {recording.id} does not say what each name meant")
    for old, new in swap.items():
        places = [at for at, name in enumerate(names) if name == old.removesuffix(":latest")]
        if not places:  # a fork or a grader names its layers by digest
            with suppress(NotFound):
                digests = (await client.inspect_image(old)).layers
                places = [names.index(each) for each in digests] if {*digests} <= {*names} else []
        if not places:
            continue
        used.add(old)
        for at in places:
            parts[at] = Image(layers=())
        parts[places[-1]] = await resolve_image(client, new)
    if len(names) > 1 and any(part.disk for part in parts):
        raise InvalidRequest("a bootable disk is no layer, and takes none")
    return stack(parts), used


def spec_for(recording: Recording, image: Image) -> Spec:
    """Return the replay's spec. It names layers by digest, so it carries the image's settings."""
    spec = recording.spec
    if not image.layers:
        raise InvalidRequest(f"the recording of {recording.id} names no layer")
    return replace(
        spec,
        image=image.layers[0],
        layers=image.layers[1:],
        env=image.env | spec.env,
        user=spec.user or image.user,
        workdir=spec.workdir or image.workdir,
        job=None,
        labels={REPLAY_OF: recording.id},
        annotations=UNSET,
        origin=None,
        image_settings=settings_of(image),
        **dict.fromkeys(SHARED, UNSET),
    )


@asynccontextmanager
async def fresh_sandboxes(
    client: AsyncClient, id: str, wanted: Sequence[Fresh], *, keep: bool
) -> AsyncIterator[list[AsyncSandbox]]:
    """Create a sandbox or a composition, and stop it afterwards.

    With `keep`, it is stopped only if something went wrong. A lone sandbox that needs copies of
    volumes becomes a composition of one service, so that they end with it.
    """
    connection = connection_of(client)
    own = await volumes.for_copy(connection, [each.original for each in wanted])
    own |= await _in_place_of_hosts(connection, [each.original for each in wanted], own)
    is_composition, kept = bool(own or wanted[0].original.member), False
    try:
        if is_composition:
            made = await _create_composition(connection, id, wanted, own)
        else:
            made = [await _create_sandbox(connection, id, wanted[0])]
        yield [handle_on(connection, info) for info in made]
        kept = keep
    finally:
        with suppress(TimeoutError):  # the cluster is unreachable, so its timers will end it
            async with asyncio.timeout(STOP_SECONDS):
                if not kept:
                    stop = subjects.COMPOSITION_STOP if is_composition else subjects.STOP
                    with suppress(Error):
                        await connection.call(stop, {"id": id}, dict)
                if wanted[0].image.disk is not None:
                    with suppress(Error):
                        await client.remove_image(id)


async def _in_place_of_hosts(
    connection: Connection, originals: Sequence[Spec], own: Container[str]
) -> dict[str, OwnVolume]:
    """Empty volumes for those that a guest had from its host."""
    guests = [each for each in originals if each.member and each.member.guest_of]
    empty = {}
    for name in {m.name for each in guests for m in each.volume_mounts() if m.name not in own}:
        try:
            await volumes.get(connection, name)
        except NotFound:
            empty[name] = OwnVolume(size_mb=guests[0].disk_mb)
    return empty


async def _create_sandbox(connection: Connection, id: str, fresh: Fresh) -> SandboxInfo:
    arguments = fresh.arguments() | {"id": id}
    if fresh.image.disk is not None:  # only a name can say that a layer is a bootable disk
        arguments["image"] = (await layers.tag(connection, id, fresh.image)).name
    return await creation.create(connection, arguments, SandboxInfo)


async def _create_composition(
    connection: Connection, id: str, wanted: Sequence[Fresh], own: Mapping[str, OwnVolume]
) -> list[SandboxInfo]:
    services = {}
    for each in wanted:
        if not (member := each.original.member):
            services["main"] = each.arguments(own)
            continue
        kept = {name: getattr(member, name) for name in ("depends_on", "completed", "baseline")}
        networking = {name: getattr(each.original, name) for name in ("networks", "network_of")}
        if not member.joins_host:
            kept |= {name: value for name, value in networking.items() if value}
        services[member.service] = each.arguments(own) | kept
    request = creation.parse_composition(services, volumes.as_arguments(own), id)
    made = await creation.send_composition(connection, request)
    return [made.services[name] for name in services]
