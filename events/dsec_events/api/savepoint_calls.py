"""The calls about savepoints.

A client first finds the record of a step's savepoint, at the sandbox's node or, once the sandbox
has ended, at the projector. It then has the image service read the deltas that the record names.
"""

from typing import Annotated

from msgspec import Meta, Struct

from dsec_events.api.control_calls import Call, Offset
from dsec_events.api.node_calls import NodeCall, StepCall
from dsec_events.model.network import Network
from dsec_events.model.savepoints import ChangeKind, Savepoint
from dsec_events.model.spec import Digest, Id

StepNumber = Annotated[int, Meta(ge=0, le=1 << 53)]
"""0 stands for the sandbox's start."""


class FindSavepoints(NodeCall, frozen=True, kw_only=True):
    """Ask for a step's savepoints or, with no `step`, the latest. Answered with `Savepoints`."""

    verb = "savepoints"
    step: StepNumber | None = None


class ReadSavepoints(Call, frozen=True, kw_only=True):
    """`dsec.query.savepoints`: as `FindSavepoints`, from the history."""

    id: Id
    step: StepNumber | None = None
    max_serial: Offset | None = None
    """Pass over later sandboxes that have taken the id."""


class Savepoints(Struct, frozen=True):
    savepoints: list[Savepoint]
    """Oldest first, and without their `changes`."""
    first_network: Network = "none"
    """From a node: the policy that the sandbox was created with."""


class FindHeldSecrets(NodeCall, frozen=True, kw_only=True):
    """Ask for the values that a fork from a delta has in its files and shells, and no others.

    Answered with `HeldSecrets`.
    """

    verb = "held_secrets"
    delta: Digest
    of_volume: bool = False


class HeldSecrets(Struct, frozen=True):
    secrets: dict[str, str]


class Rewind(StepCall, frozen=True, kw_only=True):
    """End all processes, and put the files and shells back as they were after the step `to`."""

    verb = "rewind"
    to: StepNumber


class DeltaCall(Call, frozen=True, kw_only=True):
    """The base of calls that read a sandbox's deltas. The fields are a `Savepoint`'s."""

    id: Id
    serial: Offset
    of_volume: bool = False
    """The deltas have a volume of its composition, and not its own files."""


class BuildLayer(DeltaCall, frozen=True, kw_only=True):
    """`dsec.image.from_savepoint`: answered with `SavepointLayer`."""

    delta: Digest
    evictable: bool = False
    """The layer is for a grade, and may go after it. It has no shells."""
    secrets: tuple[tuple[str, str], ...] = ()
    """The names and values to put back where the savepoint has them masked."""
    service: str | None = None
    """For a composition's member: its service, so that `secrets` may have `SERVICE.NAME`."""
    member_layers: tuple[tuple[str, tuple[Digest, ...]], ...] = ()
    """In a composition: each service's layers, and then its volumes', for the secrets in them."""
    needs_all_secrets: bool = False
    """Count as `missing` those that no file holds too, so that the workload has no say in that."""


class SavepointLayer(Struct, frozen=True):
    layer: str | None
    """What goes on top of the sandbox's layers. `None` if no file differs from them."""
    shells: dict[str, str]
    """The `shells` of a `create` that is to have the sandbox's persistent shells."""
    missing: tuple[str, ...] = ()
    """If there are any, nothing was made: send the call again with these `secrets`."""


class ReadDiffs(DeltaCall, frozen=True, kw_only=True):
    """`dsec.image.diff`: answered with `FileDiffs`. `None` is the sandbox's image."""

    before: Digest | None = None
    delta: Digest | None = None
    skip: Offset = 0
    """How many changes the earlier pages had."""


class FileDiff(Struct, frozen=True):
    """One path that a step, or several, changed."""

    path: str
    kind: ChangeKind
    """`added`, `modified` or `deleted`."""
    size: int
    """The bytes that it has afterwards."""
    diff: str | None
    """A unified diff, which is empty if no line changed. `None` unless it is a text file."""
    mode: Annotated[int, Meta(ge=0, lt=1 << 16)] = 0
    """Its type and permissions afterwards, as in `st_mode`."""
    digest: str | None = None
    """Equal for equal data or link targets. `None` for a folder, or for data of the image."""
    service: str | None = None
    """In a composition: the service whose own file it is."""
    volume: str | None = None
    """In a composition: the volume that has the file. `path` then starts at the volume's root."""


class FileDiffs(Struct, frozen=True):
    changes: list[FileDiff]
    more: bool


class ReserveSpace(Struct, frozen=True):
    """A node asks that a sandbox's savepoints may take `size` bytes in all. Answered with `{}`."""

    project: str
    id: Id
    serial: Offset
    size: Offset
