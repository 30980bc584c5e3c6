"""Logs to fold: written step by step, or drawn from a seed."""

import random

from dsec_events.api import wire
from dsec_events.fold.apply import fold
from dsec_events.model import events as ev
from dsec_events.model.errors import Problem
from dsec_events.model.lifecycle import TRANSITIONS
from dsec_events.model.main_process import MainStatus
from dsec_events.model.spec import Capacity, Image, Quota, Spec, Usage
from dsec_events.model.state import State

IMAGE = Image(layers=("sha256:" + "a" * 64,))
CAPACITY = Capacity(backends=("container",), cpus=8, memory_mb=4096, disk_mb=20480, sandboxes=9)
PROBLEM = Problem("unavailable", "it went wrong")
TRANSITION_EVENTS = sorted({kind for moves in TRANSITIONS.values() for kind in moves}, key=str)


def move(kind, id, node="n", attempt=1, deadline=None):
    """An event of this kind about `id`."""
    details = {
        ev.Resolved: [IMAGE],
        ev.Delayed: ["full"],
        ev.Rejected: [PROBLEM],
        ev.Placed: [node, attempt],
        ev.Renewed: [60.0],
        ev.PauseRequested: ["requested"],
        ev.ResumeRequested: ["requested"],
        ev.Paused: [node, attempt, 2, 100.0, 1.0],
        ev.Resumed: [node, attempt, 2, "call"],
        ev.StopRequested: ["stopped", None, deadline],
        ev.Started: [node, attempt],
        ev.Refused: [node, attempt, "full"],
        ev.Failed: [node, attempt, PROBLEM],
        ev.MainChanged: [node, attempt, MainStatus(state="running", ready=True)],
        ev.MainFailed: [node, attempt, PROBLEM, Usage(1.5, 10.0)],
        ev.NetworkJoined: [node, attempt, "net", "10.0.0.2", ("a",)],
        ev.NetworkLeft: [node, attempt, "net"],
        ev.Stopped: [node, attempt, Usage(1.5, 10.0)],
        ev.Lost: [node, attempt, "its init died"],
        ev.Recovering: [node, attempt, "its node was silent"],
    }
    return kind("p", id, *details.get(kind, []))


def line(event):
    return wire.encode(event) + b"\n"


def fold_all(events, state=None):
    state = state or State()
    return state, [fold(state, event) for event in events]


class Log:
    def __init__(self, rules=ev.RULES):
        self.state, self.events, self.now = State(), [], 1000.0
        self.add(ev.RulesAnnounced(rules, "the-log"))
        self.add(ev.RoleClaimed("test", 0))
        self.add(ev.NodeJoined("n", CAPACITY), writer="n")
        self.add(ev.LayerStored("p", IMAGE.layers[0], 4096))

    def add(self, event, writer="w"):
        event.at, event.writer, event.n = self.now, writer, len(self.events) + 1
        self.events.append(event)
        return fold(self.state, event)


def random_log(seed, length=250):
    """Mostly what could come next, so that sandboxes get far, and among it anything at all."""
    rng, log = random.Random(seed), Log()
    while len(log.events) < length:
        log.now += rng.choice([0, 1, 1, 200])
        id, node = rng.choice(["a", "b", "c", "d", "a-0"]), rng.choice("nnnm")
        live = [s for s in log.state.project("p").sandboxes.values() if s.phase != "ended"]
        if live and rng.random() < 0.6:
            sandbox = rng.choice(live)
            usual = list(TRANSITIONS[sandbox.phase])
            kind = rng.choice(
                [usual[0], usual[0], rng.choice(usual), rng.choice(TRANSITION_EVENTS)]
            )
            event = move(
                kind,
                sandbox.request if issubclass(kind, ev.RequestEvent) else sandbox.id,
                sandbox.node or node,
                sandbox.attempt + (kind is ev.Placed) - (rng.random() < 0.1),
                rng.choice([None, sandbox.deadline, 1.0]),
            )
        else:
            cpus = rng.choice([0.1, 1.0])
            spec = Spec(image="i", cpus=cpus, lifetime=9.0, job="j", recover=id in "ab")
            lease = log.state.project("p").leases.get("j")
            renewed_at = lease and lease.renewed_at
            child = rng.choice(["q", "r"])
            event = rng.choice(
                [
                    *[ev.Requested("p", id, spec, rng.choice([None, 2]))] * 8,
                    move(rng.choice(TRANSITION_EVENTS), id, node),
                    ev.QuotaSet("p", Quota(sandboxes=rng.randint(1, 5), cpus=3.0)),
                    ev.ProjectCreated(child, "p", child, Quota(sandboxes=2), "a hash"),
                    ev.ProjectRemoved(child),
                    ev.CredentialIssued("p", node, "a hash"),
                    ev.CredentialRevoked("p", node),
                    ev.LayerStored(child, "a layer", 1),
                    ev.NodeJoined(node, CAPACITY),
                    ev.NodeLost(node, rng.randint(1, 3)),
                    ev.NodeMetered(node, 30.0, 0.5, 100.0, 2.0, 1.0, 1.0, 1024.0),
                    ev.Metered(
                        "p", node, tuple((s.serial, 1.0, 9.0, 50.0, 2.0, 1.0) for s in live)
                    ),
                    ev.LayerLoaded(rng.choice(["p", None]), node, "a", 9, 1, 0.1, 5, 1, 0.1),
                    ev.ImageTagged("p", "i", IMAGE),
                    *[ev.LayerStored("p", IMAGE.layers[0], 4096, "key")] * 2,
                    ev.LayersDropped("p", IMAGE.layers, log.now),
                    ev.ImageUntagged("p", "i"),
                    ev.Blocked("p", id, node, "network", "example.org:443"),
                    ev.Graded("p", id, "grader", 1.0, serial=rng.choice([None, 1])),
                    ev.Acknowledged("p", id),
                    *[ev.LeaseRenewed("p", "j", 30.0)] * 2,
                    ev.LeaseReleased("p", "j"),
                    ev.LeaseLapsed("p", "j", renewed_at or 1.0),
                    ev.PauseRequested("p", id, rng.choice(["idle", "lease"]), None, renewed_at),
                    ev.RoleClaimed("other", rng.randint(0, 2)),
                    ev.RulesAnnounced(1, "another-log"),
                ]
            )
        fresh = isinstance(event, ev.NodeJoined | ev.RoleClaimed) or rng.random() < 0.02
        log.add(event, writer=f"w{len(log.events)}" if fresh else "w")
    return log.events
