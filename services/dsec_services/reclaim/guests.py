"""Finds the guests whose hosts have ended."""

from dsec_events.model.state import Request, Sandbox, State


class Guests:
    def __init__(self, state: State) -> None:
        self._state = state
        self._members: dict[tuple[str, str], dict[str, Sandbox]] = {}
        """By project and host, its guests' members that are not ending. None is empty."""

    def orphaned_by(self, request: Request) -> list[Sandbox]:
        """Follow a change of a host's or a guest's member, and return those who have no host."""
        member, (sandbox,) = request.spec.member, request.sandboxes
        assert member
        key = request.project, member.networks_of
        guests = self._members.pop(key, {})
        if member.guest_of and sandbox.end_reason is None:
            guests[sandbox.id] = sandbox
        else:
            guests.pop(sandbox.id, None)
        host = self._state.project(request.project).compositions.get(member.networks_of, {})
        if guests and any(each.sandboxes[0].end_reason is None for each in host.values()):
            self._members[key] = guests
            return []
        return [*guests.values()]
