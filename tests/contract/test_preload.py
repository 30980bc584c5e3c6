"""`preload`: a call from a warm interpreter, compared with the same call from a cold one."""

import platform
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import dsec
from dsec_events.api.wire import new_id
from dsec_nodes.function.preload.checkpoints import ROTATION
from tests.contract.test_functions import LITTER, LOOK
from tests.parity.sources import python_package

MODULES = ["colorsys", "decimal", "random", "threading", "typing"]
PACKAGES = "/usr/lib/python3/dist-packages"
IS_WARM = "import sys; print('colorsys' in sys.modules)"
WARM = f"{platform.machine() == 'x86_64'}\n"

PROGRAMS = {
    "identity": """
import os, sys
print(sys.argv, sys.orig_argv, sys.path, sys.flags, sys.executable, os.getcwd(), dict(os.environ))
print({k: type(v) if k == "__loader__" else v for k, v in vars().items() if k != "__spec__"})
print(os.getuid(), os.getgroups(), os.getpid(), os.getppid(), os.listdir("/proc/self/fd"))
for name in ("cmdline", "environ", "comm", "limits"):
    print(open(f"/proc/self/{name}").read())
kept = ("Sig", "Cap", "Seccomp", "NoNewPrivs", "Umask", "Threads")
print([line for line in open("/proc/self/status") if line.startswith(kept) and "SigQ" not in line])
for stream in (sys.stdin, sys.stdout, sys.stderr):
    print(stream, stream.seekable(), stream.line_buffering, stream.errors)
print(repr(sys.stdin.read()))
""",
    "exit code": "import sys; print('a'); sys.exit(3)",
    "exit message": "raise SystemExit('why')",
    "traceback": "def f():\n    1 / 0\nprint('a')\ntry:\n    f()\nfinally:\n    [][0]",
    "own hook": "import sys, traceback\nsys.excepthook = traceback.print_exception\n{}[0]",
    "syntax error": "print(1",
    "interrupt": "import signal; signal.raise_signal(signal.SIGINT)",
    "abort": "import os; os.abort()",
    "exit order": """
import atexit, threading, time
class Last:
    def __del__(self): print("freed")
last, unclosed = Last(), open("/tmp/out", "w")
unclosed.write("flushed")
atexit.register(print, "atexit")
threading.Thread(target=lambda: (time.sleep(0.05), print("thread"))).start()
""",
    "held by a module": """
import typing
class Last:
    def __del__(self): print("freed", WORD)
WORD, last, unclosed = "late", Last(), open("/tmp/out", "w")
typing.List[Last], unclosed.write("flushed")
typing.Generic.kept = Last()
""",
    "children": """
import multiprocessing, os, subprocess, sys, threading, time
def square(n): return n * n
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map(square, range(5)), flush=True)
subprocess.run([sys.executable, "-c", "print('child')"])
print(threading.main_thread().native_id == os.getpid(), time.time() > 1e9)
""",
    "growth": """
import resource, sys
resource.setrlimit(resource.RLIMIT_STACK, (200 << 20, -1))
sys.setrecursionlimit(10**6)
def deep(n): return n and sum(map(deep, [n - 1])) + 1
print(deep(400 if sys.version_info >= (3, 12) else 30_000))
print(len([bytes(999) for _ in range(50_000)]))
""",
    "recursion limit": """
import sys
def room():
    try: return room() + 1
    except RecursionError: return 0
for limit in (99, (1 << 31) - 1, 1000):
    print(sys.getrecursionlimit() > 1000 or room(), sys.getrecursionlimit())
    sys.setrecursionlimit(limit)
(forever := lambda: forever())()
""",
    "out of memory": "heap = b'x' * (2 << 30)",
}
FORMS = {
    "script": lambda source: ["python3", "solve.py", "an argument", ""],
    "module": lambda source: ["python3", "-u", "-m", "solve", "-c"],
    "text": lambda source: ["python3", "-I", "-X", "utf8", "-c", source, "é"],
}


def observed(result):
    return result.outcome, result.exit_code, result.text, result.stderr, result.files


@pytest.mark.parametrize("form", FORMS)
def test_a_warm_call_behaves_as_a_cold_one(client, form):
    def call(source, **more):
        options = {"cwd": "/tmp", "env": {"A": "b"}, "memory_mb": 128, "outputs": ["out"]}
        options |= {"script": {"stdin": "in", "merge_output": True}, "module": {"user": "7"}}.get(
            form, {}
        )
        command, files = FORMS[form](source), {"solve.py": source}
        return observed(client.call("python", command, files=files, **options, **more))

    assert call(IS_WARM, preload=MODULES)[2] == WARM
    for name, source in PROGRAMS.items():
        assert call(source, preload=MODULES) == call(source), name


def python(client, source, preload=MODULES, **options):
    return client.call("python", ["python3", "-c", source], preload=preload, **options)


def layer_of(client, folder, **modules):
    for name, source in modules.items():
        (folder / f"{name}.py").write_text(source)
    return client.import_image(folder, new_id(), at=PACKAGES).name


def test_each_call_has_its_own_random_numbers(client, tmp_path):
    modules = ["colorsys", "multiprocessing", "own", "random", "ssl", "sys", "tempfile", "uuid"]
    own = "import random, ssl, tempfile; ssl.RAND_bytes(1); tempfile.mktemp()\n"
    own += "fresh, fixed = random.Random(), random.Random(1)"
    source = f"""{IS_WARM}; import {", ".join(modules)}
print(own.fixed.random(), own.fresh.random(), random.random(), ssl.RAND_bytes(8).hex())
print(uuid.uuid4(), tempfile.mktemp(), multiprocessing.current_process().authkey.hex())"""
    options = {"preload": modules, "layers": [layer_of(client, tmp_path, own=own)]}
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda _: python(client, source, **options).text.split(), range(4))
    warm, fixed, *fresh = map(set, zip(*results, strict=True))
    assert (warm, fixed) == ({WARM.strip()}, {str(random.Random(1).random())})
    assert [len(each) for each in fresh] == [4] * 6


NUMPY = """
import numpy, own, os
matrix = numpy.arange(250_000.0).reshape(500, 500)
print((matrix @ matrix).sum(), len(os.listdir("/proc/self/task")), own.fixed.random())
print(numpy.float64(1) / 0, numpy.longdouble(1) / 3)
matrix[500]
"""


@pytest.mark.slow  # it fetches NumPy
def test_numpy_computes_as_it_does_cold_and_has_its_own_random_numbers(client, tmp_path):
    numpy = client.import_image(python_package("numpy", "2.4.6"), new_id(), at=PACKAGES).name
    own = "from numpy.random import *; fresh, fixed = default_rng(), default_rng(1 << 127)"
    seeding = "import numpy; numpy.random.seed(1)"
    layers = [numpy, layer_of(client, tmp_path, own=own, seeding=seeding)]
    call = partial(python, client, layers=layers, preload=["colorsys", "own"])
    assert call(IS_WARM).text == WARM
    assert observed(cold := call(NUMPY, preload=None)) == observed(call(NUMPY))
    assert "IndexError" in cold.text
    draw = "import own; print(own.rand(), own.fresh.random(), own.default_rng().random())"
    assert len({float(word) for _ in range(3) for word in call(draw).text.split()}) == 9
    assert call(IS_WARM, preload=["colorsys", "seeding"]).text == "False\n"


def test_no_call_can_change_the_warm_interpreter(client):
    change = """
import colorsys, os
print(colorsys.ONE_THIRD, os.access("/proc/self/exe", os.W_OK))
colorsys.ONE_THIRD = 0
for act in (os.truncate, os.chmod):
    try: act("/proc/self/exe", 0)
    except OSError: print("refused")
"""
    for _ in range(4 * (WARM == "True\n")):
        assert python(client, change).text == f"{1 / 3} False\nrefused\nrefused\n"
        assert python(client, LOOK + LITTER).text == "\n"


def test_time_limits_hold(client):
    for limit in ("timeout", "cpu_timeout"):
        assert python(client, "while True: pass", **{limit: 0.2}).outcome == "timed_out"


def test_a_file_of_the_call_takes_the_place_of_a_preloaded_module(client):
    source = "import colorsys; print(colorsys.ONE_THIRD)"
    where = python(client, "import colorsys; print(end=colorsys.__file__)").text
    for path in ("colorsys.py", "colorsys/__init__.py", where):
        assert python(client, source, files={path: "ONE_THIRD = 3"}).text == "3\n", path


def test_a_file_of_the_call_may_be_a_module_that_an_import_did_not_find(client, tmp_path):
    layer = layer_of(client, tmp_path, trying="try: import extra\nexcept ImportError: pass")
    options = {"layers": [layer], "files": {"extra.py": "print('found')"}}
    assert python(client, "import trying", ["trying"], **options).text == "found\n"


def test_a_script_that_is_not_utf_8_is_read_as_python_reads_it(client):
    call = partial(client.call, "python", ["python3", "a.py"])
    for source in (b"print(1)  # \xff", b"# coding: latin-1\nprint('\xff')"):
        files = {"a.py": source}
        assert observed(call(files=files, preload=[])) == observed(call(files=files))


ODD_MODULES = {
    "printing": "print('noise')",
    "opening": "kept = open('/etc/passwd')",
    "threaded": "from threading import *; Thread(target=Event().wait, daemon=True).start()",
    "sharing": "import mmap; kept = mmap.mmap(-1, 1)",
    "moving": "import os; os.chdir('/tmp')",
    "reading": "import sys; sys.stdin.read()",
    "seeding": "import random; random.seed(1)",
    "timing": "import signal; signal.alarm(600)",
    "profiling": "import sys; sys.setprofile(lambda *_: None)",
    "exiting": "import os; os._exit(0)",
}


def test_a_module_that_cannot_be_copied_runs_cold(client):
    with client.create("python") as box:
        for name, source in {**ODD_MODULES, "plain": ""}.items():
            box.write(f"/{name}.py", source)
        box.snapshot("odd-modules")
    for name in ("plain", *ODD_MODULES):
        command = ["python3", "-c", IS_WARM]
        result = client.call("odd-modules", command, preload=["colorsys", name], stdin="a")
        assert result.text == (WARM if name == "plain" else "False\n"), name


def test_a_failed_import_keeps_a_secret_from_the_log(client):
    with client.create("python") as box:
        box.write("/telling.py", "import os; raise ValueError(os.environ['TOKEN'])")
        box.snapshot("telling")
    with client.create("telling", backend="function", secrets={"TOKEN": "hunter2-hunter2"}) as box:
        with pytest.raises(dsec.InvalidRequest, match="telling: ValueError"):
            box.run(["python3", "-c", ""], preload=["telling"])
        [step] = box.steps()
    assert "ValueError" in repr(step)
    assert "hunter2" not in repr(step)


def test_calls_take_turns_among_interpreters_that_started_as_theirs_would(client):
    command = ["python3", "-c", "print(hash('a'), id(object()))"]
    results = client.call_many("python", command, stdins=[""] * 2 * ROTATION, preload=MODULES)
    seeds, addresses = map(Counter, zip(*(each.text.split() for each in results), strict=True))
    assert set(seeds.values()) == {2 if WARM == "True\n" else 1}
    assert len(addresses) >= ROTATION
    others = [{"env": {"A": "b"}}, {"user": "7"}, {"hide": ["/opt"]}, {"secrets": {"A": "b" * 16}}]
    for each in others:
        assert python(client, "print(end=str(hash('a')))", **each).text not in seeds


@pytest.mark.parametrize("seed", ["0", "1", "bad"])
def test_a_hash_seed_in_the_environment_acts_as_it_does_cold(client, seed):
    source = "import sys; print(hash('a'), set('abcdefgh'), sys.flags.hash_randomization)"
    call = partial(python, client, source, env={"PYTHONHASHSEED": seed})
    assert observed(call()) == observed(call(preload=None))


def test_other_commands_of_python_run_cold(client):
    for command in (["python3"], ["python3", "-V"], ["python3", "gone.py"], ["python3", "/etc"]):
        warm, cold = (client.call("python", command, stdin="1/0", preload=p) for p in ([], None))
        assert observed(warm) == observed(cold)
    assert client.call("busybox", ["python3", "a.py"], preload=[]).exit_code == 127


def test_a_bad_preload_names_its_fault(client):
    with pytest.raises(dsec.InvalidRequest, match="nothing: ModuleNotFoundError"):
        python(client, "", ["nothing"])
    for bad in ("json", ["a b"], [""]):
        with pytest.raises(dsec.InvalidRequest, match="preload"):
            python(client, "", bad)
    for command in ("python3 solve.py", ["node", "a.js"]):
        with pytest.raises(dsec.InvalidRequest, match="starts with Python"):
            client.call("python", command, preload=[])
    with client.create("python") as box, pytest.raises(dsec.InvalidRequest, match="function"):
        box.run(["python3", "-c", ""], preload=[])


def test_the_log_has_the_modules(client):
    with client.create("python", backend="function") as box:
        for preload in (None, [], ["json"]):
            box.run(["python3", "-c", ""], preload=preload)
        assert [step.action.preload for step in box.steps()] == [None, (), ("json",)]


def test_the_command_line(cluster):
    done = cluster.dsec(
        "call", "python", "--preload", "json,colorsys", "--", "python3", "-c", IS_WARM
    )
    assert done.stdout == WARM
