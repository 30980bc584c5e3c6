"""Each fault of the platform strikes graded rollouts, at a moment that a seed picks.

Whatever happens, a rollout ends in its true reward or in an error, and so does its row in SQL.
"""

import hashlib
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

import dsec
from dsec_events.api import wire
from tests.cluster import Cluster, until
from tests.faults import kernel_quotas, restarts, storage
from tests.faults.conftest import slow
from tests.harnesses.inside.injected import init_of, new_marker
from tests.neighbours import busy_neighbour, compute

ROLLOUTS = {
    "honest": ("sha256sum </data/big >answer", 1),
    "wrong": ("sha256sum </dev/null >answer", 0),
    "cheat": ("ln -s tests/expected answer; cp /bin/true /usr/bin/cmp", 0),
}
STRUCK_SECONDS = 0.6
"""How long a rollout's command, and its grader's, wait for the fault before they go on."""
LIMIT_SECONDS = 4


@dataclass
class Scene:
    cluster: Cluster
    client: dsec.Client
    store: Path
    chance: random.Random
    job: str
    layers: list[str]
    marker: str
    """The commands that the fault is aimed at run `sleep MARKER` in the background."""


@contextmanager
def agent_killed(scene):
    with restarts.agent_away(scene.cluster, scene.chance.choice([signal.SIGKILL, signal.SIGTERM])):
        time.sleep(scene.chance.uniform(0, 1))
    yield


@contextmanager
def control_plane_killed(scene):
    scene.cluster.kill(scene.chance.choice(["nats", "services", "projector"]))
    yield


@contextmanager
def init_killed(scene):
    with suppress(ProcessLookupError, TypeError):  # it has just ended
        os.kill(init_of(scene.marker), signal.SIGKILL)
    yield


@contextmanager
def proxies_killed(scene):
    restarts.kill_proxies(scene.cluster)
    yield


@contextmanager
def job_paused(scene):
    scene.client.job(scene.job).pause()
    time.sleep(LIMIT_SECONDS)
    scene.client.job(scene.job).resume()
    yield


@contextmanager
def cpu_taken(scene):
    with busy_neighbour(scene.client):
        time.sleep(LIMIT_SECONDS)
    yield


@contextmanager
def disk_hogged(scene):
    with scene.client.create("busybox") as hog:
        storage.hog_disk(hog)
        yield


@contextmanager
def disk_filled(scene):
    with storage.disk_full(scene.cluster):
        time.sleep(2 * STRUCK_SECONDS)
    yield


@contextmanager
def kernel_quota_taken(scene):
    with scene.client.create("python") as hog:
        kernel_quotas.use_up(hog, "terminals")
        yield


@contextmanager
def layer_damaged(scene):
    layer, how = scene.chance.choice(scene.layers), scene.chance.choice(storage.DAMAGES)
    storage.damage_layer(scene.store, layer, how)
    yield


@contextmanager
def cache_stalled(scene):
    with storage.cache_stalled(scene.cluster, LIMIT_SECONDS + 1):
        yield


@contextmanager
def cache_killed(scene):
    scene.cluster.kill("cache")
    yield


@contextmanager
def layer_missing(scene):
    with storage.layer_missing(scene.store, scene.chance.choice(scene.layers)):
        yield


@contextmanager
def nothing(scene):
    yield


ON_A_SHARED_STORE = (cache_stalled, cache_killed, layer_missing)
FAULTS = (
    *(agent_killed, control_plane_killed, init_killed, proxies_killed, job_paused, cpu_taken),
    *(disk_hogged, disk_filled, kernel_quota_taken, layer_damaged, *ON_A_SHARED_STORE),
)
SLOW_FAULTS = (job_paused, disk_hogged, kernel_quota_taken, cache_stalled, proxies_killed)


@pytest.fixture(scope="module")
def local():
    with storage.small_node_disk() as cluster:
        yield cluster, cluster.home / "store"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Cluster("--store", store := tmp_path_factory.mktemp("store")) as cluster:
        yield cluster, store


def import_task(client, folder, chance):
    """New layers, so that no cache has them. The grader reads all of its own, as the agent does."""
    files = {"workspace/big": (data := chance.randbytes(2 * storage.MIB))}
    files["hidden/big"] = ballast = chance.randbytes(2 * storage.MIB)
    for name, content in (("expected", data), ("digest", ballast)):
        files[f"hidden/{name}"] = f"{hashlib.sha256(content).hexdigest()}  -\n".encode()
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    return [
        client.import_image(folder / part, f"{part}-{wire.new_id()}", at=at).layers[0]
        for part, at in (("workspace", "/data"), ("hidden", "/app/tests"))
    ]


def rollout(scene, name, phase):
    """The sandbox's id, and its reward or the error that it met."""

    def needs_everything(during):
        waits = f"sleep {scene.marker} & sleep {STRUCK_SECONDS}; " * (during == phase)
        return f"{waits}{compute(0.2)}; {storage.write_and_read_back(4)} && true </dev/ptmx"

    id, (workspace, hidden) = wire.new_id(), scene.layers
    options = {"job": scene.job, "workdir": "/app", "network": ["example.invalid"]}
    checks = "sha256sum <tests/big | cmp - tests/digest && cmp answer tests/expected"
    try:
        with scene.client.create("busybox", layers=[workspace], id=id, **options) as sandbox:
            # Like a trainer, it grades whatever came of the command.
            sandbox.run(f"{needs_everything('work')} && {ROLLOUTS[name][0]}", timeout=LIMIT_SECONDS)
            grader = f"{needs_everything('grade')} && {checks}"
            return id, sandbox.grade(grader, layers=[hidden], timeout=LIMIT_SECONDS).reward
    except dsec.Error as error:
        return id, error


def strike(node, fault, phase, seed, folder):
    """Returns what each rollout came to, once that has been checked."""
    (cluster, store), chance = node, random.Random(f"{fault.__name__} {phase} {seed}")
    with dsec.Client(cluster.url) as client, ThreadPoolExecutor() as threads:
        layers, marker = import_task(client, folder, chance), new_marker()
        scene = Scene(cluster, client, store, chance, f"job-{marker}", layers, marker)
        running = {name: threads.submit(rollout, scene, name, phase) for name in ROLLOUTS}
        if phase == "anywhere":
            time.sleep(chance.uniform(0, 1.5))
        else:
            until(lambda: init_of(marker) or all(each.done() for each in running.values()), 60)
            time.sleep(chance.uniform(0, STRUCK_SECONDS / 2))
        with fault(scene):
            ends = {name: each.result() for name, each in running.items()}

        for name, (id, outcome) in ends.items():
            true = ROLLOUTS[name][1]
            assert isinstance(outcome, dsec.Error) or outcome == true, (name, id, outcome)
            logged = client.sql("select reward from rewards where sandbox_id = ?", [id])
            assert {row["reward"] for row in logged} <= {true}
            assert logged or isinstance(outcome, dsec.Error)
    return {name: outcome for name, (_, outcome) in ends.items()}


@pytest.fixture(
    params=[slow(each) if each in SLOW_FAULTS else each for each in FAULTS],
    ids=lambda fault: fault.__name__,
)
def fault(request):
    return request.param


@pytest.fixture
def node(request, fault):
    return request.getfixturevalue("shared" if fault in ON_A_SHARED_STORE else "local")


def test_a_fault_under_the_graders_gives_true_rewards_or_errors(node, fault, tmp_path):
    outcomes = strike(node, fault, "grade", 0, tmp_path)
    if fault in (job_paused, cpu_taken, disk_hogged, kernel_quota_taken):  # the neighbour pays
        assert outcomes == {name: reward for name, (_, reward) in ROLLOUTS.items()}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("phase", ["work", "grade", "anywhere"])
def test_a_fault_at_any_moment_gives_true_rewards_or_errors(node, fault, phase, seed, tmp_path):
    strike(node, fault, phase, seed + 1, tmp_path)


def test_without_a_fault_there_are_no_errors(local, shared, tmp_path):
    for seed, node in enumerate((local, shared)):
        outcomes = strike(node, nothing, "anywhere", seed, tmp_path)
        assert outcomes == {name: reward for name, (_, reward) in ROLLOUTS.items()}
