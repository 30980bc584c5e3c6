"""Orders the creation of a composition's sandboxes.

A member's main process waits for those that it depends on. Its sandbox waits for theirs too, so
that they get the CPUs first, and is created while their processes start. One that joins
another's network namespace waits until that exists.
"""

import asyncio

from dsec_nodes.agent.local_sandbox import LocalSandbox


class StartOrder:
    def __init__(self) -> None:
        self._waiting: dict[LocalSandbox, asyncio.Event] = {}

    async def wait_for_turn(self, sandbox: LocalSandbox) -> None:
        """Return once a sandbox may be created, or is ending."""
        while not sandbox.ending and _has_to_wait(sandbox):
            changed = self._waiting[sandbox] = asyncio.Event()
            await changed.wait()

    def notify(self, sandbox: LocalSandbox) -> None:
        """Call this when a sandbox has been created, or begins to end."""
        for each in sandbox.with_peers:
            if changed := self._waiting.pop(each, None):
                changed.set()


def _has_to_wait(sandbox: LocalSandbox) -> bool:
    spec, owner = sandbox.record.spec, sandbox.network_owner
    # The owner of a network namespace never waits, as it may depend on those that wait for it.
    if not (member := spec.member) or (spec.network_of and not spec.network_owner):
        return False
    if spec.network_owner and (owner is None or owner.session is None):
        return True
    dependencies = filter(None, map(sandbox.fellow_member, member.depends_on))
    return any(each.session is None for each in dependencies)
