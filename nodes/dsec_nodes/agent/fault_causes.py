"""Finds how the platform has failed a sandbox, which makes its results void."""

from dsec_nodes.agent.disk_space import DiskSpace
from dsec_nodes.agent.layer_faults import LayerFaults
from dsec_nodes.agent.layer_source import LayerSource
from dsec_nodes.agent.local_sandbox import LocalSandbox
from dsec_nodes.agent.volumes import NodeVolumes


class FaultCauses:
    def __init__(
        self, layer_source: LayerSource, disk_space: DiskSpace, volumes: NodeVolumes
    ) -> None:
        self._layer_source = layer_source
        self._disk_space = disk_space
        self._volumes = volumes
        self._layer_faults: dict[LocalSandbox, LayerFaults] = {}

    def watch(self, sandbox: LocalSandbox, *, recovered: bool) -> None:
        self._layer_faults[sandbox] = LayerFaults(self._layer_source, sandbox, recovered=recovered)

    def forget(self, sandbox: LocalSandbox) -> None:
        self._layer_faults.pop(sandbox, None)

    async def since(self, sandbox: LocalSandbox, since: float) -> str | None:
        """A member's results also depend on the other services of its composition."""
        if cause := await self._own_since(sandbox, since):
            return cause
        for each in sandbox.fellow_members():
            is_other = each is not sandbox and not each.ending
            if is_other and (cause := await self._own_since(each, since)):
                return f"in sandbox {each.ref.id} of its composition, {cause}"
        return None

    async def _own_since(self, sandbox: LocalSandbox, since: float) -> str | None:
        if (layer_faults := self._layer_faults.get(sandbox)) is None:  # it has not started
            return None
        disk_failure = self._disk_space.failure(sandbox.name) or self._volumes.failure(sandbox)
        if cause := disk_failure or await layer_faults.since(since):
            return cause
        # `since` is 0 for a file read that an earlier agent began, which needs no network.
        return sandbox.egress.fault_since(since) if since and sandbox.egress else None
