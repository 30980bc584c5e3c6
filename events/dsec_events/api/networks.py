"""The calls about private networks, and their replies."""

from msgspec import Struct, field

from dsec_events.api.control_calls import Call
from dsec_events.model.private_networks import Attachment, NetworkName, Text, validate_networks
from dsec_events.model.spec import Id, Labels


class NetworkRef(Call, frozen=True, kw_only=True):
    """`dsec.network.get`: answered with `NetworkInfo`."""

    name: NetworkName


class CreateNetwork(NetworkRef, frozen=True, kw_only=True):
    """`dsec.network.create`: answered with `NetworkInfo`. With an `id`, a retry is safe."""

    subnet: Text | None = None
    labels: Labels = field(default_factory=dict)
    id: Id | None = None

    def __post_init__(self) -> None:
        validate_networks({self.name: Attachment(subnet=self.subnet)}, 1)


class RemoveNetwork(NetworkRef, frozen=True, kw_only=True):
    """`dsec.network.remove`: answered with `{}`."""

    id: Id | None = None
    """If given, only this network is removed, and it is no error if it is gone. A retry is safe."""


class NetworkInfo(Struct, frozen=True, kw_only=True):
    """A private network. One that exists only by its members has no id, subnet or time."""

    name: str
    id: str | None = None
    subnet: str | None = None
    labels: dict[str, str] = {}
    created_at: float | None = None
    nodes: tuple[str, ...] = ()
    """Where its members are."""
    members: dict[str, str | None] = {}
    """Each sandbox with its address, which it gets as it starts."""


class NetworkList(Struct, frozen=True):
    """The answer to `dsec.network.list`."""

    networks: list[NetworkInfo]
