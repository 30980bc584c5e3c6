"""What a job's credential may do. Each of its calls comes here, and goes on only if it is allowed.

What goes on is written anew from what was checked, so no receiver can read it another way. The
fold here has every sandbox that runs, since accounting admitted it.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec import Raw
from msgspec.structs import replace

from dsec_events import calls, grades, requests, subjects, wire
from dsec_events.errors import InvalidRequest, NotFound, Unauthorized, Unavailable
from dsec_events.network import BUS_SERVICE, Network, parse
from dsec_events.projects import WORKER_PREFIX, scoped
from dsec_events.state import Project, State
from dsec_layers.builtin import BUILTIN_IMAGES
from dsec_services.service import Handler, Incoming, Outputs, Send

_RETURN = "returned."
"""Goes before the caller's reply subject, which the server lets no client give as its own."""

_ABOUT_A_SANDBOX: dict[
    str,
    type[
        requests.Identify | requests.Renew | grades.Reward | requests.Recall | requests.ReadPayload
    ],
] = {
    subjects.GET: requests.Identify,
    subjects.STOP: requests.Identify,
    subjects.PAUSE: requests.Change,
    subjects.RESUME: requests.Change,
    subjects.RENEW: requests.Renew,
    subjects.REWARD: grades.Reward,
    subjects.HISTORY: requests.Recall,
    subjects.PAYLOAD: requests.ReadPayload,
}


class Scopes:
    def __init__(self, state: State) -> None:
        self._state = state

    def routes(self) -> Mapping[str, Handler]:
        return {scoped(">"): self._pass_on, f"{_RETURN}>": self._pass_back}

    def _pass_on(self, call: Incoming, now: float) -> Outputs:
        _, id, name, verb = call.subject.split(".", 3)
        project = self._state.project(id)
        if (credential := project.credentials.get(name)) is None or credential.job is None:
            raise Unauthorized(f"the credential {name} has been revoked. Ask for a new URL.")
        allowed = _Scope(project, credential.job).check(verb, call)
        reply = call.reply and _RETURN + call.reply
        yield Send(subjects.served(verb, id), Raw(wire.encode(allowed, call.body)), reply)

    def _pass_back(self, answer: Incoming, now: float) -> Outputs:
        if answer.head:  # else nobody listened, and the caller sends again
            message = Raw(wire.encode(Raw(answer.head), answer.body))
            yield Send(answer.subject.removeprefix(_RETURN), message)


@dataclass(frozen=True, slots=True)
class _Scope:
    project: Project
    job: str

    def check(self, verb: str, call: Incoming) -> object:
        """The call as it may go on."""
        if kind := _ABOUT_A_SANDBOX.get(verb):
            asked = call.parse(kind)
            self._own(asked.id)
            if isinstance(asked, requests.Recall) and asked.id not in self.project.sandboxes:
                # It is our group's id, which a forgotten sandbox of another job may have had.
                raise NotFound(f"job {self.job} has no sandbox {asked.id}")
            if isinstance(asked, requests.ReadPayload | grades.Reward) and asked.serial is not None:
                self._latest(asked.id, asked.serial)
            return asked
        match verb:
            case subjects.CREATE:
                return self._create(call.parse(requests.Create))
            case subjects.GRADE:
                return self._grade(call.parse(grades.GradeRequest))
            case subjects.LIST:
                query = call.parse(requests.List)
                return replace(query, job=self._job(query.job))
            case subjects.IMAGE_LIST:
                return call.parse(requests.Call)
            case subjects.IMAGE_INSPECT:
                return call.parse(requests.NameImage)
            case subjects.IMAGE_TAG:
                return self._tag(call.parse(requests.TagImage))
        match verb.split("."):
            case ["node", _, action] if action in calls.BY_VERB:
                return self._node_call(call.parse(calls.BY_VERB[action]))
        raise self._refusal(f"call {subjects.public(verb)}")

    def _create(self, asked: requests.Create) -> requests.Create:
        if asked.id and asked.id.startswith(WORKER_PREFIX):
            raise InvalidRequest(f"ids that start with {WORKER_PREFIX} are for rollout workers")
        self._network(asked.network)
        return replace(asked, job=self._job(asked.job))

    def _grade(self, asked: grades.GradeRequest) -> grades.GradeRequest:
        self._own(asked.id)
        self._let_sleep(asked.id)
        self._create(wire.decode_call(wire.encode({"image": "i"} | asked.options), requests.Create))
        return replace(asked, options=asked.options | {"job": self.job})

    def _node_call(self, asked: calls.NodeCall | calls.Entrust) -> object:
        for id in asked.sandboxes if isinstance(asked, calls.Entrust) else (asked.sandbox,):
            self._own(id)
        if not isinstance(asked, calls.Entrust | calls.Wait | calls.Output | calls.ReadConsole):
            self._let_sleep(asked.sandbox)
        if isinstance(asked, calls.SetNetwork):
            self._network(asked.network)
        if isinstance(asked, calls.Snapshot) and asked.key is not None:
            raise self._refusal("give a layer a key, by which the project's builds would find it")
        return asked

    def _let_sleep(self, id: str) -> None:
        """A worker's last call must not wake what was paused with it. It is sent again later."""
        sandbox = self.project.sandboxes.get(id)
        if sandbox is not None and sandbox.pause_reason in ("job", "lease"):
            raise Unavailable(f"job {self.job} is paused, and its own credential cannot wake it")

    def _tag(self, asked: requests.TagImage) -> requests.TagImage:
        name = asked.name.removesuffix(":latest")
        known = self.project.images.get(name)
        if name in BUILTIN_IMAGES or (known and known.image != asked.image):
            raise self._refusal(f"move the name {name}")
        return asked

    def _own(self, id: str) -> None:
        """An id can name a sandbox, a group, or one of each. All that it names must be ours."""
        sandbox = self.project.sandboxes.get(id)
        named = (id, sandbox.request) if sandbox else (id,)
        jobs = {
            self.project.requests[each].spec.job for each in named if each in self.project.requests
        }
        if jobs != {self.job}:
            raise NotFound(f"job {self.job} has no sandbox {id}")
        if id.startswith(WORKER_PREFIX):
            raise self._refusal("touch a rollout worker")

    def _latest(self, id: str, serial: int) -> None:
        """An earlier sandbox with this id may have been another job's."""
        sandbox = self.project.sandboxes.get(id)
        if sandbox is None or sandbox.serial != serial:
            raise NotFound(f"job {self.job} has no sandbox {id} with the serial {serial}")

    def _job(self, job: str | None) -> str:
        if job not in (None, self.job):
            raise self._refusal(f"act in job {job}")
        return self.job

    def _network(self, network: Network) -> None:
        try:
            rules, services = parse(() if isinstance(network, str) else network)
        except ValueError as error:
            raise InvalidRequest(str(error)) from None
        if network == "open" or rules or services.get(BUS_SERVICE):
            raise self._refusal("give a sandbox any network but the operator's named services")

    def _refusal(self, act: str) -> Unauthorized:
        return Unauthorized(f"this credential is for job {self.job} only, and cannot {act}")
