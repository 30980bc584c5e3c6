import pytest
from msgspec.structs import replace

from dsec_events.errors import Unavailable
from dsec_events.steps import Ending, Remove, Step
from dsec_nodes.sessions.journal import Journal

DONE = Ending(outcome="done", duration=1.0)


def step(number, result=None):
    place = {"project": "p", "sandbox_id": "s", "serial": 1, "node": "n", "started_at": 0.0}
    return Step(**place, step=number, id=f"id{number}", action=Remove(path="/"), result=result)


def test_the_next_agent_finds_the_count_and_what_is_unsettled(tmp_path):
    journal = Journal(tmp_path)
    for each in (step(1), step(2), step(3), step(1, DONE), step(3, DONE)):
        journal.write(each)
    journal.settle("id1")
    journal = Journal(tmp_path)
    assert journal.recover() == [step(2), step(3, DONE)]
    assert (journal.count, journal.find("id1"), journal.find("id4")) == (3, step(1, DONE), None)


def test_a_file_torn_anywhere_gives_the_last_whole_line(tmp_path):
    journal, path = Journal(tmp_path), tmp_path / "id1.open"
    journal.write(step(1))
    intent = path.stat().st_size
    journal.write(step(1, DONE))
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        assert Journal(tmp_path).recover() == ([step(1)] if size >= intent else [])
        journal.write(again := replace(step(1), started_at=2.0))
        assert Journal(tmp_path).recover() == [again]


def test_a_step_that_cannot_be_noted_takes_no_number(tmp_path):
    journal = Journal(tmp_path / "gone")
    with pytest.raises(Unavailable, match="gone"):
        journal.write(step(1))
    assert journal.count == 0
