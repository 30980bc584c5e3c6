"""Proxies one sandbox's connections and DNS lookups. While idle, it has no task and no timer."""

import asyncio
import errno
import functools
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from http import HTTPStatus
from ipaddress import IPv4Address
from typing import Any

from dsec_events.model.network import BUS_ENDPOINT, Network
from dsec_nodes.network import bus_proxy, http_proxy, relay, resolver
from dsec_nodes.network.config import NetworkConfigFile
from dsec_nodes.network.host_sniffer import HostSniffer
from dsec_nodes.network.limits import (
    CHUNKS_PER_TURN,
    CONNECTS_AT_ONCE,
    CONNECTS_PER_SECOND,
    MAX_CONNECTIONS,
    MAX_LOOKUPS,
    MAX_QUERIES,
    PARSING_SECONDS_AT_ONCE,
    PARSING_SHARE,
)
from dsec_nodes.network.policy import Policy, advice
from dsec_nodes.network.ratelimit import RateLimit
from dsec_nodes.network.sockets import Endpoint, Packet, PacketMark, Sockets, destination

logger = logging.getLogger(__name__)

CONNECT_SECONDS = 30
HANDSHAKE_SECONDS = 5
MAX_QUERY_BYTES = 1232
REMEMBER_ADDRESSES = 1024
REMEMBER_NAMES = 16
"""How many names are remembered for each address."""

_RESOURCE_ERRORS = (errno.EADDRNOTAVAIL, errno.EMFILE, errno.ENFILE, errno.ENOMEM)
"""Connect errors that mean that the host is out of resources, and say nothing about the server."""


@dataclass
class ProxyContext:
    """What all the sandboxes of one egress proxy share."""

    file: NetworkConfigFile
    resolver: resolver.Resolver


@dataclass(slots=True, eq=False)
class _Connection:
    syn: Packet
    looked_up: tuple[str, ...]
    sniffer: HostSniffer
    inner: asyncio.Future[socket.socket] | None = None
    """The sandbox's side. The future is created once the server has accepted the connection."""

    def __str__(self) -> str:
        hosts = " ".join(sorted(self.sniffer.names) or self.looked_up[-1:])
        return f"{self.syn.to.address}:{self.syn.to.port}" + (f" ({hosts})" if hosts else "")


class SandboxProxy:
    def __init__(
        self,
        sockets: Sockets,
        network: Network,
        context: ProxyContext,
        *,
        on_denial: Callable[[str], None],
        on_fault: Callable[[str], None],
    ) -> None:
        """`on_denial` is called for each denial, and `on_fault` for each fault of the platform."""
        self._sockets = sockets
        self._on_fault = on_fault
        self._context = context
        self._on_denial = on_denial
        self._tasks: set[asyncio.Task[None]] = set()
        self._connections: dict[asyncio.Task[None], _Connection] = {}
        self._opening: dict[tuple[int, Endpoint], _Connection] = {}
        self._looked_up: dict[IPv4Address, tuple[str, ...]] = {}
        self._lookups = asyncio.Semaphore(MAX_LOOKUPS)
        self._turns = asyncio.Semaphore(CHUNKS_PER_TURN)
        self._connects = RateLimit(CONNECTS_PER_SECOND, CONNECTS_AT_ONCE)
        self._parsing = RateLimit(PARSING_SHARE, PARSING_SECONDS_AT_ONCE)
        self.enforce(network)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(sockets.device.fileno(), self._on_packet)
        self._loop.add_reader(sockets.listener.fileno(), self._accept)
        self._loop.add_reader(sockets.dns.fileno(), self._on_query)

    def enforce(self, network: Network) -> None:
        """Apply a policy under the current config, and cut the connections that it forbids."""
        self._policy = Policy.of(network, self._context.file.config)
        self.network = network
        for task, connection in self._connections.items():
            if not task.cancelling() and not self._permits(connection):
                task.cancel()

    async def close(self) -> None:
        for source in (self._sockets.device, self._sockets.listener, self._sockets.dns):
            self._loop.remove_reader(source.fileno())
        for task in self._tasks:
            task.cancel()
        try:
            if self._tasks:
                await asyncio.wait(self._tasks)
        finally:
            self._sockets.close()

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            logger.error("a sandbox's connection or lookup failed", exc_info=error)
            self._on_fault(f"the node failed to carry a connection or lookup: {error}")
        if (connection := self._connections.pop(task, None)) is not None:
            self._close_inner(connection)

    # Connections

    def _on_packet(self) -> None:
        if (packet := self._sockets.receive()) is None:
            return
        address, port = packet.to
        if not packet.opens_connection:
            if packet.protocol != "tcp":  # else it is left over from a connection that has ended
                where = f"{address}:{port}" if packet.protocol == "udp" else address
                self._on_denial(f"{packet.protocol} {where}")
            self._sockets.reinject(packet, PacketMark.REFUSE)
        elif (packet.source_port, packet.to) not in self._opening:
            connection = _Connection(
                packet, self._looked_up.get(address, ()), HostSniffer(str(address))
            )
            if self._permits(connection) and self._below_connection_limit():
                self._opening[packet.source_port, packet.to] = connection
                self._connections[self._start(self._serve_connection(connection))] = connection
            else:
                self._sockets.reinject(packet, PacketMark.REFUSE)

    def _permits(self, connection: _Connection) -> bool:
        address, port = connection.syn.to
        denial = self._policy.denial(address, port, connection.looked_up, connection.sniffer.names)
        if denial is None:
            return True
        self._check_settings()
        self._on_denial(f"{connection}{advice(address, port) if denial == 'excluded' else ''}")
        return False

    def _below_connection_limit(self) -> bool:
        if len(self._connections) >= MAX_CONNECTIONS:
            self._on_denial(f"more than {MAX_CONNECTIONS} connections")
            return False
        return True

    def _check_settings(self) -> None:
        """Report a denial as the platform's fault if `dsec.toml` has never been valid."""
        if self._context.file.never_valid:
            self._on_fault("the operator has to fix the node's settings")

    async def _serve_connection(self, connection: _Connection) -> None:
        """Relay one connection. It connects first, so the sandbox's `connect` fails with it."""
        await self._connects.wait()
        self._connects.spend(1)
        async with AsyncExitStack() as stack:
            try:
                async with asyncio.timeout(CONNECT_SECONDS):
                    relay_to_server = await self._connect(connection, stack)
                connection.inner = self._loop.create_future()
                self._sockets.reinject(connection.syn, PacketMark.ADMIT)
                async with asyncio.timeout(HANDSHAKE_SECONDS):
                    inner = await connection.inner
            except OSError as error:
                if error.errno in _RESOURCE_ERRORS:
                    self._on_fault(f"the node could not open a connection: {error.strerror}")
                return
            await relay_to_server(inner)

    async def _connect(
        self, connection: _Connection, stack: AsyncExitStack
    ) -> Callable[[socket.socket], Awaitable[None]]:
        address, port = connection.syn.to
        if (address, port) == BUS_ENDPOINT:
            return await stack.enter_async_context(bus_proxy.opened(self._context.file.bus_url()))
        relay.prepare(outer := stack.enter_context(socket.socket()))
        proxy = self._context.file.config.proxy
        if proxy and (host := self._policy.proxied_as(address, port, connection.looked_up)):
            await self._tunnel(outer, proxy, host, port)
        else:
            await self._loop.sock_connect(outer, (str(address), port))
        check_chunk = functools.partial(self._check_chunk, connection)
        return lambda inner: relay.relay(inner, outer, check_chunk, self._take_turn)

    async def _tunnel(
        self, outer: socket.socket, proxy: http_proxy.HttpProxy, host: str, port: int
    ) -> None:
        try:
            await self._reach(outer, proxy)
            status = await proxy.tunnel(outer, host, port)
        except OSError as error:
            self._on_fault(f"the site's HTTP proxy failed: {str(error) or 'it did not answer'}")
            raise ConnectionRefusedError from error
        if status == HTTPStatus.FORBIDDEN:
            self._on_denial(f"{host}:{port} (the HTTP proxy answered {status})")
        if status // 100 != 2:
            raise ConnectionRefusedError

    async def _reach(self, outer: socket.socket, proxy: http_proxy.HttpProxy) -> None:
        async with asyncio.timeout(http_proxy.REACH_SECONDS):
            if isinstance(address := proxy.host, str):
                servers = self._context.file.config.dns
                async with self._lookups:
                    found = await self._context.resolver.addresses(address, servers)
                if not found:
                    raise OSError("its name is unknown")
                address = found[0]
            await self._loop.sock_connect(outer, (str(address), proxy.port))

    async def _check_chunk(self, connection: _Connection, chunk: bytes) -> None:
        """Sniff an outgoing chunk, and raise `PermissionError` if it names a forbidden host."""
        await self._take_turn(chunk)
        if connection.sniffer.done:
            return
        await self._parsing.wait()
        began = time.thread_time()
        forbidden = connection.sniffer.feed(chunk) and not self._permits(connection)
        self._parsing.spend(time.thread_time() - began)
        if forbidden:
            raise PermissionError

    async def _take_turn(self, _: bytes) -> None:
        """Keep a sandbox with many connections to the same share as one with a few."""
        if len(self._connections) > CHUNKS_PER_TURN:
            async with self._turns:
                await asyncio.sleep(0)

    def _close_inner(self, connection: _Connection) -> None:
        """Close or refuse the sandbox's side, however the task ended, even if it never started."""
        inner, syn = connection.inner, connection.syn
        if inner is not None and inner.done() and not inner.cancelled():
            inner.result().close()
        else:
            del self._opening[syn.source_port, syn.to]
            self._sockets.reinject(syn, PacketMark.REFUSE)

    def _accept(self) -> None:
        with suppress(BlockingIOError, ConnectionError, FileNotFoundError):
            inner, (_, source_port) = self._sockets.listener.accept()
            try:
                relay.prepare(inner)
                self._hand_over(inner, source_port, destination(inner))
            except OSError:
                inner.close()
                raise

    def _hand_over(self, inner: socket.socket, source_port: int, to: Endpoint) -> None:
        """Match an accepted socket to the connection that is waiting for it."""
        # The kernel changes a source port that two connections share. Then any will do.
        for key in ((source_port, to), *(key for key in self._opening if key[1] == to)):
            connection = self._opening.get(key)
            if connection and connection.inner and not connection.inner.done():
                del self._opening[key]
                connection.inner.set_result(inner)
                return
        raise ConnectionRefusedError

    # Lookups

    def _on_query(self) -> None:
        with suppress(BlockingIOError):
            query, client = self._sockets.dns.recvfrom(MAX_QUERY_BYTES)
            if len(self._tasks) - len(self._connections) < MAX_QUERIES:
                self._start(self._answer_query(query, client))

    async def _answer_query(self, query: bytes, client: tuple[str, int]) -> None:
        if response := await resolver.answer(query, self._resolves, self._look_up):
            with suppress(OSError):  # it asks again
                self._sockets.dns.sendto(response, client)

    def _resolves(self, name: str) -> bool:
        if not (allowed := self._policy.resolves(name)):
            self._check_settings()
            self._on_denial(f"dns {name}")
        return allowed

    async def _look_up(self, name: str) -> list[IPv4Address]:
        async with self._lookups:
            if not self._resolves(name):  # the policy may have changed meanwhile
                return []
            found = await self._addresses(name)
        usable = [each for each in found if not self._policy.excludes(each, None, [name])]
        if found and not usable:
            self._on_denial(f"dns {name} ({found[0]} is excluded){advice(found[0])}")
        for address in usable:
            others = [known for known in self._looked_up.pop(address, ()) if known != name]
            self._looked_up[address] = (*others, name)[-REMEMBER_NAMES:]
        while len(self._looked_up) > REMEMBER_ADDRESSES:
            del self._looked_up[next(iter(self._looked_up))]
        return usable

    async def _addresses(self, name: str) -> list[IPv4Address]:
        config = self._context.file.config
        lookup = self._context.resolver.addresses(name, config.dns)
        if config.proxy is None:
            return await lookup
        with suppress(OSError):  # the site's resolver refuses outside names
            if found := await lookup:
                return found
        return http_proxy.placeholders(name)
