from concurrent.futures import ThreadPoolExecutor

from tests.cluster import until
from tests.contract.probes import when


def state(box):
    return box.info().state


def test_five_rounds_of_append_pause_resume(box):
    for number in range(5):
        box.run(f"echo {number} >>/lines")
        box.pause()
        assert state(box) == "paused"
        box.resume()
        assert state(box) == "running"
    assert box.read("/lines") == b"0\n1\n2\n3\n4\n"


def test_commands_and_file_calls_wake_it(box):
    for call in (
        lambda: box.run("true"),
        lambda: box.write("/f", "x"),
        lambda: box.read("/f"),
        lambda: box.list("/"),
    ):
        box.pause()
        call()
        until(lambda: state(box) == "running")


def test_asking_after_a_step_does_not_wake_it(box):
    first = box.run("echo $RANDOM$$", id="once")
    process = box.start(f"echo one; {when('/go')}; echo two")
    assert next(process.stream()) == b"one\n"
    box.pause()
    assert box.run("echo $RANDOM$$", id="once").stdout == first.stdout
    assert next(process.stream()) == b"one\n"
    assert process.poll() is None
    box.renew(600)  # through the log, behind any report of a wake
    assert state(box) == "paused"
    box.write("/go", "")
    assert b"".join(process.stream()) == b"one\ntwo\n"


def test_a_paused_sandbox_stands_still_and_keeps_its_shell_and_terminal(box, create):
    shell = box.shell()
    shell.run("cd /tmp; kept=yes")
    terminal = box.start("read line; echo got $line", tty=True)
    sleeper = box.start("sleep 0.5")
    box.pause()
    create().run("sleep 1")
    assert sleeper.poll() is None
    assert shell.run("echo $kept $PWD").stdout == b"yes /tmp\n"
    terminal.write("this\n")
    assert b"got this" in terminal.wait().stdout
    assert sleeper.wait().exit_code == 0


def test_commands_that_race_with_pauses_each_run_once(box):
    def lifecycle():
        for _ in range(10):
            box.pause()
            box.resume()

    with ThreadPoolExecutor() as threads:
        racers = [threads.submit(lifecycle) for _ in range(2)]
        for number in range(30):
            assert box.run(f"echo {number} >>/lines").exit_code == 0
        for racer in racers:
            racer.result()
    assert box.read("/lines").split() == [b"%d" % number for number in range(30)]
    box.pause()
    assert box.stop().state == "ended"


def test_time_paused_on_purpose_is_not_idle_time(create):
    held = create(idle_timeout=1.5)
    held.pause()
    control = create(idle_timeout=2)
    until(lambda: state(control) == "ended")
    assert state(held) == "paused"
    held.resume()
    until(lambda: state(held) == "ended")
