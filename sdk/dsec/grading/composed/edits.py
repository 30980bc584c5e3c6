"""Finds the files that the agent edited under a service, and which of them its start reads."""

from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate

from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec._transport.retry import NOT_LISTENING, Retries
from dsec.concurrency import gather
from dsec.files import remote
from dsec.grading.composed import live_runs
from dsec.grading.composed.rewrites import Change, Nodes
from dsec.members import Members
from dsec_events.api.grading_calls import ListReads, Observe, Reads, ServiceState
from dsec_events.model.spec import MAX_WATCHED

LOAD_SECONDS = 20.0
"""How long a service that is ready may stay busy before its start counts as over."""
MAX_WATCHED_CHARACTERS = 128 << 10
"""For the paths of all services, which go into one message."""
_CLOCK_TICK_SECONDS = 0.01
"""A file's time can lag by so much."""
_PERIODIC_SNAPSHOTS = (".rdb",)
"""Files that their server writes, and has open only then."""

Edits = Mapping[str, Sequence[Change]]


async def observe(
    connection: Connection, members: Members, changes: Sequence[Change], services: Collection[str]
) -> tuple[dict[str, ServiceState], Edits]:
    """Return the state of each member, and the edits that these services see.

    An edit is a file that changed after the first step in a service which has it, and after
    the server last reloaded.
    """
    nodes = members.nodes()
    files = [c for c in changes if c.file and not c.file.path.endswith(_PERIODIC_SNAPSHOTS)]
    seen = {name: [each for each in files if name in each.paths] for name in sorted(services)}
    steps = await live_runs.steps_of(connection, nodes if any(seen.values()) else {})
    began = {
        n: s.started_at for n, own in steps.items() for s in own[::-1] if live_runs.is_agents(s)
    }

    def since(change: Change) -> float | None:
        mounting = (name for name, mount in members.mounts() if mount.name == change.volume)
        return min(
            (began[name] for name in {*change.paths, *mounting} & began.keys()), default=None
        )

    suspects = {name: [each for each in own if since(each)] for name, own in seen.items()}
    states = await states_of(nodes, watched(suspects))

    def is_edit(name: str, change: Change) -> bool:
        changed_at = states[name].changed_at.get(remote(change.paths[name]))
        after = max(since(change) or 0, states[name].serving_since)
        return changed_at is None or changed_at + _CLOCK_TICK_SECONDS >= after

    found = {name: [each for each in own if is_edit(name, each)] for name, own in suspects.items()}
    return states, {name: own for name, own in found.items() if own}


async def states_of(nodes: Nodes, paths: Mapping[str, tuple[str, ...]]) -> dict[str, ServiceState]:
    found = await gather(state_of(node, paths.get(name, ())) for name, node in nodes.items())
    return dict(zip(nodes, found, strict=True))


async def state_of(node: NodeClient, paths: tuple[str, ...] = ()) -> ServiceState:
    return (await node.call(Observe(sandbox=node.sandbox, paths=paths), ServiceState))[0]


def only(edits: Edits, *, deleted: bool) -> Edits:
    """Keep the deleted files, or the others."""
    found = {
        name: [each for each in own if each.file and (each.file.after is None) == deleted]
        for name, own in edits.items()
    }
    return {name: own for name, own in found.items() if own}


def watched(edits: Edits) -> dict[str, tuple[str, ...]]:
    """The paths to tell each service's node, as far as they fit."""
    found = {}
    for name, own in edits.items():
        paths = [remote(each.paths[name]) for each in own[:MAX_WATCHED]]
        room = MAX_WATCHED_CHARACTERS // len(edits)
        found[name] = tuple(paths[: sum(used <= room for used in accumulate(map(len, paths)))])
    return found


async def reads_of_start(node: NodeClient) -> list[str]:
    """Wait until a service has gone quiet, as some load their code after they listen."""
    retries = Retries(NOT_LISTENING, LOAD_SECONDS)
    while True:
        reads, _ = await node.call(ListReads(sandbox=node.sandbox), Reads)
        if reads.is_quiet or not await retries.wait():
            return reads.paths


async def loaded(edits: Edits, copy: Nodes) -> dict[str, Change]:
    """Name the services that read a `watched` file as they started, each with one such file."""

    async def read_by(name: str) -> Change | None:
        paths = await reads_of_start(copy[name])
        return next((each for each in edits[name] if remote(each.paths[name]) in paths), None)

    found = zip(edits, await gather(map(read_by, edits)), strict=True)
    return {name: change for name, change in found if change}
