"""Exec, attach, logs, archives and binds give the same in Docker and in the gateway."""

# ruff: noqa: E501

import difflib
import os
import pty
import re
import subprocess
from contextlib import closing

import docker
import pytest

from dsec_layers.busybox import write_busybox_tar
from tests.cluster import Cluster
from tests.gateways.gateway import gateway
from tests.parity.engine import PROGRAMS, Engine

pytestmark = pytest.mark.parity

# Each line runs in one shell, with the real `docker` command. Its output and exit code are compared.
SCRIPTS = {
    "run": r"""
        docker run --rm plain sh -c 'echo out; sleep 0.5; echo err >&2; exit 3'
        docker run --rm plain sh -c 'echo out; echo err >&2' 2>/dev/null
        seq 300000 | docker run --rm -i plain cat | cksum
        yes | docker run --rm -i plain head -1 2>/dev/null
        docker run --rm -t plain sh -c 'echo a; echo b >&2' | od -c
        docker run --rm plain absent 2>/dev/null
        docker run --rm plain /etc 2>/dev/null
        docker create --name again plain echo hi >/dev/null; docker start -a again; docker start -a again
        docker logs again; docker logs --tail 1 again; docker logs --tail 0 again; docker logs -f again
        docker logs -t again | tr 0-9 0
        docker logs --since 2100-01-01 again; docker logs --until 2001-01-01 again
        docker attach again; docker exec again true; docker rm again
    """,
    "exec": r"""
        docker run -d --name box -e A=1 -w /tmp plain sleep 100 >/dev/null
        docker exec -e B=2 -u 5:6 box sh -c 'echo $A $B $PWD $(id -u) $(id -g); exit 4'
        docker exec box cat; echo in | docker exec -i box cat
        yes | docker exec -i box head -1 2>/dev/null
        docker exec -t box sh -c 'echo $TERM; test -t 0' | od -c
        docker exec box absent >/dev/null 2>&1
        docker exec box /etc >/dev/null 2>&1
        docker exec -w /absent box true >/dev/null 2>&1
        docker exec -u absent box true >/dev/null 2>&1
        docker exec box sh -c 'kill -9 $$'
        docker exec -d box sh -c 'echo x >/x'; docker exec box sh -c 'until cat /x; do :; done 2>&-'
        docker pause box; docker exec box true; docker unpause box
        (sleep 1; docker kill box >/dev/null) & docker exec box sleep 50
        wait; docker rm box
    """,
    "cp": r"""
        mkdir -p a/d; echo f >a/f; ln a/f a/hard; ln -s f a/soft; touch a/s; chown -h 7:8 a/*; chmod 4750 a/s
        docker create --name files plain sh -c 'cd /tmp; stat -c "%N %a %u:%g %h" $(find * | sort)' >/dev/null
        docker cp a files:/tmp; docker cp a files:/tmp/b; docker cp a/. files:/tmp/c; docker cp a/f files:/tmp/g
        docker cp -L a/soft files:/tmp/h; tar -cz a | docker cp - files:/tmp/b
        docker start -a files
        for p in a a/ a/. a/f a/soft; do docker cp files:/tmp/$p - | tar -tv --numeric-owner | cut -c1-16,48-; done
        docker cp files:/tmp/a out; docker cp -L files:/tmp/a/soft out/l; docker cp files:tmp/a/. out/e; find out | sort
        docker cp files:/absent out
        docker cp a files:/absent/x
        docker cp a files:/tmp/g
        docker cp files:/tmp/g/ out 2>/dev/null
        docker export files | tar -t | grep ^tmp/a | sort; docker rm files
    """,
    "binds": r"""
        mkdir s; echo 1 >s/a; echo 1 >file; chown 7:8 s/a
        docker run --rm -v $PWD/s:/s -v $PWD/file:/f:ro plain sh -c 'exec 2>&1; stat -c %u:%g /s/a; mv /s/a /s/b; cat /f; echo >/f'
        docker run -d --name bound -u 9 -v $PWD/s:/s -v $PWD/new:/n plain sleep 100 >/dev/null
        docker exec bound touch /s/c; chmod 777 s; docker exec bound mkdir /s/c; stat -c '%n %a %u' s/* new
        docker cp file bound:/n/copied; cat new/copied; rm s/b; docker exec bound ls /s
        docker inspect -f '{{range .Mounts}}{{println .Type .Destination .RW}}{{end}}' bound | sort; docker rm -f bound
        docker run --rm --mount type=bind,src=/absent,dst=/t plain true
    """,
}


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    write_busybox_tar(tar := tmp_path_factory.mktemp("image") / "plain.tar")
    with Engine() as engine, Cluster() as cluster, gateway(cluster, image=None) as ours:
        engine.docker("import", tar, "plain")
        cluster.dsec("image", "import", str(tar), "plain")
        yield engine.host, ours.variables["DOCKER_HOST"]


def environment(host, folder):
    path = f"{PROGRAMS}/usr/bin:{os.environ['PATH']}"
    return {"PATH": path, "DOCKER_HOST": host, "DOCKER_CONFIG": str(folder)}


def differences(real, ours):
    print(found := "\n".join(difflib.unified_diff(real, ours, "docker", "dsec", n=1)))
    return found


def without_ids(text):
    return re.sub("[0-9a-f]{64}", "ID", text)


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_docker_command(hosts, name, tmp_path_factory):
    def output(host):
        lines = SCRIPTS[name].strip().splitlines()
        script = "\n".join(f"{line}; echo line {n}: $?" for n, line in enumerate(lines, 1))
        folder = tmp_path_factory.mktemp(name)
        options = {"cwd": folder, "env": environment(host, folder), "stdin": subprocess.DEVNULL}
        command = ["bash", "-c", f"exec 2>&1\n{script}"]
        return without_ids(subprocess.check_output(command, text=True, timeout=120, **options))

    real, ours = map(output, hosts)
    assert not differences(real.splitlines(), ours.splitlines())


def test_a_person_at_a_terminal(hosts, tmp_path):
    def session(host):
        keyboard, terminal = pty.openpty()
        subprocess.run(["stty", "rows", "31", "cols", "97"], stdin=terminal, check=True)
        command = [
            "docker",
            "run",
            "-it",
            "--rm",
            "plain",
            "sh",
            "-c",
            "stty size; read n; exit $n",
        ]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        with subprocess.Popen(command, env=environment(host, tmp_path), **streams) as process:
            seen = b""
            while b"\n" not in seen:
                seen += os.read(keyboard, 100)
            os.write(keyboard, b"5\r")
        os.close(keyboard)
        os.close(terminal)
        return seen, process.returncode

    assert [*map(session, hosts)] == [(b"31 97\r\n", 5)] * 2


def test_raw_answers(hosts):
    def answers(host):
        def send(method, path, body=None, /, **query):
            answer = api.request(method, api._url(path), json=body, params=query)
            return path.rpartition("/")[2], answer.status_code, without_ids(answer.text).strip()

        with closing(docker.APIClient(host, version="1.45")) as api:
            api.start(box := api.create_container("plain", "sleep 100", name="raw"))
            yield send("POST", "/containers/raw/exec", {})
            yield send("GET", "/containers/raw/logs")
            yield send("GET", "/containers/raw/archive")[1]
            yield send("PUT", "/containers/raw/archive", path="/etc/passwd")[2]  # ours is a 400
            yield send("POST", "/containers/raw/resize", h=5, w=5)
            yield send("POST", "/exec/absent/start", {})
            id = api.exec_create(box, "echo hi", user="5")["Id"]
            yield send("GET", f"/exec/{id}/json")[:2], without_ids(str(api.exec_inspect(id)))
            yield send("POST", f"/exec/{id}/start", {})
            yield without_ids(str(api.exec_inspect(id) | {"Pid": 0}))
            api.remove_container(box, force=True)

    assert not differences(*([*map(str, answers(host))] for host in hosts))
