"""Joins a running container to a private network, or takes it off one.

Both are safe to repeat, as the next agent does with a step that was interrupted.
"""

import asyncio
import itertools
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from dsec_events.model import addresses, steps
from dsec_events.model.errors import InvalidRequest, SandboxEnded
from dsec_events.model.events import NetworkJoined, NetworkLeft
from dsec_events.model.private_networks import MAX_NETWORKS, Attachment
from dsec_nodes.agent.local_sandbox import LocalSandbox
from dsec_nodes.agent.outbox import Entry, Outbox
from dsec_nodes.agent.peers import PeerIndex
from dsec_nodes.backend import NetworkFiles
from dsec_nodes.exec import Journals
from dsec_nodes.guest.client import InitClient
from dsec_nodes.guest.errors import InitError
from dsec_nodes.host.private_network import NAME_SERVER, UPSTREAM
from dsec_nodes.network.private.endpoints import Endpoints, Joined, Scope
from dsec_nodes.network.private.manager import PrivateNetworks


@dataclass(eq=False)
class NetworkChanges:
    node: str
    networks: PrivateNetworks
    peers: PeerIndex[LocalSandbox]
    journals: Journals
    outbox: Outbox

    async def apply(
        self, sandbox: LocalSandbox, init: InitClient, change: steps.NetworkChange
    ) -> None:
        spec = sandbox.record.spec
        if spec.backend != "container" or spec.member or spec.recover:
            raise InvalidRequest(
                f"sandbox {sandbox.ref.id} cannot change its networks. Only a container can, "
                "outside a composition and without `recover`"
            )
        if sandbox.endpoints is None:
            sandbox.endpoints = Endpoints(Scope(sandbox.ref.project, None))
        # Its step is cancelled at the sandbox's end, which then waits for the lock.
        await asyncio.shield(self._apply(sandbox, sandbox.endpoints, init, change))

    async def _apply(
        self,
        sandbox: LocalSandbox,
        endpoints: Endpoints,
        init: InitClient,
        change: steps.NetworkChange,
    ) -> None:
        ref, name = sandbox.ref, change.name
        async with endpoints.lock:
            if sandbox.ending:
                raise SandboxEnded(f"sandbox {ref.id} has ended")
            where = ref.project, ref.id, self.node, ref.attempt
            if isinstance(change, steps.JoinNetwork):
                if name not in endpoints.addresses():
                    await self._join(sandbox, endpoints, init, change)
                names = _names(sandbox, change)
                joined = NetworkJoined(*where, name, endpoints.addresses()[name], names)
                self.outbox.post(Entry(ref.serial, joined))
            else:
                if name in endpoints.addresses():
                    await self._leave(sandbox, endpoints, init, name)
                self.outbox.post(Entry(ref.serial, NetworkLeft(*where, name)))

    async def _join(
        self,
        sandbox: LocalSandbox,
        endpoints: Endpoints,
        init: InitClient,
        change: steps.JoinNetwork,
    ) -> None:
        assert sandbox.instance is not None
        if len(endpoints.all) >= MAX_NETWORKS:
            raise InvalidRequest(f"sandbox {sandbox.ref.id} is on its {MAX_NETWORKS} networks")
        taken = {each.number for each in endpoints.all}
        first = 0 if sandbox.record.spec.networks else 1  # else eth0 is for its egress
        number = next(each for each in itertools.count(first) if each not in taken)
        asked = Attachment(address=change.address, subnet=change.subnet)
        names = _names(sandbox, change)
        endpoint = self.networks.add(sandbox.ref, endpoints, change.name, asked, number, names)
        alone = Endpoints(endpoints.scope, [endpoint])
        try:
            await self.networks.open(alone)
            fds = await _hold(init, number, *alone.files())
            await self.networks.connect(alone, sandbox.instance)
        except Exception:
            endpoints.all.remove(endpoint)
            await self.networks.unlink(alone)
            with suppress(InitError):
                await _hold(init, number, None)
            raise
        joined = {**sandbox.record.joined, change.name: Joined(number, names, fds)}
        self._save(sandbox, endpoints, joined)

    async def _leave(
        self, sandbox: LocalSandbox, endpoints: Endpoints, init: InitClient, name: str
    ) -> None:
        endpoint = next(each for each in endpoints.all if each.network.name == name)
        endpoints.all.remove(endpoint)
        joined = {key: each for key, each in sandbox.record.joined.items() if key != name}
        try:
            self._save(sandbox, endpoints, joined)
        finally:
            await self.networks.unlink(Endpoints(endpoints.scope, [endpoint]))
        await _hold(init, endpoint.number, None)

    def _save(self, sandbox: LocalSandbox, endpoints: Endpoints, joined: dict[str, Joined]) -> None:
        project = sandbox.ref.project
        self.peers.remove(sandbox, project, sandbox.record.shared())
        sandbox.record = replace(sandbox.record, interfaces=endpoints.interfaces(), joined=joined)
        sandbox.groups = self.peers.add(sandbox, project, sandbox.record.shared())
        self.journals.begin(sandbox.name, msgspec.json.encode(sandbox.record))


async def _hold(init: InitClient, number: int, files: NetworkFiles | None) -> NetworkFiles:
    """Give the init a network's files, or have it drop them. Return its own descriptors."""
    held = [
        await init.hold_network_file(index, fd, NAME_SERVER, UPSTREAM)
        for index, fd in enumerate(files or (None, None), 2 * number)
    ]
    return NetworkFiles(*held)


def _names(sandbox: LocalSandbox, change: steps.JoinNetwork) -> tuple[str, ...]:
    spec = replace(sandbox.record.spec, networks={change.name: Attachment(aliases=change.aliases)})
    return tuple(addresses.names_on(change.name, sandbox.ref.id, spec))
