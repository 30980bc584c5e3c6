"""Fits the members of a guest composition into the places of its host's."""

from msgspec import UNSET
from msgspec.structs import replace

from dsec_events.api.control_calls import Create
from dsec_events.model.errors import InvalidRequest, NotFound
from dsec_events.model.state import Project, Request


def in_place(project: Project, host: str, guest: Create) -> Create:
    """Give a guest's member the networks of the one that it replaces, or its network namespace."""
    member, originals = guest.member, project.compositions.get(host, {})
    assert member
    if not originals:
        raise NotFound(f"there is no composition {host} to be the guest of")
    if any(each.spec.member and each.spec.member.guest_of for each in originals.values()):
        raise InvalidRequest(f"composition {host} is a guest, and cannot have one")
    for name in (member.service, guest.network_of or member.service):
        if name not in originals:
            raise InvalidRequest(f"composition {host} has no service {name} for its guest")
    original = originals[member.service].spec
    owner = guest.network_of or original.network_of
    live = [each for name, each in originals.items() if name not in member.replaces]
    joins_host = bool(owner) and (
        owner not in member.replaces or any(_shares(each, owner) for each in live)
    )
    has_own = not joins_host and owner in (UNSET, member.service)
    return replace(
        guest,
        member=replace(member, joins_host=joins_host),
        network_of=owner,
        networks=original.networks if has_own else UNSET,
    )


def _shares(member: Request, owner: object) -> bool:
    return member.ended_at is None and member.spec.network_of == owner
