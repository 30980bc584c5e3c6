"""What must hold after any fault. Each check returns what it finds amiss."""

import shutil
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import duckdb

import dsec
from dsec_projections import catalog
from tests.cluster import frozen
from tests.faults.burst import PATIENCE
from tests.remains import remains

SETTLE_SECONDS = 90

_SANDBOXES = """
    select s.id, s.node, s.end_reason,
        count(distinct (e.data ->> 'node', e.data ->> 'attempt')) filter (e.kind = 'started') starts
    from sandboxes s join events e using (serial) where s.job = ? group by all
"""
_STEPS = """
    select sandbox_id, steps.id from steps join sandboxes using (serial)
    where job = ? and outcome is not null and steps.error_code is null
"""
_DIGESTS = [
    f"select count(*), md5(string_agg(t::varchar order by t)) from ({rows} where job = ?) t"
    for rows in (
        "select id, serial, node, end_reason, started_at, ended_at from sandboxes",
        "select sequence, index, serial, set_aside from events join sandboxes using (serial)",
        "select serial, step, steps.id, exit_code from steps join sandboxes using (serial)",
    )
]


def audit(deployment, burst, *, lost=(), excused=()):
    """Only the sandboxes of the `lost` nodes may be gone, and only `excused` errors be raised."""
    client, ledger = deployment.client, burst.ledger
    assert not (found := dead_residents(burst, lost)), found
    for node, (sandbox, _) in burst.residents.items():
        if node not in lost:
            burst.retire(sandbox)
    assert not (found := wrong_errors(client, ledger, lost, excused)), found
    assert not (found := wrong_lines(ledger)), found
    assert not (found := _settled(lambda: leaks(deployment))), found
    assert not (found := gaps_in_history(client, ledger, lost)), found
    assert not (found := _settled(lambda: dissenting_projectors(deployment, ledger))), found


def dead_residents(burst, lost=()):
    """A resident lives if the process that it began with still answers."""
    found = []
    for node, (sandbox, process) in burst.residents.items():
        if node in lost:
            if (reason := sandbox.info().end_reason) != "lost":
                found.append(f"the resident of {node} should be lost, and is {reason or 'live'}")
            continue
        try:
            process.write("here\n", close=True)
            if (result := process.wait(PATIENCE)).text != "here\n":
                found.append(f"the process on {node} is dead: {result}")
        except dsec.Error as error:
            found.append(f"the process on {node} is dead: {error}")
    return found


def wrong_errors(client, ledger, lost=(), excused=()):
    """A create that failed has no sandbox to its name, so any loss excuses it."""
    return [
        f"{sandbox}: {error!r}"
        for sandbox, errors in ledger.errors.items()
        for error in errors
        if not isinstance(error, excused)
        and not (
            isinstance(error, dsec.SandboxLost)
            and (client.get(sandbox).info().node in lost if sandbox else lost)
        )
    ]


def wrong_lines(ledger):
    ran = Counter((sandbox, id) for sandbox, ids in ledger.lines.items() for id in ids)
    due = {command for command in ledger.commands if command[0] in ledger.lines}
    return [
        f"{command} ran {ran[command]} times"
        for command in due | ran.keys()
        if ran[command] != 1 or command not in due | ledger.unanswered
    ]


def gaps_in_history(client, ledger, lost=()):
    rows = {row["id"]: row for row in client.sql(_SANDBOXES, [ledger.job])}
    steps = Counter((row["sandbox_id"], row["id"]) for row in client.sql(_STEPS, [ledger.job]))
    found = [f"the create of {id} is missing" for id in ledger.created - rows.keys()]
    for id, row in rows.items():
        if row["starts"] > 1 or (id in ledger.created and not row["starts"]):
            found.append(f"{id} started {row['starts']} times")
        endings = {"stopped"} if id in ledger.stopped else set()
        if row["node"] in lost:
            endings.add("lost")
        if lost and id not in ledger.created:
            endings.add("group_failed")
        if row["end_reason"] not in endings:
            found.append(f"{id} on {row['node']} ended as {row['end_reason']}")
    for step in ledger.commands | ledger.writes:
        if steps[step] != 1:
            found.append(f"the step {step} is there {steps[step]} times")
    return found


def leaks(deployment):
    """All that is held although every sandbox has ended."""
    held = deployment.client.status().held
    found = [f"the quota holds {held}"] if held.sandboxes or held.cpus or held.memory_mb else []
    for host in deployment.hosts:
        if host.node.exists():
            found += [f"{host.name} has {each}" for each in remains(host.node)]
        mounts = Path(f"/proc/{host.namespace.pid}/mounts").read_text().splitlines()
        mounts = [line for line in mounts if f"{host.home}/nodes/" in line]
        found += [f"{host.name} has the mount {line}" for line in mounts[1:]]  # one is the cache
    return found


def dissenting_projectors(deployment, ledger):
    answer = rows_in_the_answer(deployment.client, ledger)
    return [
        f"{host.name} has {stored}, and the answer is {answer}"
        for host in deployment.control
        if (stored := rows_in_the_file(host, ledger)) != answer
    ]


def rows_in_the_answer(client, ledger):
    return [tuple(client.sql(digest, [ledger.job])[0].values()) for digest in _DIGESTS]


def rows_in_the_file(host, ledger):
    """The projector locks it, so this reads a copy."""
    with tempfile.TemporaryDirectory() as copy:
        with frozen(host.pid("projector")):
            for path in host.seen.glob("projection/projection.duckdb*"):
                with suppress(FileNotFoundError, IsADirectoryError):
                    shutil.copy(path, copy)
        with duckdb.connect(f"{copy}/projection.duckdb") as database:
            database.execute(";".join(catalog.VIEWS.values()))
            return [database.execute(digest, [ledger.job]).fetchone() for digest in _DIGESTS]


def _settled(check):
    """What the check still finds when the system has had its time."""
    give_up = time.monotonic() + SETTLE_SECONDS
    while (found := check()) and time.monotonic() < give_up:
        time.sleep(0.5)
    return found
