"""Records a harness's scores as the rewards of the agent's sandbox."""

import hashlib
import math
import re
from collections.abc import Mapping

import dsec

MAX_GRADER = 64

_UNUSABLE = re.compile(r"(?<=^grade)-|[^A-Za-z0-9_-]")
"""What a grader's name cannot hold. Those that start with `grade-` are dsec's own graders."""


async def record(sandbox: dsec.AsyncSandbox, harness: str, scores: Mapping[str, float]) -> None:
    """Record each finite score under its name. NaN is a harness's word for no score."""
    for name, value in scores.items():
        if math.isfinite(value):
            metadata = {"harness": harness, "score": name}
            grader = grader_name(name)  # the metadata quotes nothing of the sandbox
            await sandbox.record_reward(value, grader=grader, metadata=metadata, secrets={})


def grader_name(score: str) -> str:
    """Return a valid name for a score's grader. One that had to change ends in a hash."""
    usable = _UNUSABLE.sub("_", score)
    if usable == score and 0 < len(score) <= MAX_GRADER:
        return score
    digest = hashlib.sha256(score.encode(errors="surrogatepass")).hexdigest()[:8]
    return f"{usable[: MAX_GRADER - len(digest) - 1]}_{digest}"
