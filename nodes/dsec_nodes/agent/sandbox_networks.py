"""Gives each sandbox its egress and its private networks, and finds an earlier agent's again."""

import dataclasses
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from dsec_events.model.errors import InvalidRequest, SandboxEnded, Unavailable
from dsec_events.model.network import Network
from dsec_nodes.agent.local_sandbox import LocalSandbox
from dsec_nodes.backend import StartParams
from dsec_nodes.exec import Journal
from dsec_nodes.network.manager import EgressManager
from dsec_nodes.network.private.manager import PrivateNetworks


class SandboxNetworks:
    def __init__(
        self,
        egress_manager: EgressManager,
        private_networks: PrivateNetworks,
        journal_of: Callable[[str], Journal],
    ) -> None:
        self._journal_of = journal_of
        self._egress_manager = egress_manager
        self._private_networks = private_networks

    async def reserve(self, sandbox: LocalSandbox, params: StartParams) -> StartParams:
        """Give a new sandbox its addresses on private networks, and return `params` with them."""
        if not params.spec.networks:
            return params
        endpoints = sandbox.endpoints = await self._private_networks.reserve(
            sandbox.ref, params.spec
        )
        sandbox.record = replace(sandbox.record, interfaces=endpoints.interfaces())
        addresses = tuple(endpoints.addresses().values())
        return dataclasses.replace(params, networks=endpoints.files(), addresses=addresses)

    async def set_policy(self, sandbox: LocalSandbox, network: Network) -> None:
        if owner := sandbox.record.spec.network_owner:
            raise InvalidRequest(
                f"sandbox {sandbox.ref.id} shares the network of the service {owner}. Change the "
                "policy there, and it holds for both"
            )
        self._egress_manager.check(network)
        if sandbox.egress is None:
            await self.open_egress(sandbox, network)
        else:
            await self._egress_manager.enforce(sandbox.egress, network)

    async def follow_guest(self, owner: LocalSandbox, *, has_left: bool = False) -> None:
        """Give a shared namespace the policy of the guest that is in it, or else its owner's."""
        spec = owner.record.spec
        if not spec.network_of or spec.network_owner:
            return
        network = self._own_policy(owner) or "none"
        for each in () if has_left else owner.with_peers:
            member = each.record.spec.member  # another guest may be waiting for its turn
            if member and member.composition == owner.gate.guest and each.joins(owner):
                network = each.record.spec.network
        if owner.egress is not None or network != "none":
            await self.set_policy(owner, network)

    async def open_egress(self, sandbox: LocalSandbox, network: Network) -> None:
        ref = sandbox.ref
        assert sandbox.instance is not None
        served = sandbox.session is not None
        is_member = bool(sandbox.record.spec.networks)
        egress = await self._egress_manager.open(
            ref, sandbox.instance, network, is_member=is_member
        )
        if served and sandbox.session is None:
            await self._egress_manager.detach(egress)
            raise SandboxEnded(f"sandbox {ref.id} has ended")
        sandbox.egress = egress

    async def recover_egress(self, sandbox: LocalSandbox) -> None:
        assert sandbox.instance is not None
        if sandbox.endpoints is not None and not sandbox.endpoints.connected:
            raise Unavailable("its private networks are gone")
        network, is_member = self._own_policy(sandbox), bool(sandbox.record.spec.networks)
        sandbox.egress = self._egress_manager.recover(
            sandbox.ref, sandbox.instance, network, is_member=is_member
        )
        await self.follow_guest(sandbox)  # its proxy may have the policy of one that has ended

    def _own_policy(self, sandbox: LocalSandbox) -> Network | None:
        """The last that it was given, if it has ever had egress."""
        spec, network = sandbox.record.spec, self._journal_of(sandbox.name).network()
        if network is None and spec.network != "none" and not spec.network_owner:
            return spec.network
        return network

    async def recover_endpoints(self, sandboxes: Iterable[LocalSandbox]) -> None:
        for sandbox in sandboxes:
            if (interfaces := sandbox.record.interfaces) and sandbox.instance:
                sandbox.endpoints = await self._private_networks.recover(
                    sandbox.ref,
                    sandbox.record.spec,
                    interfaces,
                    sandbox.record.joined,
                    sandbox.instance,
                )
        self._private_networks.publish()
