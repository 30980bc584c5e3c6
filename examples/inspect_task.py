"""An Inspect AI task with a tool call. It needs a cluster, and `pip install ".[inspect]"`.

    inspect eval examples/inspect_task.py --sandbox dsec

Inspect's mock model follows a script: it runs one command, and answers with the output.
"""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessage, ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import match
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash

MOCK = "mockllm/model"


def script(messages: list[ChatMessage], *_: object) -> ModelOutput:
    if messages[-1].role == "tool":
        output = ModelOutput.from_content(MOCK, messages[-1].text)
    else:
        output = ModelOutput.for_tool_call(MOCK, "bash", {"command": "wc -l < /data/sorted"})
    output.usage = ModelUsage()  # or the mock model would download a tokenizer
    return output


@task
def count_words() -> Task:
    samples = [
        Sample(
            id=name,
            input="How many lines has /data/sorted?",
            files={"/data/words": "\n".join(words.split())},
            setup="sort -u /data/words > /data/sorted",
            target=target,
        )
        for name, words, target in [("fruit", "fig plum fig pear", "3"), ("echo", "ha ha", "1")]
    ]
    return Task(
        dataset=samples,
        solver=[use_tools(bash(timeout=60)), generate()],
        scorer=match(),
        model=get_model(MOCK, custom_outputs=script),
    )
