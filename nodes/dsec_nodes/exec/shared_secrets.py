"""Has each member of a composition mask the secrets of all, as they can reach each other's.

Each member's journal has all that it has been told. So a secret stays masked, under the same name
and origin, after its own member has ended and after the agent has restarted.
"""

from dsec_events.masking.masks import OF_LAYER, shared_name
from dsec_events.masking.shared import new_place, untagged
from dsec_nodes.exec.context import SessionContext


class SharedSecrets:
    """Passes secrets on among the members of a node's compositions."""

    def __init__(self) -> None:
        self._members: dict[tuple[str, str], list[SessionContext]] = {}

    def join(self, context: SessionContext) -> None:
        if key := _key_of(context):
            self._members.setdefault(key, []).append(context)
            context.share_secrets = lambda: self._share(self._members.get(key, []))
            try:
                context.share_secrets()
            except BaseException:
                self.leave(context)
                raise

    def leave(self, context: SessionContext) -> None:
        if key := _key_of(context):
            self._members[key].remove(context)
            if not self._members[key]:
                del self._members[key]

    @staticmethod
    def _share(members: list[SessionContext]) -> None:
        lists = (each.secrets.shared for each in members if each.secrets)
        places = [*dict.fromkeys(place for each in lists for place in each)]
        known = {(_plain(name), value) for name, value, _ in places}
        for name, value in (secret for member in members for secret in _offered(member)):
            if (_plain(name), value) not in known:
                known.add((_plain(name), value))
                places.append(new_place(name, value, places))
        for member in members if places else ():
            member.require_secrets().add_shared(places)


def _key_of(context: SessionContext) -> tuple[str, str] | None:
    member = context.spec.member
    return (context.sandbox.project, member.networks_of) if member else None


def _offered(context: SessionContext) -> list[tuple[str, bytes]]:
    """A guest offers none, or its host's savepoints would ask for a grader's secrets."""
    member, secrets = context.spec.member, context.secrets
    if not member or member.guest_of or secrets is None:
        return []
    return [(shared_name(member.service, name), value) for name, value, _ in secrets.own_places()]


def _plain(name: str) -> str:
    """Without its service. One that several services have is listed once."""
    return OF_LAYER * name.startswith(OF_LAYER) + untagged(name).rpartition(".")[2]
