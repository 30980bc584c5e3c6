"""Files and output as streams: chunks, archives, trees, and the order of stdout and stderr."""

import io
import random
import tarfile
import time

import pytest

import dsec


def test_a_file_goes_in_and_out_in_chunks(box):
    data = random.Random(1).randbytes(3_000_000)
    box.write("/large", (data[at : at + 700_000] for at in range(0, len(data), 700_000)))
    box.write("/empty", iter(()))
    assert b"".join(box.read_chunks("/large")) == data
    assert list(box.read_chunks("/empty")) == []

    def failing():
        yield data
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        box.write("/empty", failing())
    assert box.read("/empty") == b""


def test_an_archive_keeps_owners_modes_times_and_links(box):
    box.run(
        "mkdir -p /a/d /b; cd /a; echo x >f; ln f hard; ln -s f soft; mkfifo pipe; "
        "chown -h 7:8 . d f soft pipe; chmod 4751 f; chmod 500 d; chmod 770 ."
    )
    box.write_archive("/b", list(box.read_archive("/a")))
    show = "stat -c '%n %F %a %u:%g %h %y' . *"
    assert box.run(show, cwd="/b").text == box.run(show, cwd="/a").text
    with tarfile.open(fileobj=io.BytesIO(b"".join(box.read_archive("/b")))) as archive:
        assert archive.getnames() == [".", "./d", "./f", "./hard", "./pipe", "./soft"]


def test_a_tree_shows_a_change_that_keeps_the_size_and_the_time(box):
    write = "mkdir -p /t/d; echo {} >/t/d/f; touch -d '2020-01-01 00:00:00' /t/d/f"
    box.run(write.format(1))
    before = box.tree("/t")
    box.run(write.format(2))
    after = box.tree("/t")
    assert [each.name for each in after] == ["", "d", "d/f"]
    assert after[2].modified_at == before[2].modified_at
    assert after[2].changed_at > before[2].changed_at
    assert [each.name for each in box.tree("/t/d/f")] == [""]


def test_output_keeps_its_order_and_its_times_for_a_late_reader(box):
    began = time.time()
    process = box.start("for n in 1 2; do echo e$n >&2; read x; echo o$n; read x; done")
    assert box.run(f"kill -0 {process.pid()}").exit_code == 0
    for count in range(1, 5):
        while sum(process.output_sizes()) < 3 * count:
            pass
        if count == 4:
            live = list(process.timed_output(follow=False))
        process.write("\n")
    process.wait()
    assert list(process.timed_output()) == live
    assert [each.data for each in live] == [b"e1\n", b"o1\n", b"e2\n", b"o2\n"]
    times = [each.written_at for each in live]
    assert times == sorted(times)
    assert began - 5 < times[0] < time.time() + 5
    assert process.pid() is None


def test_a_main_process_waits_for_a_reader_that_holds_it(create):
    script = "echo ready; read x; head -c 9000000 /dev/zero"
    box = create(command=script, stdin_open=True, max_log_bytes=4 << 20)
    main = box.process("main")
    chunks = main.timed_output(hold=True)
    assert next(chunks).data == b"ready\n"
    main.write("\n")
    with pytest.raises(TimeoutError):
        main.wait(0.1)
    assert sum(len(each.data) for each in chunks) == 9_000_000
    assert sum(len(each.data) for each in box.logs()) == 4 << 20


def test_an_archive_that_leads_outside_is_refused(box):
    header = tarfile.TarInfo("a/../../b").tobuf()
    with pytest.raises(dsec.InvalidRequest, match=r"has `\.\.`"):
        box.write_archive("/tmp", [header])


@pytest.mark.slow
def test_output_is_whole_when_its_marks_are_thinned_out(box):
    script = "for n in $(seq 1500); do echo $n; usleep 20; echo $n >&2; usleep 20; done"
    process = box.start(script)
    assert process.exit_code() == 0
    chunks, lines = list(process.timed_output()), "".join(f"{n + 1}\n" for n in range(1500))
    for source in "stdout", "stderr":
        assert b"".join(each.data for each in chunks if each.source == source) == lines.encode()
    assert 100 < len(chunks) < 3000
