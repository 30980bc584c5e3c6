"""Tasks whose samples each have a sandbox, and the tool calls that the mock model is to make."""

import json
import math
import sys
from contextlib import suppress

import inspect_ai
from injected import kill_init, node_away
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, mean, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, text_editor, tool
from inspect_ai.util import SandboxEnvironmentSpec, sandbox

import dsec
from dsec.harnesses.inspect_ai import DsecConfig, DsecEnvironment
from dsec.harnesses.inspect_ai.config import mebibytes, resolve

MOCK = "mockllm/model"


def script(messages, *_):
    calls = json.loads(messages[0].text)
    done = sum(message.role == "tool" for message in messages)
    if done < len(calls):
        output = ModelOutput.for_tool_call(MOCK, *calls[done])
    else:
        output = ModelOutput.from_content(MOCK, "done")
    output.usage = ModelUsage()
    return output


@tool
def stop_sandbox():
    async def execute():
        """Ends the sandbox behind Inspect's back."""
        await sandbox().as_type(DsecEnvironment).sandbox.stop()
        return "stopped"

    return execute


@tool
def swallow():
    async def execute(fault: str):
        """Meets a fault, and hides it from Inspect.

        Args:
            fault: `lost` or `away`.
        """
        handle = sandbox().as_type(DsecEnvironment).sandbox
        with suppress(Exception):
            if fault == "lost":
                await kill_init(handle)
                await sandbox().exec(["sleep", "600"])
            with node_away(handle):
                await sandbox().write_file("/note", "")
        return "failed"

    return execute


@tool
def write():
    async def execute(path: str, size: int):
        """Writes a file, as a task's own tool might.

        Args:
            path: Where.
            size: How many bytes.
        """
        await sandbox().write_file(path, "x" * size)
        return "written"

    return execute


@tool
def echo():
    async def execute(size: int):
        """Runs a long command.

        Args:
            size: How many bytes.
        """
        return (await sandbox().exec(["echo", "x" * size])).returncode

    return execute


@scorer(metrics=[mean()])
def careless():
    """Gives 1, or 0 if it cannot look into the sandbox."""

    async def score(state, target):
        try:
            if state.sample_id == "scorer-fault":
                await kill_init(sandbox().as_type(DsecEnvironment).sandbox)
                await sandbox().exec(["sleep", "600"])
        except Exception:
            return Score(value=0)
        return Score(value=1)

    return score


def scripted(samples):
    tools = [bash(timeout=600), text_editor(), stop_sandbox(), swallow(), write(), echo()]
    return Task(
        dataset=samples,
        solver=[use_tools(tools), generate()],
        scorer=careless(),
        model=get_model(MOCK, custom_outputs=script),
        fail_on_error=False,
    )


def sample(id, config, calls):
    spec = SandboxEnvironmentSpec("dsec", DsecConfig(**config) if type(config) is dict else config)
    return Sample(id=id, input=json.dumps(calls), target="done", sandbox=spec)


@task
def waits():
    return scripted([sample(n, "python", [["bash", {"command": "sleep 600"}]]) for n in (1, 2)])


def refusal(config):
    try:
        resolve(config)
    except dsec.InvalidRequest as error:
        return str(error)
    return None


def size(text):
    try:
        return mebibytes(text)
    except ValueError:
        return None


if __name__ == "__main__":
    plan = json.loads(sys.argv[1])
    samples = [sample(id, *rest) for id, rest in plan["samples"].items()]
    (log,) = inspect_ai.eval(scripted(samples), display="none", **plan.get("options", {}))
    assert log.status == "success", log.error
    seen = {
        each.id: {
            "tools": [
                m.error.type if m.error else m.text for m in each.messages if m.role == "tool"
            ],
            "error": each.error and each.error.message,
            "scored": any(not math.isnan(score.value) for score in (each.scores or {}).values()),
        }
        for each in log.samples
    }
    refusals = {config: refusal(config) for config in plan.get("refused", [])}
    sizes = {text: size(text) for text in plan.get("sizes", [])}
    report = {"eval": log.eval.eval_id, "samples": seen, "refusals": refusals, "sizes": sizes}
    print(json.dumps(report | {"mean": log.results.scores[0].metrics["mean"].value}))
