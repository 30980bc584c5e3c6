import pytest

import dsec


def events_until(watch, last):
    found = []
    while last not in found:
        found += [(each.kind, each.path) for each in watch.read(wait=30)]
    return found


def test_a_watch_reports_each_kind_of_event_and_any_client_reads_on(box, client):
    box.run("mkdir -p /w/old; ln -s w /link")
    with box.watch("/link") as watch:
        assert watch.read() == []
        box.run("cd /w; echo >a; chmod 600 a; mv a \"$(printf 'b\\377')\"; rm b*; touch old/unseen")
        box.write("/w/c", "text")
        assert events_until(watch, ("modified", "c")) == [
            ("added", "a"),
            ("modified", "a"),
            ("attributes", "a"),
            ("moved", "a"),
            ("added", "b\udcff"),
            ("deleted", "b\udcff"),
            ("added", "c"),
            ("modified", "c"),
        ]
        box.run("rm /w/c")
        other = client.get(box.id).get_watch(watch.id)
        assert events_until(other, ("deleted", "c")) == [("deleted", "c")]
    with pytest.raises(dsec.NotFound):
        box.get_watch(watch.id)


def test_a_recursive_watch_follows_new_and_renamed_folders(box):
    box.run("mkdir -p /w/old")
    with box.watch("/w", recursive=True) as watch:
        box.run("cd /w; : >old/a; mkdir -p b/c/d; : >b/c/d/e")
        added = {path for _, path in events_until(watch, ("added", "b/c/d/e"))}
        assert added == {"old/a", "b", "b/c", "b/c/d", "b/c/d/e"}
        box.run("cd /w; mv b new; mv old /outside")
        events_until(watch, ("moved", "old"))
        box.run("rm /outside/a /w/new/c/d/e")
        assert len(events_until(watch, ("deleted", "new/c/d/e"))) == 1


def test_what_cannot_be_watched_or_was_ended_is_an_error(box):
    with pytest.raises(dsec.NotFound):
        box.watch("/absent")
    with pytest.raises(dsec.NotADirectory):
        box.watch("/etc/passwd")
    with box.watch("/tmp") as watch:
        box.run("kill -9 -1")
        with pytest.raises(dsec.FileError, match="ended from inside"):
            watch.read(wait=30)
