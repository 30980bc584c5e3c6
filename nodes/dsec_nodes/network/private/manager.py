"""The agent's record of its private networks: who is on each, and at which address.

A sandbox takes three steps. `reserve` gives it addresses before it starts, `connect` links it to
its peers once it has a namespace, and `leave` undoes as much of both as has happened. In between,
`detach` and `attach` take it off its networks and put it back. A running one joins a further
network with `add`, `open` and `connect`, and leaves one with `unlink`.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import IPv4Interface

from dsec_events.api.assignments import AttemptRef
from dsec_events.model import addresses
from dsec_events.model.errors import Error, Unavailable
from dsec_events.model.private_networks import Attachment
from dsec_events.model.spec import Spec
from dsec_nodes.backend import Instance
from dsec_nodes.network.private import connections, links, names
from dsec_nodes.network.private.endpoints import Endpoint, Endpoints, Joined, PrivateNetwork, Scope

logger = logging.getLogger(__name__)

THREADS = 8


class PrivateNetworks:
    def __init__(self) -> None:
        self._scopes: dict[Scope, dict[str, PrivateNetwork]] = {}
        # Dedicated threads, as they enter other namespaces.
        self._threads = ThreadPoolExecutor(THREADS, "networks")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def reserve(self, sandbox: AttemptRef, spec: Spec) -> Endpoints:
        """Give a sandbox its addresses, and create those of its networks that are new."""
        known = self._scopes.get(_scope_of(sandbox, spec), {})
        subnets = {name: network.subnet for name, network in known.items() if not _is_guest(spec)}
        assigned = addresses.assign({sandbox.id: spec.networks or {}}, subnets)
        endpoints = self._register(sandbox, spec, assigned[sandbox.id], {})
        try:
            await self.open(endpoints)
        except Error:
            await self.leave(endpoints)
            raise
        return endpoints

    def add(
        self,
        sandbox: AttemptRef,
        endpoints: Endpoints,
        name: str,
        asked: Attachment,
        number: int,
        own_names: Sequence[str],
    ) -> Endpoint:
        """Give a running sandbox an address on one more network."""
        known = self._scopes.get(endpoints.scope, {})
        subnets = {key: network.subnet for key, network in known.items()}
        interface = addresses.assign({sandbox.id: {name: asked}}, subnets)[sandbox.id][name]
        ranges = {each.network.name: each.interface.network for each in endpoints.all}
        addresses.check_apart(sandbox.id, ranges | {name: interface.network})
        return self._add(sandbox, endpoints, name, interface, number, own_names, is_guest=False)

    async def open(self, endpoints: Endpoints) -> None:
        for network in (each.network for each in endpoints.all):
            async with network.lock:
                if not network.is_open:
                    await self._in_thread(network.open)

    async def unlink(self, endpoints: Endpoints) -> None:
        """Take a running sandbox off these networks."""
        for endpoint in endpoints.all:
            if endpoint.network.is_open:
                async with endpoint.network.lock:
                    await self._in_thread(endpoint.network.bridge.delete_port, endpoint.port)
        await self.leave(endpoints)

    async def connect(self, endpoints: Endpoints, instance: Instance) -> None:
        """Link a new sandbox to its peers, and publish its names."""
        await self._in_thread(endpoints.add_links, instance)
        for endpoint in endpoints.all:
            async with endpoint.network.lock:
                await self._in_thread(endpoint.network.connect, endpoint)

    async def detach(self, endpoints: Endpoints) -> None:
        """Stop a sandbox's traffic with its peers. It keeps its interfaces and its names."""
        await self._on_each(endpoints, PrivateNetwork.detach)

    async def attach(self, endpoints: Endpoints) -> None:
        await self._on_each(endpoints, PrivateNetwork.attach)

    async def abort_connections(self, endpoints: Endpoints) -> None:
        """End a detached sandbox's connections with those that are attached."""
        await self._on_each(endpoints, PrivateNetwork.abort_connections)

    async def abort_connections_of(self, instance: Instance) -> None:
        """End a frozen sandbox's connections, in a network namespace that others go on using."""

        def work() -> None:
            with instance.network_namespace() as namespace:
                connections.abort_those_of(namespace, instance.threads())

        await self._in_thread(work)

    async def leave(self, endpoints: Endpoints) -> None:
        """Forget a sandbox that has been destroyed. Its links go with its namespace."""
        async with endpoints.lock:
            await self._leave(endpoints)

    async def _leave(self, endpoints: Endpoints) -> None:
        for endpoint in endpoints.all:
            network = endpoint.network
            async with network.lock:
                if network.connected:
                    try:
                        await self._in_thread(network.disconnect, endpoint)
                    except Error as error:
                        logger.warning("%s", error)
                if endpoint.link is not None:
                    endpoint.link.close()
                network.endpoints.remove(endpoint)
                if not endpoint.is_guest:
                    del network.subnet.holders[endpoint.interface.ip]
                if not network.endpoints:
                    network.close()
                    del self._scopes[endpoints.scope][network.name]
                    if not self._scopes[endpoints.scope]:
                        del self._scopes[endpoints.scope]

    async def cut_off(self, instance: Instance) -> None:
        """Remove the links of a sandbox that is ending, while others stay in its namespace."""

        def work() -> None:
            with instance.network_namespace() as namespace:
                links.delete_all(namespace)

        with suppress(Error):  # its init has died, and that ends the others too
            await self._in_thread(work)

    async def recover(
        self,
        sandbox: AttemptRef,
        spec: Spec,
        interfaces: Mapping[str, str],
        joined: Mapping[str, Joined],
        instance: Instance,
    ) -> Endpoints:
        """Take over a member that an earlier agent connected. Call `publish` after the last.

        One that has died is not `connected`, but still has to `leave`.
        """
        parsed = {name: IPv4Interface(each) for name, each in interfaces.items()}
        endpoints = self._register(sandbox, spec, parsed, joined)
        with suppress(Error):
            await self._in_thread(endpoints.reopen, instance, joined)
        return endpoints

    def publish(self) -> None:
        """Rewrite all tables, which drops the names of those that `recover` did not find."""
        for networks in self._scopes.values():
            for network in networks.values():
                if network.connected:
                    network.publish()

    def _register(
        self,
        sandbox: AttemptRef,
        spec: Spec,
        interfaces: Mapping[str, IPv4Interface],
        joined: Mapping[str, Joined],
    ) -> Endpoints:
        endpoints = Endpoints(_scope_of(sandbox, spec))
        for name, interface in interfaces.items():
            if later := joined.get(name):
                number, own_names = later.number, [*later.names]
            else:
                number = [*(spec.networks or ())].index(name)
                own_names = addresses.names_on(name, sandbox.id, spec)
            self._add(
                sandbox, endpoints, name, interface, number, own_names, is_guest=_is_guest(spec)
            )
        return endpoints

    def _add(
        self,
        sandbox: AttemptRef,
        endpoints: Endpoints,
        name: str,
        interface: IPv4Interface,
        number: int,
        own_names: Sequence[str],
        *,
        is_guest: bool,
    ) -> Endpoint:
        known = self._scopes.setdefault(endpoints.scope, {})
        if name not in known:
            known[name] = PrivateNetwork(name, addresses.Subnet(interface.network))
        records = names.records(name, interface.ip, own_names)
        endpoint = Endpoint(known[name], number, interface, records, is_guest)
        endpoints.all.append(endpoint)
        known[name].endpoints.add(endpoint)
        if not is_guest:
            known[name].subnet.holders[interface.ip] = sandbox.id
        return endpoint

    async def _on_each(
        self, endpoints: Endpoints, change: Callable[[PrivateNetwork, Endpoint], None]
    ) -> None:
        for endpoint in endpoints.all:
            async with endpoint.network.lock:
                if endpoint in endpoint.network.connected:
                    await self._in_thread(change, endpoint.network, endpoint)

    async def _in_thread(self, work: Callable[..., None], *arguments: object) -> None:
        try:
            await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)
        except OSError as error:
            raise Unavailable(
                f"cannot set up a private network: {error}. Run `dsec doctor` on the node"
            ) from error


def _is_guest(spec: Spec) -> bool:
    return bool(spec.member and spec.member.guest_of)


def _scope_of(sandbox: AttemptRef, spec: Spec) -> Scope:
    return Scope(sandbox.project, spec.member.networks_of if spec.member else None)
