"""Records an agent's messages as soon as Harbor has its logs, and before it moves them away.

Harbor tells an environment nothing of this, so it wraps a private method, as `verifier_hook` does.
"""

from harbor.models.trial.result import StepResult, TrialResult
from harbor.trial.trial import Trial

from dsec.harnesses.harbor.environment import DsecEnvironment

_original_sync = Trial._sync_agent_output


async def _sync_agent_output(self: Trial, target: TrialResult | StepResult) -> None:
    await _original_sync(self, target)
    if isinstance(environment := getattr(self, "agent_environment", None), DsecEnvironment):
        await environment.record_messages()


Trial._sync_agent_output = _sync_agent_output  # type: ignore[method-assign]
