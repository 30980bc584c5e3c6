"""The `.sql` files: the stored tables, and the views that users query."""

import re
from importlib import resources

_FILES = resources.files(__package__)

SCHEMA = _FILES.joinpath("schema.sql").read_text()
TABLES = (
    *("events", "requests", "sandboxes", "steps", "savepoints", "rewards", "guards"),
    *("nodes", "capacity", "image_loads", "takeovers"),
)
"""The tables whose rows belong to projects."""
FROM_NODES = ("steps", "savepoints", "takeovers")
"""The tables of the stream `TRAJECTORIES`."""
VIEWS = {
    name: _FILES.joinpath("views", f"{name}.sql").read_text()
    for name in (
        *("events", "steps", "commands", "guards", "rewards", "test_results", "notes"),
        *("sandboxes", "usage", "networks", "network_members", "volumes", "mounts"),
        *("nodes", "capacity", "image_loads", "savepoints", "file_changes", "forks", "lineage"),
    )
}
"""Each view's SQL, in dependency order."""


def tables_behind(query: str) -> list[str]:
    """The tables that a query may read, found from the view names in its text."""
    text = query.lower()
    read = {name for name in VIEWS if name in text}
    for name, definition in reversed(VIEWS.items()):
        if name in read:
            read.update(re.findall(r"(?:FROM|JOIN) (?:main\.)?([\w.]+)", definition))
    text += " ".join(read)
    return [table for table in TABLES if f"stored.{table}" in text]
