"""A slot, as the node sees it: one warm container at a time. See `slot_plan`."""

import asyncio
import os
import socket
from contextlib import ExitStack, suppress

from dsec_events.model.errors import Unavailable
from dsec_nodes.backend import StartParams
from dsec_nodes.container import ContainerBackend
from dsec_nodes.function.slot_plan import slot_plan
from dsec_nodes.guest import InitClient
from dsec_nodes.isolation import id_maps, launcher, loop, rootfs

_REPORTS_BYTES = 64


class Slot:
    """Its containers share one name, one range of ids and one connection. It ends with the node."""

    def __init__(self, params: StartParams, containers: ContainerBackend) -> None:
        """Start its process, blocking. `connect` waits for the first container."""
        self.container, cgroups, layers, starter = containers.parts(params)
        self.init = InitClient.absent()
        self.is_reusable = True
        self.ready_at = 0.0
        with ExitStack() as stack, ExitStack() as passed:
            devices = stack.enter_context(layers.hold(params.layers))
            guarded = rootfs.find_guarded_paths(params, map(layers.folder, params.layers))
            # An empty loop device. Its number reserves a range of ids, as a disk's does.
            with open(os.memfd_create("ids"), "rb") as nothing:
                claim = stack.enter_context(loop.attach(nothing.fileno(), loop.READ_ONLY))
            ids = id_maps.for_container(claim.number)
            self._plan = slot_plan(params, cgroups, devices, ids, guarded)
            self._connection, theirs = socket.socketpair()
            stack.enter_context(self._connection)
            fds = [passed.enter_context(theirs).fileno(), claim.fd]
            stack.callback(self.container.destroy_sync)
            if (cgroup := cgroups.create(params.name)) is not None:
                passed.callback(os.close, cgroup)
                fds.append(cgroup)
            self._reports = stack.enter_context(starter.submit(self._plan, fds))
            self._reports.setblocking(False)
            self._resources = stack.pop_all()

    async def connect(self) -> None:
        await self._await_container()
        self.init = await InitClient.attach(socket.socket(fileno=self._connection.detach()))

    async def renew(self) -> bool:
        """Replace its container with a new one. If it cannot, it has to be destroyed."""
        if self.is_reusable and self.init.idle:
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
