"""The rules for a job's credential that accounting and nodes both apply. No I/O."""

from dataclasses import dataclass

from dsec_events.api import node_calls
from dsec_events.api.node_calls import Entrust, NodeCall, Output, ReadConsole, Stats, Wait
from dsec_events.api.projects import WORKER_PREFIX
from dsec_events.model.errors import InvalidRequest, NotFound, Unauthorized, Unavailable
from dsec_events.model.network import BUS_SERVICE, Network, parse

_WakesNothing = (
    Entrust
    | Wait
    | Output
    | ReadConsole
    | Stats
    | node_calls.Note
    | node_calls.MaskJson
    | node_calls.ListRunning
    | node_calls.ReadWatch
    | node_calls.WatchMain
)


@dataclass(frozen=True, slots=True)
class JobScope:
    """What the credential of `job` may do. Each check raises if the call is not allowed."""

    job: str

    def check_owner(self, id: str, job: str | None) -> None:
        """Require that the sandbox `id`, whose job is `job`, is ours and is not a worker."""
        if job != self.job:
            raise NotFound(f"job {self.job} has no sandbox {id}")
        if id.startswith(WORKER_PREFIX):
            raise self.refusal("touch a rollout worker")

    def check_not_paused(self, job_is_paused: bool) -> None:
        """Keep a worker's last call from waking a paused job. The worker retries later."""
        if job_is_paused:
            raise Unavailable(f"job {self.job} is paused, and its own credential cannot wake it")

    def check_node_call(self, call: NodeCall | Entrust, job_is_paused: bool) -> None:
        """Check a call on one of the job's own sandboxes."""
        if not isinstance(call, _WakesNothing):
            self.check_not_paused(job_is_paused)
        if isinstance(call, node_calls.SetNetwork):
            self.check_network(call.network)
        if isinstance(call, node_calls.JoinNetwork):
            raise self.refusal("join a private network")
        if isinstance(call, node_calls.Snapshot) and call.key is not None:
            raise self.refusal("give a layer a key, by which the project's builds would find it")

    def check_network(self, network: Network) -> None:
        try:
            rules, services = parse(() if isinstance(network, str) else network)
        except ValueError as error:
            raise InvalidRequest(str(error)) from None
        if network == "open" or rules or services.get(BUS_SERVICE):
            raise self.refusal("give a sandbox any network but the operator's named services")

    def refusal(self, act: str) -> Unauthorized:
        return Unauthorized(f"this credential is for job {self.job} only, and cannot {act}")
