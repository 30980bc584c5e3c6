"""Works out the calls that list what savepoints changed. A composition's takes several."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from dsec_events.api.savepoint_calls import ReadDiffs
from dsec_events.model.savepoints import Savepoint


class Whose(NamedTuple):
    """The service or the volume of a composition that has some files. Both `None` outside one."""

    service: str | None = None
    volume: str | None = None


Comparison = tuple[Whose, ReadDiffs]


def of_step(found: Iterable[Savepoint]) -> list[Comparison]:
    """Compare each of a step's savepoints with the one before it, or two in a row as one."""
    comparisons: list[Comparison] = []
    for whose, call in (each for savepoint in found for each in _parts(savepoint)):
        for index, (other, earlier) in enumerate(comparisons):
            if (other, earlier.delta) == (whose, call.before):
                comparisons[index] = whose, replace(call, before=earlier.before)
                break
        else:
            comparisons.append((whose, call))
    return _differing(comparisons)


def in_all(found: Iterable[Savepoint], start: Savepoint | None) -> list[Comparison]:
    """Compare the latest savepoint with a composition's `start`, or else with the image."""
    first = {whose: call.delta for whose, call in _parts(start)} if start else {}
    parts = (each for savepoint in found for each in _parts(savepoint))
    return _differing((whose, replace(call, before=first.get(whose))) for whose, call in parts)


def _differing(comparisons: Iterable[Comparison]) -> list[Comparison]:
    return [(whose, call) for whose, call in comparisons if call.before != call.delta]


def _parts(savepoint: Savepoint) -> Iterator[Comparison]:
    if not savepoint.members:
        call = ReadDiffs(id=savepoint.sandbox_id, serial=savepoint.serial)
        yield Whose(), replace(call, before=savepoint.before, delta=savepoint.delta)
    for service, member in sorted(savepoint.members.items()):
        for volume, files in (None, member.files), *sorted(member.volumes.items()):
            call = ReadDiffs(id=member.sandbox_id, serial=member.serial, of_volume=bool(volume))
            whose = Whose(None if volume else service, volume)
            yield whose, replace(call, before=files.before, delta=files.delta)
