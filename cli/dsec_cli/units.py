"""Amounts for people to read. The end of a column's name says what it measures."""

from collections.abc import Callable

_Scale = tuple[tuple[float, str], ...]

_TIME: _Scale = ((1e-3, "ms"), (1, "s"), (60, "min"), (3600, "h"), (86400, "d"))
_CPU_TIME: _Scale = ((1, "CPU-s"), (3600, "CPU-h"))
_MEMORY: _Scale = ((1, "MiB"), (1 << 10, "GiB"), (1 << 20, "TiB"))
_MEMORY_TIME: _Scale = ((1 << 10, "GiB-s"), (3600 << 10, "GiB-h"), (3600 << 20, "TiB-h"))


def _number(value: float) -> str:
    """Three digits, or all those before the point."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{round(value, 3):.3g}"


def _scaled(scale: _Scale) -> Callable[[float], str]:
    def show(value: float) -> str:
        size, unit = max((each for each in scale if each[0] <= abs(value)), default=scale[0])
        return f"{_number(value / size)} {unit}"

    return show


def _percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


_UNITS: tuple[tuple[str, str, Callable[[float], str]], ...] = (
    ("_cpu_seconds", "_cpu", _scaled(_CPU_TIME)),
    ("_mb_seconds", "", _scaled(_MEMORY_TIME)),
    ("_seconds", "", _scaled(_TIME)),
    ("_mb", "", _scaled(_MEMORY)),
    ("_share", "_%", _percent),
    ("_ratio", "", "{:.2f}x".format),
    ("", "", _number),
)
"""An ending, what a heading keeps of it, and how to show a value. The first that fits counts."""


def heading(column: str) -> str:
    ending, kept, _ = next(each for each in _UNITS if column.endswith(each[0]))
    return (column.removesuffix(ending) + kept).replace("_", " ").upper()


def amount(column: str, value: float) -> str:
    return next(show for ending, _, show in _UNITS if column.endswith(ending))(value)
