"""A slot, as the node sees it: one warm container at a time. See `slot_plan`."""

import asyncio
import os
import socket
from contextlib import ExitStack, suppress
from functools import partial

from dsec_events.model.errors import Unavailable
from dsec_nodes.backend import StartParams
from dsec_nodes.container import ContainerBackend
from dsec_nodes.function.slot_plan import slot_plan
from dsec_nodes.guest import InitClient
from dsec_nodes.isolation import id_maps, launcher, loop, rootfs

_REPORTS_BYTES = 64


class Slot:
    """Its containers share one name and one range of ids. Its process ends with the node agent."""

    def __init__(self, params: StartParams, containers: ContainerBackend) -> None:
        """Reserve its ids and write its plan. Blocks."""
        self._parts = partial(containers.parts, params)
        self.container, cgroups, layers, _ = self._parts()
        self.init = InitClient.absent()
        self.is_renewable = False
        self.ready_at = 0.0
        self._name = params.name
        with ExitStack() as stack:
            devices = stack.enter_context(layers.hold(params.layers))
            guarded = rootfs.find_guarded_paths(params, map(layers.folder, params.layers))
            # An empty loop device. Its number reserves a range of ids, as a disk's does.
            with open(os.memfd_create("ids"), "rb") as nothing:
                self._claim = stack.enter_context(loop.attach(nothing.fileno(), loop.READ_ONLY))
            ids = id_maps.for_container(self._claim.number)
            self._plan = slot_plan(params, cgroups, devices, ids, guarded)
            self._process = stack.enter_context(ExitStack())
            self._resources = stack.pop_all()

    def start(self) -> None:
        """Start its process in place of any earlier one, with nothing kept. Blocks."""
        self._process.close()
        self.container, cgroups, _, starter = self._parts()  # the last may remember a pause
        self._process.callback(self.container.destroy_sync)
        with ExitStack() as passed:
            self._connection, theirs = socket.socketpair()
            self._process.enter_context(self._connection)
            fds = [passed.enter_context(theirs).fileno(), self._claim.fd]
            if (cgroup := cgroups.create(self._name)) is not None:
                passed.callback(os.close, cgroup)
                fds.append(cgroup)
            self._reports = self._process.enter_context(starter.submit(self._plan, fds))
        self._reports.setblocking(False)
        self.is_renewable = True

    async def connect(self) -> None:
        """Wait for the first container after a `start`."""
        await self._await_container()
        self.init = await InitClient.attach(socket.socket(fileno=self._connection.detach()))

    async def renew(self) -> bool:
        """Replace its container with a new one. If it cannot, it needs a new `start`."""
        if self.is_renewable and self.init.idle:
            with suppress(OSError, Unavailable):
                self._reports.send(b"\0", socket.MSG_NOSIGNAL)
                await self._await_container()
                return self.init.idle
        return False

    def destroy(self) -> None:
        """Blocks. Close `init` first."""
        self._resources.close()

    async def _await_container(self) -> None:
        try:
            async with asyncio.timeout(launcher.TIMEOUT_SECONDS):
                received = await asyncio.get_running_loop().sock_recv(self._reports, _REPORTS_BYTES)
        except TimeoutError:
            raise TimeoutError(f"its slot did not answer in {launcher.TIMEOUT_SECONDS} s") from None
        launcher.check_report(self._plan, received)
