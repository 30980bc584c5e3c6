"""All the gates of a node, under the operator's charter."""

import asyncio
import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dsec_events.errors import InvalidRequest, Unavailable
from dsec_events.network import Network
from dsec_events.orders import Identity
from dsec_nodes.audit import Audit
from dsec_nodes.backend import Instance
from dsec_nodes.network.charter import CharterFile
from dsec_nodes.network.gate import Commons, Gate
from dsec_nodes.network.policy import Policy
from dsec_nodes.network.wiring import Wiring

MAX_GATES = 2000
"""Each holds four descriptors."""
MAX_WIRING = 8


class Border:
    def __init__(self, charter: Path | None, audit: Audit) -> None:
        self._commons = Commons(CharterFile(charter))
        self._audit = audit
        self._gates: set[Gate] = set()
        # Their own, as they enter sandboxes' namespaces.
        self._threads = ThreadPoolExecutor(MAX_WIRING, "wiring")
        self.refresh()

    def refresh(self) -> None:
        """Hold every sandbox to what the operator's file says now."""
        if self._commons.file.refresh():
            for gate in self._gates:
                gate.enforce(gate.network)

    def check(self, network: Network) -> None:
        """Raise `InvalidRequest` unless this node can tell what the policy means."""
        if network == "none":
            return
        self.refresh()
        file = self._commons.file
        if file.fault is not None:
            raise InvalidRequest(f"the operator has to mend the node's settings: {file.fault}")
        try:
            unknown = Policy.of(network, file.charter).unknown
        except ValueError as error:
            raise InvalidRequest(str(error)) from None
        if unknown:
            raise InvalidRequest(
                f"there is no network service {unknown[0]!r} "
                f"(there are: {', '.join(file.charter.services) or 'none'}); "
                f"the operator defines them in {file.path or 'dsec.toml'}"
            )

    async def open(self, sandbox: Identity, instance: Instance, network: Network) -> Gate:
        if len(self._gates) >= MAX_GATES:
            raise Unavailable(f"the node has its {MAX_GATES} sandboxes with a network")
        try:
            loop = asyncio.get_running_loop()
            wiring = await loop.run_in_executor(self._threads, Wiring, instance)
        except OSError as error:
            raise Unavailable(f"cannot give sandbox {sandbox.id} a network: {error}") from error
        gate = Gate(
            wiring, network, self._commons, functools.partial(self._audit.note, sandbox, "network")
        )
        self._gates.add(gate)
        return gate

    async def shut(self, gate: Gate) -> None:
        if gate in self._gates:
            self._gates.remove(gate)
            await gate.close()

    async def close(self) -> None:
        for gate in list(self._gates):
            await self.shut(gate)
        self._commons.resolver.close()
        self._threads.shutdown(wait=False, cancel_futures=True)
