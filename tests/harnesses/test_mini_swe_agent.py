import json
import uuid

import pytest

import dsec
from tests.harnesses.conftest import BROKEN_ENTRYPOINT, EXAMPLES, INSIDE
from tests.images import oci
from tests.images.flaky_registry import flaky_registry

OURS = {"harness": "mini-swe-agent"}
DONE = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
SERVING = 'FROM python\nENTRYPOINT ["sh", "-c", "echo $* >/started; exec \\"$@\\"", "sh"]\n'


def build(client, folder, name, dockerfile):
    (folder / "context").mkdir(exist_ok=True)
    (folder / "context/Dockerfile").write_text(dockerfile)
    return client.build_image(folder / "context", name).name


@pytest.mark.slow
def test_the_example_grades_its_batch_and_leaves_nothing(harness, client):
    lines = harness("python", EXAMPLES / "swe_batch.py").stdout.splitlines()
    results = {row["task"]: row for row in map(json.loads, lines)}
    assert {task: row["reward"] for task, row in results.items()} == {
        "pages": 1,
        "slug": 1,
        "leap": 0,
    }
    assert "+    return -(-items // size)" in results["pages"]["patch"]
    job = results["pages"]["job"]
    assert len(client.list(job=job, state="ended")) == 8  # with the graders, and two baselines
    assert client.list(job=job) == []
    query = """
        select coalesce(action ->> '$.data.role', kind) as what
        from steps join sandboxes using (serial)
        where job = ? and labels['task'] = 'leap' and reward is not null order by step"""
    turns = ["assistant", "run", "user"] * 3
    expected = ["run", "system", "user", *turns, "assistant", "run", "exit", "snapshot"]
    assert [row["what"] for row in client.sql(query, [job])] == expected
    assert [image.name for image in client.list_images() if job in image.name] == []


@pytest.fixture(scope="module")
def seen(module_harness, cluster):
    module_harness.env["API_KEY"] = "not-for-the-log"
    job = uuid.uuid4().hex
    with dsec.Client(cluster.url) as client:
        build(client, module_harness.folder, f"{job}:broken", BROKEN_ENTRYPOINT)
        build(client, module_harness.folder, f"{job}:serving", SERVING)
    return module_harness.report("mini_actions.py", job) | {"job": job}


def test_a_command_gives_its_streams_in_order_and_its_exit_code(seen):
    assert seen["order"] == {"output": "a\nb\nc\n", "returncode": 3, "exception_info": ""}
    assert seen["failed_submit"]["returncode"] == 1
    assert seen["system"] == "Linux"


def test_forwarded_variables_arrive_and_are_not_logged(client, seen):
    assert seen["settings"]["output"] == "/made 1 not-for-the-log\n"
    assert "not-for-the-log" not in repr(client.history(seen["kept"]))


@pytest.mark.parametrize(("action", "cause"), [("timeout", "timed out"), ("nul", "NUL")])
def test_the_models_mistakes_are_shown_to_it(seen, action, cause):
    assert seen[action]["returncode"] == -1
    assert cause in seen[action]["exception_info"]


def test_a_daemon_outlives_the_timeout_of_its_command(seen):
    assert (seen["daemon_started"]["returncode"], seen["daemon"]) == (-1, "1\n")


def test_a_fault_of_the_platform_is_raised_and_not_shown_to_the_model(seen):
    assert seen["fault"].startswith("SandboxEnded")
    assert seen["roles"] == ["system", "user", "assistant", "exit"]


def test_a_model_that_wrecks_its_sandbox_causes_no_exception(seen):
    assert seen["wrecked"] == [None] * 6


def test_the_entrypoint_is_started_as_under_docker_and_its_failure_is_an_error(seen):
    assert seen["served"] == "sleep 2h\n"
    assert "exited with code 3" in seen["entrypoint"]
    assert "no licence" in seen["entrypoint"]


def test_an_environment_that_names_no_limits_gets_most_of_the_node(client, seen):
    node, info = client.status().nodes[0].capacity, client.get(seen["kept"]).info()
    assert (info.cpus, info.memory_mb) == (node.cpus, node.memory_mb * 3 // 4)


@pytest.mark.slow
@pytest.mark.parametrize(("job", "limits"), [(None, (1, 2048)), ("run", (2, 4096))])
def test_several_such_environments_fit_under_a_quota(harness, client, job, limits):
    project = f"quota-{uuid.uuid4().hex[:8]}"
    url = client.create_project(project, cpus=8, memory_mb=16384 if job else 8192)
    harness.env["DSEC_URL"] = client.issue_credential("one", project=project, job=job)
    script = (
        "from dsec.harnesses.mini_swe_agent import DsecEnvironment as E\n"
        "four = [E(job='run', start_timeout=30) for _ in range(4)]\n"
    )
    harness("python", "-c", script)
    with dsec.Client(url) as own:
        made = own.list_info(job="run", state="ended")
    client.remove_project(project)
    assert [(each.cpus, each.memory_mb) for each in made] == [limits] * 4


def test_a_bad_configuration_fails_before_the_agent_starts(seen):
    assert "busybox: it has no bash" in seen["no_bash"]
    assert "Did you mean python?" in seen["no_image"]
    assert "run_args" in seen["no_setting"]


def test_a_sandbox_ends_when_its_environment_is_dropped_or_at_exit(client, seen):
    assert seen["dropped"] == "stopped"
    assert client.get(seen["kept"]).info().end_reason == "stopped"
    assert client.list(job=seen["job"]) == []


def scripted_model(harness, command, kind="deterministic"):
    output = {"role": "assistant", "content": "", "extra": {"actions": [{"command": command}]}}
    model = {"model_name": "script", "model_class": kind, "outputs": [output]}
    model["observation_template"] = "{{output.output}}"
    (harness.folder / "model.yaml").write_text(json.dumps({"model": model}))
    return "model.yaml"


@pytest.mark.slow
def test_mini_takes_the_class_by_name(harness, client):
    harness(
        *("mini", "--environment-class", "dsec.harnesses.mini_swe_agent.DsecEnvironment"),
        *("-c", "mini.yaml", "-c", "environment.cwd=/repo"),
        *("-c", scripted_model(harness, f"echo {DONE}; pwd")),
        *("--task", "Where are you?", "--yolo", "--exit-immediately", "--output", "run.json"),
    )
    info = json.loads((harness.folder / "run.json").read_text())["info"]
    assert info["submission"] == "/repo\n"
    assert client.get(info["sandbox_id"]).info().end_reason == "stopped"


OUR_RUNNER = ("python", "-m", "dsec.harnesses.swebench")
OWN_RUNNER = (
    *("mini-extra", "swebench"),
    *("--environment-class", "dsec.harnesses.mini_swe_agent.DsecEnvironment"),
)


def run_batch(harness, runner, images, command):
    """Each instance's prediction, after a run of the instances that have these images."""
    (harness.folder / "dataset").mkdir(exist_ok=True)
    rows = (
        json.dumps({"instance_id": id, "image_name": image, "problem_statement": f"please {id}"})
        for id, image in images.items()
    )
    (harness.folder / "dataset/test.jsonl").write_text("\n".join(rows))
    harness.env["PYTHONPATH"] = str(INSIDE)
    harness(
        *(*runner, "--subset", "./dataset", "--split", "test", "--workers", "2", "--output", "out"),
        *("-c", "swebench.yaml", "-c", scripted_model(harness, command, "mini_faults.Unlucky")),
        *("-c", 'environment.interpreter=["sh", "-c"]'),
    )
    predictions = json.loads((harness.folder / "out/preds.json").read_text())
    return {id: row["model_patch"] for id, row in predictions.items()}


@pytest.mark.slow
def test_the_batch_runner_gives_each_instance_its_image_and_a_fault_no_prediction(harness, client):
    images = {
        id: build(client, harness.folder, f"instance-{id}", f"FROM python\nENV WHICH={id}")
        for id in ("first", "lose")
    }
    images["broken"] = build(client, harness.folder, "instance-broken", BROKEN_ENTRYPOINT)
    harness.env["LOSE"] = "lose"
    predictions = run_batch(harness, OWN_RUNNER, images, f"echo {DONE}; echo $WHICH $PWD")
    assert predictions == {"first": "first /testbed\n"}
    assert client.list(labels=OURS) == []


@pytest.mark.slow
def test_a_failed_pull_leaves_no_prediction_and_a_rerun_makes_it(harness, tmp_path):
    layout = oci.Layout(tmp_path / "layout")
    path = layout.index(v=layout.image(oci.busybox()))
    failures = {"/once/manifests/": [503], "/down/manifests/": [503] * 6}
    with oci.registry(tmp_path) as address, flaky_registry(address, failures) as proxy:
        for id in ("once", "down"):
            oci.skopeo_copy("--dest-tls-verify=false", f"oci:{path}:v", f"docker://{address}/{id}")
        images = {id: f"{proxy}/{id}:latest" for id in ("once", "down")}
        command = f"echo {DONE}; echo patch"
        assert run_batch(harness, OUR_RUNNER, images, command) == {"once": "patch\n"}
        assert run_batch(harness, OUR_RUNNER, images, command) == dict.fromkeys(images, "patch\n")
