"""The same requests about a container's life get the same answers from Docker and the gateway."""

import re
import shlex
import subprocess
import time
from contextlib import closing

import docker
import pytest

from dsec_layers.busybox import write_busybox_tar
from tests.cluster import Cluster, until
from tests.gateways.gateway import gateway
from tests.parity.engine import PROGRAMS, Engine

pytestmark = pytest.mark.parity

IMAGE = "plain"
WAITS = "trap 'exit 7' TERM; trap 'exit 9' USR1; touch /ready; while :; do sleep 0.05; done"
STUBBORN = "trap '' TERM; while :; do sleep 0.05; done"
READY = {"Test": ["CMD", "test", "-e", "/ready"], "Interval": 10**8}


class Side:
    """Sends raw requests, and gives each answer without what differs between any two engines."""

    def __init__(self, api, host):
        self.api, self._host = api, host

    def command(self, line):
        """What the `docker` command gives, without the engine's frames around a start error."""
        done = subprocess.run(
            [PROGRAMS / "usr/bin/docker", *shlex.split(line)],
            env={"DOCKER_HOST": self._host},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )
        said = re.sub("failed to create task.*runc create failed: ", "", done.stderr)
        return line, done.returncode, re.sub("[0-9a-f]{64}", "ID", done.stdout + said)

    def send(self, method, path, body=None, **query):
        answer = self.api.request(method, self.api._url(path), json=body, params=query)
        return answer.status_code, answer.json() if answer.content else None

    def told(self, method, path, body=None, **query):
        status, answer = self.send(method, path, body, **query)
        return path, status, re.sub("[0-9a-f]{64}", "ID", str(answer))

    def act(self, name, verb, /, **query):
        return self.told("POST", f"/containers/{name}/{verb}", **query)

    def create(self, name, script, host=None, **fields):
        body = {"Image": IMAGE, "Cmd": ["sh", "-c", script], "HostConfig": host or {}} | fields
        status, answer = self.send("POST", "/containers/create", body, name=name)
        assert status == 201, answer

    def run(self, name, script, host=None, **fields):
        self.create(name, script, host, **fields)
        assert self.act(name, "start")[1] == 204

    def serve(self, name, host=None, **fields):
        """Return once it has its signal handlers."""
        self.run(name, WAITS, host, Healthcheck=READY, **fields)
        until(lambda: self.state(name)["Health"] == "healthy")

    def state(self, name):
        whole = self.api.inspect_container(name)
        state = whole["State"] | {"RestartCount": whole["RestartCount"], "Pid": None}
        state["Health"] = state.get("Health", {}).get("Status")
        state["Error"] = bool(state["Error"])
        return state | {key: state[key].startswith("0001") for key in ("StartedAt", "FinishedAt")}

    def names(self, **filters):
        return [each["Names"] for each in self.api.containers(all=True, filters=filters)]


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    write_busybox_tar(tar := tmp_path_factory.mktemp("image") / "plain.tar")
    with (
        Engine(networks=True) as engine,
        Cluster() as cluster,
        gateway(cluster, image=None) as ours,
    ):
        engine.docker("import", tar, IMAGE)
        cluster.dsec("image", "import", str(tar), IMAGE)
        with (
            closing(docker.APIClient(engine.host, version="1.45")) as real,
            closing(docker.APIClient(ours.variables["DOCKER_HOST"], version="1.45")) as own,
        ):
            yield Side(real, engine.host), Side(own, ours.variables["DOCKER_HOST"])


def states(side):
    side.create("box", "exit 3")
    yield side.state("box")
    for verb in ("wait", "stop", "kill", "pause", "unpause", "start", "wait", "stop", "kill"):
        yield side.act("box", verb)
    yield side.state("box")
    yield side.act("box", "wait", condition="never")
    yield side.act("box", "restart"), side.act("box", "wait")
    yield side.told("DELETE", "/containers/box")
    yield side.told("DELETE", "/containers/box")
    yield side.told("GET", "/containers/box/json")


def running(side):
    side.serve("box")
    yield side.state("box")
    yield side.act("box", "start"), side.told("DELETE", "/containers/box")
    yield side.act("box", "pause")
    yield side.state("box") | {"Health": None}
    yield side.api.containers()[0]["Status"].partition("(")[2]
    yield side.act("box", "pause"), side.act("box", "start"), side.told("DELETE", "/containers/box")
    yield side.act("box", "unpause"), side.act("box", "pause"), side.act("box", "stop")
    yield side.state("box")


def signals(side):
    side.serve("own", StopSignal="SIGUSR1")
    yield side.act("own", "stop"), side.act("own", "wait")
    side.serve("given")
    yield side.act("given", "kill", signal="NOPE")[1]
    yield side.act("given", "kill", signal="USR1"), side.act("given", "wait")
    side.serve("killed")
    yield side.act("killed", "kill"), side.state("killed")
    side.run("late", "touch /ready;" + STUBBORN, Healthcheck=READY, StopTimeout=1)
    until(lambda: side.state("late")["Health"] == "healthy")
    yield side.act("late", "stop"), side.act("late", "wait")


def failed_starts(side):
    cases = {"absent": {"Cmd": ["absent"]}, "folder": {"Cmd": ["/etc"]}, "user": {"User": "nope"}}
    for name, fields in cases.items():
        side.create(name, "true", **fields)
        status, answer = side.send("POST", f"/containers/{name}/start")
        yield (
            name,
            status,
            answer["message"].rpartition("runc create failed: ")[2],
            side.state(name),
        )
    side.create("gone", "", {"AutoRemove": True}, Cmd=["absent"])
    side.act("gone", "start")
    until(lambda: not side.names(name="gone"))


def refused_creates(side):
    good = {"Image": IMAGE, "Cmd": ["true"]}
    side.create("taken", "true")
    yield side.told("POST", "/containers/create", good, name="taken")
    yield side.told("POST", "/containers/create", good, name="a b")
    yield side.told("POST", "/containers/create", good | {"Image": "absent"})
    yield side.told("POST", "/containers/create", good | {"Cmd": None})
    for fields in (
        {"WorkingDir": "relative"},
        {"Env": ["=x"]},
        {"StopSignal": "NOPE"},
        {"Cmd": 5},
        {"Healthcheck": READY | {"Interval": 5}},
        {"HostConfig": {"Memory": 1000}},
        {"HostConfig": {"NanoCpus": 10**15}},
        {"HostConfig": {"ExtraHosts": ["nothing"]}},
        {"HostConfig": {"RestartPolicy": {"Name": "sometimes"}}},
        {"HostConfig": {"RestartPolicy": {"Name": "always"}, "AutoRemove": True}},
        {"HostConfig": {"PortBindings": {"80/tcp": [{"HostPort": "99999"}]}}},
    ):
        yield fields, side.send("POST", "/containers/create", good | fields)[0]


def restart_policies(side):
    side.run("thrice", "exit 2", {"RestartPolicy": {"Name": "on-failure", "MaximumRetryCount": 2}})
    until(lambda: side.state("thrice")["Status"] == "exited")
    yield side.state("thrice")
    side.run("always", "true", {"RestartPolicy": {"Name": "always"}})
    until(lambda: (it := side.state("always"))["RestartCount"] == 4 and it["Restarting"])
    yield side.state("always")
    yield side.act("always", "stop"), side.state("always")


def out_of_memory(side):
    side.run("hog", "exec tail /dev/zero", {"Memory": 32 << 20, "MemorySwap": 32 << 20})
    yield side.act("hog", "wait"), side.state("hog")


def listing(side):
    side.run("old", "exit 4", Labels={"a": "1", "b": ""})
    side.act("old", "wait")
    side.serve("up", Labels={"a": "2"}, ExposedPorts={"80/tcp": {}})
    side.create("new", "true")
    for filters in (
        *({"label": each} for each in ("a", "a=1", ["a", "b"], "c")),
        *({"status": each} for each in ("created", ["running", "exited"])),
        *({"name": each} for each in ("^/old$", "^up", "e")),
        *({"health": each} for each in ("healthy", "none")),
        *({"exited": 4}, {"ancestor": IMAGE}, {"expose": "80"}, {"before": "up"}, {"since": "up"}),
    ):
        yield filters, side.names(**filters)
    keys = ("Names", "Image", "Command", "Labels", "State", "Ports")
    yield [[each[key] for key in keys] for each in side.api.containers(all=True)]
    yield len(side.api.containers()), len(side.api.containers(limit=2))
    for filters in ('{"nope": ["x"]}', '{"status": ["nope"]}', "["):
        yield side.send("GET", "/containers/json", filters=filters)[0]
    yield side.act("old", "rename", name="up")[1], side.act("old", "rename", name="older")
    yield len(side.api.prune_containers({"label": "a"})["ContainersDeleted"]), side.names()


def settings(side):
    host = {"Memory": 64 << 20, "PidsLimit": 50, "ShmSize": 8 << 20, "ReadonlyRootfs": True}
    host |= {"Tmpfs": {"/t": "size=1m"}, "ExtraHosts": ["a:10.0.0.1"], "NetworkMode": "none"}
    fields = {"Env": ["A=b", "C"], "User": "7", "WorkingDir": "/tmp", "Hostname": "h", "Tty": True}
    side.create("box", "", host, Entrypoint="echo", Cmd=["a b"], **fields)
    whole = side.api.inspect_container("box")
    yield {key: whole["HostConfig"][key] for key in (*host, "RestartPolicy", "AutoRemove")}
    yield {key: whole["Config"][key] for key in (*fields, "Entrypoint", "Cmd", "Image", "Labels")}
    yield whole["Path"], whole["Args"], whole["Name"]


def events(side):
    began = time.time()
    side.serve("box", Labels={"a": "b"})
    for verb in ("pause", "unpause", "kill", "start", "kill"):
        side.act("box", verb)
    side.act("box", "rename", name="other")
    side.told("DELETE", "/containers/other")
    wanted = ["create", "start", "pause", "unpause", "kill", "die", "rename", "destroy"]
    filters = {"type": "container", "label": "a=b", "event": wanted}
    for each in side.api.events(f"{began:f}", f"{time.time():f}", filters, decode=True):
        each["Actor"]["Attributes"].pop("execDuration", None)
        yield each["Action"], each["from"], each["Actor"]["Attributes"], sorted(each)


COMMANDS = """
run --rm plain sh -c 'echo hi; exit 3'
run --rm plain absent
run --rm plain /etc
run --rm -u nope plain true
run --rm -m 32m --memory-swap 32m plain tail /dev/zero
run --rm --entrypoint '' plain echo x
run --rm --entrypoint echo plain y
run --rm --read-only --tmpfs /x --mount type=tmpfs,dst=/y plain touch /x/a /y/a /z
run --name once -w /made plain pwd
start -a once
run --name once plain true
exec once true
wait once
run -d --rm --name kept -e X=1 -m 64m --cpus 0.5 --expose 81 plain sleep infinity
exec kept sh -c 'echo $X; killall -9 sleep; true'
exec kept true
pause kept
exec kept true
unpause kept
restart -t 0 kept
ps -a --format '{{.Names}} {{.State}} {{.Command}} {{.Image}} {{.Ports}}'
stats --no-stream --format '{{.Name}} {{.PIDs}}' kept
inspect -f '{{.State.Status}} {{.HostConfig.Memory}} {{.NetworkSettings.Ports}}' kept
rm once kept
rm -f kept
"""


def the_command(side):
    return map(side.command, COMMANDS.strip().splitlines())


SCENARIOS = [
    *(states, running, signals, failed_starts, refused_creates),
    *(restart_policies, out_of_memory, listing, settings, events, the_command),
]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_answers_are_the_same(sides, scenario):
    compare(sides, scenario)


def compare(sides, scenario):
    answers = []
    for side in sides:
        try:
            answers.append(list(scenario(side)))
        finally:
            for each in side.api.containers(all=True):
                side.api.remove_container(each["Id"], force=True)
    differing = [f"docker: {a}\n  dsec: {b}" for a, b in zip(*answers, strict=True) if a != b]
    assert not differing, "\n".join(differing)
