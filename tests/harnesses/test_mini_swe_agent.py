import json
import uuid

import pytest

from tests.harnesses.conftest import EXAMPLES

OURS = {"harness": "mini-swe-agent"}
DONE = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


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
    assert len(client.list(job=job, state="ended")) == 6  # with the graders
    assert client.list(job=job) == []
    assert [image.name for image in client.list_images() if job in image.name] == []


@pytest.fixture(scope="module")
def seen(module_harness):
    module_harness.env["API_KEY"] = "not-for-the-log"
    job = uuid.uuid4().hex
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


def test_a_fault_of_the_platform_is_raised_and_not_shown_to_the_model(seen):
    assert seen["fault"].startswith("SandboxEnded")
    assert seen["roles"] == ["system", "user", "assistant", "exit"]


def test_a_bad_configuration_fails_before_the_agent_starts(seen):
    assert "busybox: it has no bash" in seen["no_bash"]
    assert "Did you mean python?" in seen["no_image"]
    assert "run_args" in seen["no_setting"]


def test_a_sandbox_ends_when_its_environment_is_dropped_or_at_exit(client, seen):
    assert seen["dropped"] == "stopped"
    assert client.get(seen["kept"]).info().end_reason == "stopped"
    assert client.list(job=seen["job"]) == []


def scripted_model(harness, command):
    output = {"role": "assistant", "content": "", "extra": {"actions": [{"command": command}]}}
    model = {"model_name": "script", "model_class": "deterministic", "outputs": [output]}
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


@pytest.mark.slow
def test_the_batch_runner_gives_each_instance_its_image(harness, client, tmp_path):
    instances = []
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "Dockerfile").write_text(f"FROM python\nENV WHICH={name}")
        image = client.build_image(tmp_path / name, f"instance-{name}").name
        instances.append({"instance_id": name, "image_name": image, "problem_statement": "?"})
    (tmp_path / "dataset").mkdir()
    (tmp_path / "dataset/test.jsonl").write_text("\n".join(map(json.dumps, instances)))
    harness(
        *("python", "-m", "dsec.harnesses.swebench", "--subset", "./dataset", "--split", "test"),
        *("-c", "swebench.yaml", "-c", scripted_model(harness, f"echo {DONE}; echo $WHICH $PWD")),
        *("--workers", "2", "--output", "out"),
    )
    predictions = json.loads((tmp_path / "out/preds.json").read_text())
    assert {name: row["model_patch"] for name, row in predictions.items()} == {
        "first": "first /testbed\n",
        "second": "second /testbed\n",
    }
    assert client.list(labels=OURS) == []
