"""The order in which a node creates a composition's sandboxes."""

import asyncio

from dsec_events.api.assignments import AttemptRef
from dsec_events.model.spec import Image, Membership, Spec
from dsec_nodes.agent.local_sandbox import LocalSandbox, SandboxRecord
from dsec_nodes.agent.peers import PeerIndex
from dsec_nodes.agent.start_order import StartOrder


class Node:
    def __init__(self):
        self.order, self.peers, self.turns = StartOrder(), PeerIndex(), {}

    def assign(self, service, *dependencies, **options):
        needed = dict.fromkeys(dependencies, "started")
        member = Membership(composition="app", service=service, size=9, depends_on=needed)
        spec = Spec(image="any", member=member, **options)
        ref = AttemptRef("project", service, len(self.turns), 1)
        sandbox = LocalSandbox(SandboxRecord(ref, spec, Image(layers=())))
        sandbox.groups = self.peers.add(sandbox, ref.project, spec.shared())
        self.turns[service] = asyncio.create_task(self.order.wait_for_turn(sandbox))
        return sandbox

    def create(self, sandbox):
        sandbox.session = object()
        self.order.notify(sandbox)

    def end(self, sandbox):
        sandbox.ending = True
        self.order.notify(sandbox)

    async def waiting(self):
        await asyncio.sleep(0)
        return {service for service, turn in self.turns.items() if not turn.done()}


async def test_a_member_waits_only_for_dependencies_that_are_being_created():
    node = Node()
    node.assign("agent", "web")
    web, db = node.assign("web", "db", "refused"), node.assign("db")
    stopped = node.assign("stopped", "web")
    assert await node.waiting() == {"agent", "web", "stopped"}
    node.end(stopped)
    node.create(db)
    assert await node.waiting() == {"agent"}
    node.end(web)
    assert await node.waiting() == set()
