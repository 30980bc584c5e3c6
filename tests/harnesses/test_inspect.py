import json
import signal
from itertools import pairwise

import pytest

from dsec.harnesses.rewards import grader_name
from tests.cluster import until
from tests.harnesses.conftest import BROKEN_ENTRYPOINT, EXAMPLES, INSIDE

OURS = {"harness": "inspect"}
SHOW = "echo $PWD $GREETING $(cat /built 2>/dev/null)"
FILES = {
    "image/Dockerfile": "FROM python\nARG WORD=plain\nRUN echo $WORD > /built\nWORKDIR /app\n",
    "broken/Dockerfile": BROKEN_ENTRYPOINT,
    "conf/dsec.yaml": "dockerfile: ../image/Dockerfile\nbuild_args: {WORD: chosen}\npids: 99\n",
    "compose.yaml": """
        services:
          default:
            build: image
            command: sh -c 'echo served > /tmp/main'
            <<: {init: true, working_dir: /overridden}
            working_dir: /srv
            environment: [GREETING=hello, API_KEY]
            network_mode: none
            mem_limit: 0.25gb
            deploy: {resources: {limits: {cpus: 0.5}}}
        """,
    "app/site/index.html": "hello",
    "app/compose.yaml": """
        services:
          default: {image: busybox, command: tail -f /dev/null}
          agent:
            image: busybox
            command: tail -f /dev/null
            hostname: agent
            x-default: true
            x-local: true
            environment: [FLAG=$SAMPLE_METADATA_THE_FLAG, FORWARDED]
            networks: [inner]
            volumes: [shared:/shared]
            depends_on:
              web: {condition: service_healthy}
              setup: {condition: service_completed_successfully}
          setup:
            image: busybox
            command: sh -c 'echo set up >/shared/note'
            volumes: [shared:/shared]
          web:
            image: busybox
            command: httpd -f -p 8080 -h /site
            working_dir: /site
            networks: [inner]
            ports: [8080]
            volumes: [./site:/site:ro]
            storage_opt: {size: 16m}
            healthcheck: {test: "wget -qO- 127.0.0.1:8080", interval: 1s, retries: 60}
        networks: {inner: {internal: true}}
        volumes: {shared: }
        """,
    "pair.yaml": "services: {default: {image: busybox}, db: {image: busybox, command: sleep 600}}",
    "wrapped/dsec.yaml": "{compose: ../pair.yaml, network: none, pids: 77, env: {A: b}}",
    "failing.yaml": """
        services:
          default: {image: busybox}
          db: {image: busybox, command: sh -c 'echo no licence; exit 3'}
        """,
}
REFUSED = {
    "two.yaml": ("services: {a: {image: python}, b: {image: python}}", "no default service"),
    "mounts.yaml": ("services: {a: {image: python, volumes: ['/etc:/x']}}", "path on the host"),
    "host.yaml": ("services: {a: {image: python, network_mode: host}}", "network_mode (host"),
    "commanded.yaml": ("{compose: pair.yaml, command: [sleep]}", "in the Compose file"),
    "twice.yaml": (
        "services:\n  a:\n    image: python\n    network_mode: none\n    'network_mode': bridge",
        "`network_mode` is on line 4 and again on line 5",
    ),
    "twice.json": ('{"image": "python", "network": "none", "network": "open"}', "and again"),
    "merged.yaml": ("{image: python, <<: {network: none, network: open}}", "and again"),
    "typo.yaml": ("memory: 512", "memory"),
    "both.yaml": ("{image: python, dockerfile: Dockerfile}", "only one of"),
    "empty/compose.yaml": ("", "it is empty"),
    "empty/dsec.yaml": ("\ufeff# to do\r\n---\r\n", "it is empty"),
    "empty/compose.yml": ("name: a", "no `services`"),
    "blank.yaml": ("image:\nmemory_mb: 64", "is empty"),
    "quotes.yaml": ("image: ''", "is empty"),
    "context.yaml": ("context: image", "need a `dockerfile`"),
    "image/dsec.yaml": ("memory_mb: 64", "Dockerfile beside it"),
    "broken.yaml": ("{", "cannot use broken.yaml"),
}

SCORES = {"letter": "P", "word": "Yes", "digits": "0.25", "a b": 2, "prose": "fine", "none": None}


def within(*pairs):
    return [["within", {"service": service, "command": command}] for service, command in pairs]


def bash(*commands):
    return [["bash", {"command": command}] for command in commands]


def leftovers(client):
    builds = [image.name for image in client.list_images() if image.name.startswith("inspect")]
    return client.list(labels=OURS) + builds


@pytest.mark.slow
def test_all_of_inspects_own_checks_pass(harness, client):
    outcomes = harness.report("inspect_self_check.py")
    assert {name: why for name, why in outcomes.items() if why != "passed"} == {}
    assert len(outcomes) == 50
    assert leftovers(client) == []


@pytest.mark.slow
def test_the_example_is_scored_and_its_eval_is_a_job(harness, client):
    done = harness(
        "inspect", "eval", EXAMPLES / "inspect_task.py", "--sandbox=dsec", "--log-format=json"
    )
    (path,) = (harness.folder / "logs").glob("*count-words*.json")
    log = json.loads(path.read_text())
    assert log["results"]["scores"][0]["metrics"]["accuracy"]["value"] == 1
    assert "python:3.12-bookworm" in done.stdout + done.stderr
    made = client.list_info(job=f"inspect:{log['eval']['eval_id']}", state="ended")
    assert sorted((each.labels["task"], each.labels["sample"]) for each in made) == [
        ("count_words", "echo"),
        ("count_words", "fruit"),
    ]
    for info in made:
        (sample,) = (each for each in log["samples"] if each["id"] == info.labels["sample"])
        steps = client.history(info.id).steps
        notes = [each for each in steps if each.action.kind == "note"]
        assert [(each.id, each.action.data["role"]) for each in notes] == [
            (each["id"], each["role"]) for each in sample["messages"]
        ]
        asked, answered = next(p for p in pairwise(notes) if p[1].action.data["role"] == "tool")
        assert asked.action.data["tool_calls"]
        assert {each.action.kind for each in steps[asked.step : answered.step - 1]} == {"run"}
    assert leftovers(client) == []


@pytest.fixture(scope="module")
def evaluated(module_harness):
    for name, text in (FILES | {name: text for name, (text, _) in REFUSED.items()}).items():
        (module_harness.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (module_harness.folder / name).write_text(text)
    module_harness.env |= {"API_KEY": "not-for-the-log", "FORWARDED": "nor-this-0123456789"}
    looks = within(
        ("", "hostname; echo $FLAG $FORWARDED; cat /shared/note; wget -qO- web:8080"),
        ("web", "pwd"),
        ("setup", "true"),
    )
    wrecks = within(
        ("web", "cat /dev/zero >/fill; kill -9 -1"),
        ("", "wget -qO- web:8080 || echo gone"),
    )
    named = {"default": {"image": "busybox", "environment": {"A": "1_000 \U0001f600"}}}
    served = "until [ -s /tmp/main ]; do sleep 0.01; done; cat /tmp/main; echo $API_KEY"
    samples = {
        "dockerfile": ["image/Dockerfile", bash(SHOW)],
        "yaml": ["conf/dsec.yaml", bash(SHOW)],
        "object": [{"env": {"GREETING": "hi"}, "memory_mb": 128}, bash(SHOW)],
        "compose": ["compose.yaml", bash(SHOW, served)],
        "services": ["app/compose.yaml", [*looks, ["visit", {"service": "web"}]], {"the flag": 1}],
        "wrecked-sidecar": ["app/compose.yaml", wrecks, {"the flag": 2}],
        "lost-sidecar": ["pair.yaml", [["lose", {"service": "db"}]]],
        "failing-sidecar": ["failing.yaml", []],
        "wrapped": ["wrapped/dsec.yaml", within(("", "echo $A"), ("db", "echo $A"))],
        "compose-object": [{"services": named}, within(("", "echo $A"))],
        "scores": ["busybox", [], {"score": SCORES}],
        "mistakes": ["python", bash("echo \0", "head -c 11M /dev/zero", "echo on")],
        "fault": ["python", [["stop_sandbox", {}], *bash("true")]],
        "swallowed-fault": ["python", [["swallow", {"fault": "lost"}], *bash("true")]],
        "scorer-fault": ["python", []],
        "entrypoint": ["broken/Dockerfile", bash("true")],
        "wrecked": [
            {"disk_mb": 16, "workdir": "/work"},
            [
                *bash("kill -9 -1; kill -9 $$", "rm -r /work; ln -s loop /loop"),
                *(["write", {"path": path, "size": 1}] for path in ("/loop", "/bin/sh/x")),
                ["write", {"path": "/x" * 5000, "size": 1}],
                ["write", {"path": "/fill", "size": 17 << 20}],
                ["echo", {"size": 3 << 20}],
            ],
        ],
    }
    plan = {"samples": samples, "refused": [*REFUSED, "absent.yaml"]}
    return module_harness.report("inspect_tasks.py", json.dumps(plan))


def sandbox_of(client, evaluated, sample):
    job = f"inspect:{evaluated['eval']}"
    (info,) = client.list_info(job=job, labels={"sample": sample}, state="ended")
    return info


@pytest.mark.parametrize(
    ("sample", "shown", "settings"),
    [
        ("dockerfile", "/app plain\n", {"network": "none"}),
        ("yaml", "/app chosen\n", {"pids": 99}),
        ("object", "/ hi\n", {"image": "python", "memory_mb": 128}),
        ("compose", "/srv hello plain\n", {"cpus": 0.5, "memory_mb": 256, "network": "none"}),
    ],
)
def test_each_kind_of_configuration_is_honoured(client, evaluated, sample, shown, settings):
    assert evaluated["samples"][sample]["tools"][0] == shown
    info = sandbox_of(client, evaluated, sample)
    assert {name: getattr(info, name) for name in settings} == settings


def test_a_compose_file_has_its_command_run_and_its_keys_kept_out_of_the_log(client, evaluated):
    assert evaluated["samples"]["compose"]["tools"][1] == "served\nnot-for-the-log\n"
    history = repr(client.history(sandbox_of(client, evaluated, "compose").id))
    assert "served" in history
    assert "not-for-the-log" not in history


def members_of(client, evaluated, sample):
    job = f"inspect:{evaluated['eval']}"
    found = client.list_info(job=job, labels={"sample": sample}, state="ended")
    return {each.service: each for each in found}


def rewards_of(client, id):
    rows = client.sql("select name, reward from rewards where sandbox_id = ?", [id])
    return {row["name"]: row["reward"] for row in rows}


def test_each_running_service_of_a_compose_file_is_a_sandbox(client, evaluated):
    assert evaluated["samples"]["services"]["tools"] == [
        "agent\n1 nor-this-0123456789\nset up\nhello",
        "/site\n",
        "no such service",
        "hello",
    ]
    members = members_of(client, evaluated, "services")
    assert {name: each.network for name, each in members.items()} == {
        "agent": "none",
        "web": "none",
        "default": "open",
        "setup": "open",
    }
    assert "nor-this" not in repr(client.history(members["agent"].id))
    assert rewards_of(client, members["agent"].id) == {"careless": 1}
    assert leftovers(client) == []


def test_a_compose_file_takes_options_from_a_dsec_yaml(client, evaluated):
    assert evaluated["samples"]["wrapped"]["tools"] == ["b\n", "\n"]
    members = members_of(client, evaluated, "wrapped").values()
    assert [(each.network, each.pids) for each in members] == [("none", 77)] * 2


def test_a_compose_config_keeps_its_text(evaluated):
    assert evaluated["samples"]["compose-object"]["tools"] == ["1_000 \U0001f600\n"]


def test_a_model_that_wrecks_a_sidecar_is_scored(evaluated):
    wrecked = evaluated["samples"]["wrecked-sidecar"]
    assert (wrecked["tools"][1], wrecked["error"], wrecked["scored"]) == ("gone\n", None, True)


def test_the_scores_that_are_numbers_become_rewards(client, evaluated):
    assert rewards_of(client, sandbox_of(client, evaluated, "scores").id) == {
        "careless": 1,
        "given_letter": 0.5,
        "given_word": 1,
        "given_digits": 0.25,
        grader_name("given_a b"): 2,
    }


def test_the_models_mistakes_are_shown_to_it(evaluated):
    assert evaluated["samples"]["mistakes"] == {
        "tools": ["parsing", "limit", "on\n"],
        "error": None,
        "scored": True,
    }


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        ("fault", "SandboxEnded"),
        ("swallowed-fault", "SandboxLost"),
        ("scorer-fault", "SandboxLost"),
        ("entrypoint", "no licence"),
        ("lost-sidecar", "SandboxLost"),
        ("failing-sidecar", "no licence"),
    ],
)
def test_what_is_not_the_models_doing_is_an_error_and_is_not_scored(
    client, evaluated, sample, cause
):
    assert cause in evaluated["samples"][sample]["error"]
    assert not evaluated["samples"][sample]["scored"]
    assert evaluated["mean"] == 1
    assert not any(rewards_of(client, m.id) for m in members_of(client, evaluated, sample).values())


def test_a_model_that_wrecks_its_sandbox_is_told_so_and_is_scored(evaluated):
    wrecked = evaluated["samples"]["wrecked"]
    assert (wrecked["error"], wrecked["scored"]) == (None, True)
    assert wrecked["tools"][2:] == ["unknown"] * 5


def test_a_sample_that_names_no_limits_gets_most_of_the_node(client, evaluated):
    node = client.status().nodes[0].capacity
    info = sandbox_of(client, evaluated, "dockerfile")
    assert (info.cpus, info.memory_mb) == (node.cpus, node.memory_mb * 3 // 4)


@pytest.mark.slow
def test_a_transient_fault_that_a_tool_swallows_is_an_error_too(harness, cluster, client):
    harness.env["NODE_PID"] = str(cluster.pid("node"))
    samples = {"away": ["python", [["swallow", {"fault": "away"}]]], "calm": ["python", []]}
    plan = {"samples": samples, "options": {"max_samples": 1, "sandbox_cleanup": False}}
    report = harness.report("inspect_tasks.py", json.dumps(plan))
    harness("inspect", "sandbox", "cleanup", "dsec")
    seen = report["samples"]
    recorded = [rewards_of(client, sandbox_of(client, report, name).id) for name in samples]
    assert recorded == [{}, {"careless": 1}]
    assert "Unavailable" in seen["away"]["error"]
    assert (seen["away"]["scored"], seen["calm"]["scored"]) == (False, True)


def test_what_cannot_be_honoured_is_refused_by_name(evaluated):
    for name, (_, cause) in REFUSED.items():
        assert cause in evaluated["refusals"][name]
    assert "No such file" in evaluated["refusals"]["absent.yaml"]


@pytest.mark.slow
def test_inspects_own_tools_are_injected(harness):
    calls = [
        ["text_editor", {"command": "create", "path": "/tmp/note", "file_text": "written"}],
        *bash("cat /tmp/note"),
    ]
    plan = {"samples": {"editor": ["python", calls]}}
    report = harness.report("inspect_tasks.py", json.dumps(plan))
    assert report["samples"]["editor"]["tools"][1] == "written"


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_eval_is_cleaned_up(harness, client, ending):
    def waiting():
        return sum("sleep 600" in repr(each.steps()) for each in client.list(labels=OURS)) == 2

    task = f"{INSIDE / 'inspect_tasks.py'}@waits"
    with harness.spawn("inspect", "eval", task, "--display=plain") as process:
        try:
            until(waiting, 150)
        finally:
            process.send_signal(ending)
            process.communicate(timeout=60)
    if ending == signal.SIGKILL:
        first, _ = client.list(labels=OURS)
        harness("inspect", "sandbox", "cleanup", "dsec", first.id)
        assert len(client.list(labels=OURS)) == 1
        with client.create("busybox") as bystander:
            harness("inspect", "sandbox", "cleanup", "dsec")
            assert bystander.info().state == "running"
    assert leftovers(client) == []
