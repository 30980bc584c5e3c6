"""Builds the `SandboxInfo` that clients get, from the present state or a past one."""

from dsec_events.api.control_calls import SandboxInfo
from dsec_events.model.lifecycle import STARTING
from dsec_events.model.state import Sandbox, State


def describe(state: State, sandbox: Sandbox) -> SandboxInfo:
    request = state.request_of(sandbox)
    spec = request.spec
    return SandboxInfo(
        id=sandbox.id,
        state=sandbox.phase.value,
        node=sandbox.node,
        image=spec.image,
        layers=spec.layers,
        backend=spec.backend,
        cpus=spec.cpus,
        memory_mb=spec.memory_mb,
        disk_mb=spec.disk_mb,
        pids=spec.pids,
        qos=spec.qos,
        network=spec.network,
        job=spec.job,
        labels=spec.labels,
        requested_at=request.requested_at,
        started_at=sandbox.started_at,
        deadline=sandbox.deadline,
        ended_at=sandbox.ended_at,
        waiting=request.waiting if sandbox.phase in STARTING else None,
        pause_reason=sandbox.pause_reason,
        retained_until=sandbox.retained_until,
        end_reason=sandbox.end_reason,
        problem=sandbox.problem,
        composition=spec.member.composition if spec.member else None,
        service=spec.member.service if spec.member else None,
        vmm=sandbox.vmm,
        disk_limit_mb=sandbox.disk_limit_mb,
        main=sandbox.main,
        addresses=sandbox.current_addresses,
        recoveries=sandbox.recoveries,
        annotations=spec.annotations or {},
    )
