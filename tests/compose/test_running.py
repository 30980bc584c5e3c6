"""Compose files on a real cluster."""

import asyncio
import json
import subprocess
import sys
import urllib.request

import pytest

import dsec
from dsec.compose import fingerprints
from dsec.compose.loading import load
from tests.compose.projects import write
from tests.waiting import until

KEY = "sk-" + "a1b2c3d4" * 4

SHOP = {
    "compose.yaml": """
        services:
          setup:
            image: busybox
            command: sh -c 'echo stocked > /stock/index.html'
            volumes: [stock:/stock]
          web:
            build: {context: web, args: {PORT: 8080}}
            volumes: [stock:/www:ro]
            ports: ["8080:8080"]
            depends_on: {setup: {condition: service_completed_successfully}}
            healthcheck: {test: [CMD, wget, -qO-, "127.0.0.1:8080"], interval: 50ms, retries: 400}
            networks: {front: {aliases: [shop], ipv4_address: 10.9.0.5}}
          agent:
            image: busybox
            command: sh -c 'wget -qO /first web:8080; exec sleep 600'
            depends_on: {web: {condition: service_healthy}}
            networks: [front]
            hostname: desk
            extra_hosts: ["example.org:10.9.0.5"]
            tmpfs: /fast:size=8m
            ulimits: {nofile: 99}
            mem_limit: 64m
        networks:
          front: {internal: true, ipam: {config: [subnet: 10.9.0.0/24]}}
        volumes: {stock: }
    """,
    "web/Dockerfile": """
        FROM busybox
        ARG PORT
        ENV PORT=$PORT
        CMD httpd -f -p $PORT -h /www
    """,
}


def output(sandbox, command):
    result = sandbox.run(command)
    assert result.exit_code == 0, result.stderr
    return result.text.split()


def test_services_start_in_order_find_each_other_and_publish_ports(client, tmp_path):
    write(tmp_path, SHOP)
    with client.compose(tmp_path, job="shop") as app, client.compose(tmp_path) as other:
        agent = app["agent"]
        until(lambda: agent.run("cat /first").text == "stocked\n")
        reach = "for host in shop example.org; do wget -qO- $host:8080; done"
        assert output(agent, f"{reach}; hostname; ulimit -n") == ["stocked"] * 2 + ["desk", "99"]
        assert "8192" in output(agent, "df -k /fast")
        assert client.sql("select memory_mb from sandboxes where id = ?", [agent.id]) == [
            {"memory_mb": 64}
        ]
        assert app["web"].run("touch /www/new").exit_code != 0

        output(other["setup"], "echo other > /stock/index.html")
        pages = [f"http://{each.address('web', 8080)}" for each in (app, other)]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert [direct.open(page).read() for page in pages] == [b"stocked\n", b"other\n"]
    with pytest.raises(OSError, match="refused"):
        direct.open(pages[0])
    assert client.list(job="shop") == []


def test_bind_mounts_are_copies_that_services_share(client, tmp_path):
    compose = """
        services:
          a: {image: busybox, volumes: [./data:/data, ./absent:/absent, ./data/new:/new]}
          b:
            image: busybox
            volumes: [./data/inner:/inner:ro, ./run.sh:/bin/run]
            configs: [{source: motd, target: /etc/motd, mode: 0400}]
          c: {image: busybox, volumes_from: ["a:ro"], scale: 2}
        configs: {motd: {content: hello}}
    """
    files = {"data/inner/file": "old", "run.sh": "#!/bin/sh\necho ran", "private": "hidden"}
    write(tmp_path, {"compose.yaml": compose, **files})
    (tmp_path / "run.sh").chmod(0o755)
    (tmp_path / "data").chmod(0o777)
    (tmp_path / "data/link").symlink_to(tmp_path / "private")
    said = []
    with client.compose(tmp_path / "compose.yaml", progress=said.append) as app:
        assert said.count(f"{tmp_path}/data: uploaded 0 MiB") == 1
        assert output(app["a"], "stat -c %a /data; ls -A /absent /new") == [
            "777",
            "/absent:",
            "/new:",
        ]
        assert app["a"].run("cat /data/link").exit_code != 0
        output(app["a"], "echo new > /data/inner/file")
        shown = output(app["b"], "cat /inner/file; run; stat -c %a /etc/motd; cat /etc/motd")
        assert shown == ["new", "ran", "400", "hello"]
        assert output(app["c-2"], "cat /data/inner/file") == ["new"]
        assert app["b"].run("touch /inner/x").exit_code != 0
        assert app["c-1"].run("touch /data/x").exit_code != 0
    assert (tmp_path / "data/inner/file").read_text() == "old"
    assert not (tmp_path / "absent").exists()


def test_external_anonymous_and_nested_volumes(client, tmp_path):
    compose = """
        services:
          app:
            build: {context: ., secrets: [token]}
            read_only: true
            volumes: [.:/app, /app/cache, kept:/kept, compose-kept:/own]
        volumes: {kept: {external: true, name: compose-kept}, compose-kept: }
        secrets: {token: {environment: TOKEN}}
    """
    dockerfile = """
        FROM busybox
        WORKDIR /app/cache
        RUN --mount=type=secret,id=token wc -c </run/secrets/token >/app/cache/n
        VOLUME /state
    """
    write(tmp_path, {"compose.yaml": compose, "Dockerfile": dockerfile})
    client.create_volume("compose-kept", size_mb=8)
    with client.compose(tmp_path, env={"TOKEN": "seven-7"}) as app:
        assert output(app["app"], "cat /app/cache/n; touch /state/a /own/b /kept/c") == ["7"]
        assert app["app"].run("touch /d").exit_code != 0
    with client.create("busybox", volumes={"/kept": "compose-kept"}) as reader:
        assert output(reader, "ls /kept") == ["c"]
    client.remove_volume("compose-kept")


def test_a_call_with_an_id_can_be_repeated(client, tmp_path):
    write(tmp_path, "services: {app: {image: busybox, volumes: [.:/app, ./new:/new]}}")
    with client.compose(tmp_path, id="repeated") as app:
        output(app["app"], "echo first > /new/mark")
        assert output(client.compose(tmp_path, id="repeated")["app"], "cat /new/mark") == ["first"]


def test_secrets_and_interpolated_keys_reach_the_service_and_not_the_log(client, tmp_path):
    compose = """
        services:
          app:
            image: busybox
            user: "1000"
            working_dir: /tmp
            command: sh -c 'echo ${API_KEY} $$ALIAS $$GIVEN $$(cat b/c /run/secrets/a) > seen'
            environment: {ALIAS: $API_KEY}
            secrets: [{source: from_env, target: a}, {source: from_file, target: /tmp/b/c}]
        secrets:
          from_env: {environment: PHRASE}
          from_file: {file: password.txt}
    """
    write(tmp_path, {"compose.yaml": compose, "password.txt": "in-a-file\n"})
    env = {"API_KEY": KEY, "PHRASE": "in-a-variable"}
    with client.compose(tmp_path, env=env, secrets={"GIVEN": "in-the-call"}) as app:
        values = [KEY, KEY, "in-the-call", "in-a-file", "in-a-variable"]
        until(lambda: app["app"].run("cat /tmp/seen").text.split() == values)
        assert app["app"].run("cat b/c").text == "in-a-file\n"
    history = repr(client.history(app["app"].id))
    assert "/run/secrets/a" in history
    assert [value for value in values if value in history] == []


def test_egress_is_the_callers_policy_except_where_the_file_has_none(client, tmp_path):
    compose = """
        services:
          usual: {image: busybox}
          bridge: {image: busybox, network_mode: bridge}
          both: {image: busybox, networks: [default, inner]}
          inner: {image: busybox, networks: [inner]}
          none: {image: busybox, network_mode: none}
        networks: {inner: {internal: true}}
    """

    def online(**options):
        plan = client.prepare_compose(write(tmp_path, compose), **options)
        return {k for k, each in plan.services.items() if each.get("network", "none") != "none"}

    assert online() == set()
    assert online(network="open") == {"usual", "bridge", "both"}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("init: true", "entrypoint cmd"),
        ("command: own", "entrypoint own"),
        ("entrypoint: echo own", "own"),
        ("entrypoint: [], command: echo own", "own"),
        ("entrypoint: [''], command: echo own", "own"),
    ],
)
def test_the_main_process_is_the_one_that_docker_would_run(client, tmp_path, keys, expected):
    dockerfile = json.dumps('FROM busybox\nENTRYPOINT ["echo", "entrypoint"]\nCMD ["cmd"]')
    write(tmp_path, f"services: {{app: {{build: {{dockerfile_inline: {dockerfile}}}, {keys}}}}}")
    with client.compose(tmp_path) as app:
        assert app["app"].process("main").wait().text == f"{expected}\n"


async def test_a_build_is_shared_and_runs_again_only_after_a_change(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_COARSEST_CLOCK_NS", 0)
    compose = "services: {a: {build: ., image: shared}, b: {image: shared}}"
    write(tmp_path, {"compose.yaml": compose, "Dockerfile": "FROM busybox\nCOPY f /", "f": "old"})
    lines = []

    def builds():
        return sum("COPY f" in line for line in lines)

    async with dsec.AsyncClient(cluster.url) as client:
        calls = (client.prepare_compose(tmp_path, progress=lines.append) for _ in range(5))
        plan, *_ = await asyncio.gather(*calls)
        await client.prepare_compose(tmp_path, progress=lines.append)
        assert builds() == 1
        await client.remove_image(plan.services["a"]["image"])
        await client.prepare_compose(tmp_path, progress=lines.append)
        assert builds() == 2
        write(tmp_path, {"f": "changed"})
        async with await client.compose(tmp_path) as app:
            assert await app["b"].read("/f") == b"changed"


def test_the_model_and_the_plan_can_be_changed_before_they_run(client, tmp_path):
    project = load(write(tmp_path, "services: {app: {image: busybox, privileged: true}}"))
    project.model.services["app"].privileged = False
    plan = client.prepare_compose(project)
    plan.services["app"]["env"]["ADDED"] = "yes"
    with client.create_composition(plan.services, volumes=plan.volumes) as app:
        assert output(app["app"], "echo $ADDED") == ["yes"]


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ("command: sh -c 'echo broken; exit 3'", dsec.InvalidRequest, "broken"),
        ("platform: linux/s390x", dsec.InvalidRequest, "services.bad.platform"),
        ('build: {dockerfile_inline: "FROM busybox\\nRUN exit 7"}', dsec.BuildFailed, "7"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_nothing(client, tmp_path, keys, error, message):
    write(tmp_path, f"services: {{good: {{image: python}}, bad: {{image: busybox, {keys}}}}}")
    with pytest.raises(error, match=message):
        client.compose(tmp_path, job="failing")
    assert client.list(job="failing") == []


def test_the_commands_check_start_list_and_stop_a_file(cluster, client, tmp_path):
    file = write(tmp_path, "services: {app: {image: busybox}}") / "compose.yaml"
    assert cluster.json("compose", "config", "-f", file)["services"]["app"]["image"] == "busybox"
    with client.compose(file) as of_a_trainer:
        id = cluster.dsec("compose", "up", "-f", file).stdout.strip()
        assert {id, of_a_trainer.id} <= set(cluster.dsec("compose", "ls").stdout.split())
        file.write_text("services: {app: {image: busybox, privileged: true}}")
        refusal = cluster.dsec("compose", "config", "-f", file, check=False)
        assert (refusal.returncode, refusal.stdout) == (1, "")
        assert "services.app.privileged" in refusal.stderr
        assert cluster.dsec("compose", "down", "-f", file).stdout.split() == [id]
        assert of_a_trainer["app"].run("true").exit_code == 0


def test_up_takes_savepoints(cluster, client, tmp_path):
    file = write(tmp_path, "services: {app: {image: busybox}}") / "compose.yaml"
    id = cluster.dsec("compose", "up", "-f", file, "--savepoints").stdout.strip()
    with client.get_composition(id) as app:
        step = app["app"].run("touch /one").step
        assert [change.path for change in app.diff(step, service="app")] == ["/one"]


def test_importing_the_sdk_loads_no_yaml():
    subprocess.run(
        [sys.executable, "-c", "import dsec, sys; sys.exit('yaml' in sys.modules)"], check=True
    )
