"""Learns from copies of a composition what a restart of its services would load and overwrite."""

from dataclasses import replace

from dsec.concurrency import gather
from dsec.grading import edits, rewrites
from dsec.grading.edits import Edits
from dsec.grading.live import LiveServices, Trial
from dsec.grading.postgresql import progress
from dsec.grading.rewrites import Change, Nodes, Rewrite


def edited(live: LiveServices) -> Edits:
    """The files to watch in a copy with the agent's changes."""
    return edits.only(live.unsettled(Trial()), deleted=False)


async def of_copy(live: LiveServices, copy: Nodes) -> Trial:
    loaded = await edits.loaded(edited(live), copy)  # first, as `find` reads files too
    found = await rewrites.find(live.changes, live.layout.members.nodes(), copy)
    databases = [each for each in found if not each.file]
    states = await edits.states_of(copy if databases else {}, {})
    callers = {name for name, state in states.items() if state.was_reached}
    return Trial(
        rewrites=found,
        loaded=loaded,
        callers=frozenset(callers.union(*(each.paths for each in databases))),
        at_stake=[each for each in databases if found[each] is Rewrite.UNDONE],
    )


def deleted(live: LiveServices, trial: Trial) -> Edits:
    """The files to watch in a baseline, as only that has them."""
    return edits.only(live.unsettled(trial), deleted=True)


async def with_baseline(live: LiveServices, trial: Trial, baseline: Nodes) -> Trial:
    """Add whether a start reads the deleted files, and whether the rollout wrote any rows."""

    async def was_written(database: Change) -> bool:
        copies = (baseline, live.layout.members.nodes())
        old, new = await gather(progress(*database.place(each)) for each in copies)
        return not (old and new) or new.last_transaction > old.last_transaction

    loaded = await edits.loaded(deleted(live, trial), baseline)
    at_stake = [each for each in trial.at_stake if await was_written(each)]
    return replace(trial, loaded=loaded | dict(trial.loaded), at_stake=at_stake)
