"""The data behind the pages. A panel is a function of a `View`, and its reply has a size limit."""

from collections.abc import Awaitable, Callable, Mapping

from dsec_cli.dashboard.panels import (
    changes,
    comparison,
    contents,
    forks,
    listing,
    overview,
    rollout,
    steps,
)
from dsec_cli.dashboard.panels.view import View
from dsec_cli.dashboard.source import Source

PANELS: Mapping[str, Callable[[Source, View], Awaitable[object]]] = {
    panel.__name__: panel
    for panel in (
        *(overview.status, overview.totals, overview.capacity, overview.activity, overview.jobs),
        *(listing.sandboxes, listing.tasks),
        *(rollout.sandbox, forks.forks, steps.steps, comparison.comparison),
        *(contents.step, contents.part, changes.diff),
    )
}
