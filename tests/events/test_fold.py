import typing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from dsec_events.fold import expiry, rewards
from dsec_events.fold.apply import fold
from dsec_events.fold.verdicts import SetAside
from dsec_events.model import events as ev
from dsec_events.model.decoding import UnreadableLog, decode_events
from dsec_events.model.lifecycle import HOLDS_QUOTA, ON_NODE, STARTING, TRANSITIONS, Phase, diagram
from dsec_events.model.spec import GRADES, Quota, Spec
from dsec_events.model.state import Allocated, State
from tests.events.logs import TRANSITION_EVENTS, Log, fold_all, line, move, random_log

ROOT = Path(__file__).parents[2]
WAY = [ev.Resolved, ev.Admitted, ev.Placed, ev.Started, ev.Paused, ev.StopRequested, ev.Stopped]
ONLY_WITH_RECOVER = [
    *((phase, ev.Renewed) for phase in (Phase.ADMITTED, Phase.PLACED)),
    *((phase, ev.Recovering) for phase in Phase if phase in ON_NODE),
]
seeds = st.integers(0, 1 << 32)
some = settings(max_examples=40)


def log_in_phase(phase):
    log = Log()
    (sandbox,) = log.add(ev.Requested("p", "a", Spec(image="i"))).sandboxes
    for kind in WAY[: list(Phase).index(phase)]:
        log.add(move(kind, "a"))
    assert sandbox.phase is phase
    return log, sandbox


@pytest.mark.parametrize("phase", Phase)
def test_every_event_does_what_the_table_says(phase):
    assert set(TRANSITION_EVENTS) == {
        kind
        for kind in typing.get_args(ev.AnyEvent)
        if issubclass(kind, ev.RequestEvent | ev.SandboxEvent)
        and not issubclass(kind, ev.Requested | ev.AnnotationEvent)
    }
    for kind in TRANSITION_EVENTS:
        log, sandbox = log_in_phase(phase)
        before = replace(sandbox)
        verdict = log.add(move(kind, "a"))
        if kind in TRANSITIONS[phase] and (phase, kind) not in ONLY_WITH_RECOVER:
            assert (verdict.set_aside, sandbox.phase) == (None, TRANSITIONS[phase][kind]), kind
        else:
            assert (verdict.set_aside, sandbox) == (SetAside.WRONG_STATE, before), kind


@pytest.mark.parametrize(("phase", "kind"), ONLY_WITH_RECOVER)
def test_the_rest_of_the_table_is_for_a_sandbox_that_recovers(phase, kind):
    log = Log()
    (sandbox,) = log.add(ev.Requested("p", "a", Spec(image="i", recover=True))).sandboxes
    for each in (*WAY[:4], ev.Recovering):
        log.add(move(each, "a"))
    for each in WAY[2 : list(Phase).index(phase)]:
        log.add(move(each, "a", attempt=2))
    assert sandbox.phase is phase
    verdict = log.add(move(kind, "a", attempt=2))
    assert (verdict.set_aside, sandbox.phase) == (None, TRANSITIONS[phase][kind])


def test_the_docs_show_the_table():
    assert f"```mermaid\n{diagram()}\n```" in (ROOT / "docs/architecture.md").read_text()


@some
@given(seeds)
def test_totals_equal_a_recount_the_quota_holds_and_a_sandbox_ends_once(seed):
    state, ends = State(), {}
    for event in random_log(seed):
        verdict = fold(state, event)
        project, held = state.project("p"), Allocated()
        sandboxes = project.sandboxes.values()
        for sandbox in sandboxes:
            held.add(state.request_of(sandbox).spec, sandbox.phase in HOLDS_QUOTA)
            if sandbox.phase is Phase.ENDED or sandbox.serial in ends:
                assert sandbox.end_reason is not None
                ended = replace(sandbox, rewards=None)  # which may still come
                assert ends.setdefault(sandbox.serial, ended) == ended
        assert project.held == held
        assert project.starting == sum(each.phase in STARTING for each in sandboxes)
        assert {s: name for name, node in state.nodes.items() for s in node.sandboxes} == {
            each.serial: each.node for each in sandboxes if each.phase in ON_NODE
        }
        if isinstance(event, ev.Admitted) and verdict.accepted and project.quota.sandboxes:
            assert held.sandboxes <= project.quota.sandboxes
            assert held.millicpus <= project.quota.cpus * 1000


@some
@given(seeds, st.integers(0, 249), st.integers(1, 30))
def test_a_resent_batch_changes_nothing(seed, start, size):
    events = random_log(seed)
    batch = [event for event in events[start : start + size] if event.writer == "w"]
    state, _ = fold_all(events)
    assert all(each.set_aside is SetAside.REPEAT for each in fold_all(batch, state)[1])
    assert state == fold_all(events)[0]


def test_an_id_is_taken_until_its_window_has_passed():
    log, _ = log_in_phase(Phase.ENDED)
    for other, seconds, verdict in ("b", 3600, SetAside.ID_TAKEN), ("c", 1, None):
        log.now += seconds
        log.add(ev.Requested("p", other, Spec(image="i")))
        assert log.add(ev.Requested("p", "a", Spec(image="i"))).set_aside is verdict


def test_only_so_many_ended_requests_are_remembered(monkeypatch):
    monkeypatch.setattr(expiry, "REMEMBER_SANDBOXES", 2)
    log = Log()
    for id in "abcde":
        log.add(ev.Requested("p", id, Spec(image="i")))
        log.add(move(ev.StopRequested, id))
    assert list(log.state.project("p").sandboxes) == ["c", "d", "e"]


def test_an_ended_group_counts_for_all_of_its_members(monkeypatch):
    monkeypatch.setattr(expiry, "REMEMBER_SANDBOXES", 4)
    log = Log()
    for id in "abcde":
        log.add(ev.Requested("p", id, Spec(image="i"), count=3))
        for n in range(3):
            log.add(move(ev.StopRequested, f"{id}-{n}"))
    assert list(log.state.project("p").requests) == ["c", "d", "e"]


def use(log, project, *ids):
    """Request and stop these, and give the verdict on the last request."""
    for id in ids:
        verdict = log.add(ev.Requested(project, id, Spec(image="i")))
        log.add(ev.StopRequested(project, id, "stopped"))
    return verdict.set_aside


@pytest.mark.parametrize(("rules", "repeat"), [(1, None), (2, SetAside.ID_TAKEN)])
def test_a_busy_project_frees_neither_its_own_ids_nor_those_of_others(monkeypatch, rules, repeat):
    monkeypatch.setattr(expiry, "REMEMBER_SANDBOXES", 2)
    log = Log(rules)
    use(log, "quiet", "a")
    use(log, "busy", *"abcdef")
    assert ("a" in log.state.project("quiet").sandboxes) == (rules == 2)
    assert "a" not in log.state.project("busy").sandboxes
    log.now += expiry.REMEMBER_SECONDS
    use(log, "busy", "g")
    assert [use(log, project, "a") for project in ("quiet", "busy")] == [repeat] * 2
    log.now += expiry.PERIOD_SECONDS + 1
    assert use(log, "busy", "h", "b") is None


def test_idle_projects_are_trimmed_and_all_share_one_bound(monkeypatch):
    monkeypatch.setattr(expiry, "SWEEP_SERIALS", 4)
    monkeypatch.setattr(expiry, "REMEMBER_IN_ALL", 10)
    log = Log()
    use(log, "quiet", "a", "b")
    use(log, "busy", *map(str, range(100)))
    quiet, busy = map(log.state.project, ("quiet", "busy"))
    assert (len(quiet.sandboxes), len(busy.sandboxes) <= 12) == (2, True)
    assert {use(log, "busy", str(n)) for n in range(100)} == {SetAside.ID_TAKEN}
    log.now += 2 * expiry.REMEMBER_SECONDS
    use(log, "other", *"abcd")
    assert (quiet.sandboxes, busy.sandboxes, busy.id_hashes) == ({}, {}, {})


def test_what_ended_under_rules_1_is_forgotten_in_time_under_rules_2():
    log = Log(1)
    use(log, "p", "a")
    log.add(ev.RulesAnnounced(2, "the-log"))
    assert use(log, "p", "b", "a") is SetAside.ID_TAKEN
    log.now += expiry.REMEMBER_SECONDS + 1
    assert use(log, "p", "c", "a") is None


@pytest.mark.parametrize(("rules", "second"), [(1, None), (2, SetAside.ID_TAKEN)])
def test_only_a_graders_first_reward_counts(rules, second):
    log = Log(rules)
    use(log, "p", "a")
    graders = [f"g{n}" for n in range(rewards.REWARDS_PER_SANDBOX + 2)]
    assert {log.add(ev.Graded("p", "a", each, 0.0)).set_aside for each in graders} == {None}
    assert {log.add(ev.Graded("p", "a", each, 1.0)).set_aside for each in graders} == {second}


def test_a_late_reward_counts_and_is_not_for_a_later_sandbox_with_the_same_id():
    log = Log()
    use(log, "p", "a")
    log.now += expiry.REMEMBER_SECONDS + 1
    use(log, "p", "b", "a")
    late = log.add(ev.Graded("p", "a", "g", 0.0, serial=1))
    assert (late.set_aside, late.sandboxes) == (None, ())
    assert log.add(ev.Graded("p", "a", "g", 1.0, serial=1)).set_aside is SetAside.ID_TAKEN
    assert log.add(ev.Graded("p", "a", "g", 1.0, serial=3)).accepted
    log.now += rewards.LATE_REWARD_SECONDS + 1
    log.add(ev.Graded("p", "a", "h", 0.0, serial=1))
    assert len(log.state.project("p").late_rewards) == 1


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        (b'{"kind":"teleported"}', "teleported"),
        (line(ev.RoleClaimed("r", 0, v=2)), "version 2 of `role_claimed`"),
        (line(ev.RulesAnnounced(ev.RULES + 1, "log")), f"rules {ev.RULES + 1}"),
    ],
)
def test_a_reader_stops_at_what_it_does_not_know(batch, words):
    with pytest.raises(UnreadableLog, match=f"{words}.*[Uu]pgrade"):
        fold_all(decode_events(batch))


def test_only_an_acknowledgement_counts_for_a_forgotten_sandbox():
    log = Log()
    assert log.add(ev.Acknowledged("p", "long-gone")).accepted
    assert not log.add(ev.Graded("p", "long-gone", "grader", 1.0)).accepted


def grading_past_the_quota():
    """Events that rules 2 accept and rules 1 do not, each followed by one that neither does."""
    grader = Spec(image="i", labels={GRADES: "a"})
    yield ev.QuotaSet("p", Quota(sandboxes=1, stored_mb=1))
    for id, spec in (("a", Spec(image="i")), ("g", grader), ("h", grader)):
        yield from (ev.Requested("p", id, spec), move(ev.Resolved, id), ev.Admitted("p", id))
    for layer in ("first", "second"):
        yield ev.LayerStored("p", layer, 1 << 20, evictable=True)
    yield ev.Graded("p", "forgotten", "g", 1.0, serial=7)
    yield ev.Graded("p", "forgotten", "g", 1.0)


@pytest.mark.parametrize("rules", [1, 2])
def test_grading_has_an_allowance_only_under_the_rules_that_give_one(rules):
    log = Log(rules)
    verdicts = [log.add(event).set_aside for event in grading_past_the_quota()]
    over, unknown = SetAside.OVER_QUOTA, SetAside.UNKNOWN
    refused = {1: [over] * 4 + [unknown] * 2, 2: [over, over, unknown]}[rules]
    assert [*filter(None, verdicts)] == refused
