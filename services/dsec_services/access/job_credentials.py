"""A proxy that checks the calls of job credentials, and forwards those that are allowed.

It encodes each call again from what it checked, so no receiver can parse it another way. The state
here has every running sandbox, since accounting admitted it.

Commands and files go straight to their node, which checks them itself. They come here only during
an upgrade, from a server or for a node of the last release.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from msgspec import Raw
from msgspec.structs import replace

from dsec_events.api import control_calls, node_calls, node_verbs, subjects, wire
from dsec_events.api.assignments import Heartbeat
from dsec_events.api.compositions import (
    ChangeComposition,
    CompositionRef,
    CreateComposition,
    Service,
)
from dsec_events.api.control_calls import Create, GetHistory, ReadPayload, Renew, SandboxRef
from dsec_events.api.follow import FollowJob
from dsec_events.api.grades import GradeRequest, Reward
from dsec_events.api.job_scope import JobScope
from dsec_events.api.notes import LateNote
from dsec_events.api.projects import WORKER_PREFIX, direct, scoped
from dsec_events.api.savepoint_calls import BuildLayer, DeltaCall, ReadDiffs, ReadSavepoints
from dsec_events.api.volumes import VolumeRef
from dsec_events.model.errors import InvalidRequest, NotFound, Unauthorized
from dsec_events.model.state import Project, State, node_role
from dsec_events.model.volumes import Directory
from dsec_layers.builtin import BUILTIN_IMAGES
from dsec_services.image_names import canonical, spellings
from dsec_services.runtime.service import Handler, Incoming, Outputs, Send
from dsec_services.volume_names import directories, unknown

_Create = TypeVar("_Create", bound=Create)

_REPLY_PREFIX = "returned."
"""Prefixes the caller's reply subject. The server lets no client use this prefix itself."""

_SandboxCall = (
    SandboxRef | Renew | Reward | LateNote | GetHistory | ReadPayload | ReadSavepoints | DeltaCall
)
_SANDBOX_CALLS: dict[str, type[_SandboxCall]] = {
    subjects.GET: SandboxRef,
    subjects.STOP: SandboxRef,
    subjects.PAUSE: control_calls.PauseOrResume,
    subjects.RESUME: control_calls.PauseOrResume,
    subjects.RENEW: Renew,
    subjects.REWARD: Reward,
    subjects.NOTE: LateNote,
    subjects.HISTORY: GetHistory,
    subjects.PAYLOAD: ReadPayload,
    subjects.SAVEPOINTS: ReadSavepoints,
    subjects.IMAGE_FROM_SAVEPOINT: BuildLayer,
    subjects.IMAGE_DIFF: ReadDiffs,
}


class JobCredentialProxy:
    def __init__(self, state: State) -> None:
        self._state = state
        self._relayed: dict[str, str] = {}
        """By node, the writer of an agent that does not check jobs' calls itself."""

    def routes(self) -> Mapping[str, Handler]:
        return {
            scoped(">"): self._forward,
            f"{_REPLY_PREFIX}>": self._forward_reply,
            **{direct(subjects.node_call(node, "*")): self._relay for node in self._relayed},
        }

    def receive_heartbeat(self, heartbeat: Heartbeat) -> None:
        if heartbeat.checks_jobs:
            self._relayed.pop(heartbeat.node, None)
        else:
            self._relayed[heartbeat.node] = heartbeat.writer

    def _relay(self, call: Incoming, now: float) -> Outputs:
        """Forward a call for an old agent, unless a new one has joined and may have run it."""
        _, id, name, _, verb = call.subject.split(".", 4)
        node = verb.split(".")[1]
        agent = self._state.roles.get(node_role(node))
        if agent is not None and agent.writer == self._relayed.get(node):
            yield from self._forward(replace(call, subject=scoped(verb, f"{id}.{name}")), now)

    def _forward(self, call: Incoming, now: float) -> Outputs:
        _, id, name, verb = call.subject.split(".", 3)
        project = self._state.project(id)
        if (credential := project.credentials.get(name)) is None or credential.job is None:
            raise Unauthorized(f"the credential {name} has been revoked. Ask for a new URL.")
        allowed = _Scope(credential.job, project, partial(directories, self._state, id)).check(
            verb, call
        )
        reply = call.reply and _REPLY_PREFIX + call.reply
        yield Send(subjects.served(verb, id), Raw(wire.encode(allowed, call.body)), reply)

    def _forward_reply(self, answer: Incoming, now: float) -> Outputs:
        if answer.head:  # else nobody listened, and the caller sends again
            message = Raw(wire.encode(Raw(answer.head), answer.body))
            yield Send(answer.subject.removeprefix(_REPLY_PREFIX), message)


@dataclass(frozen=True, slots=True)
class _Scope(JobScope):
    project: Project
    directories: Callable[[], dict[str, dict[str, Directory]]]

    def check(self, verb: str, call: Incoming) -> object:
        """Return the call as it may be forwarded, or raise."""
        if kind := _SANDBOX_CALLS.get(verb):
            args = call.parse(kind)
            self._check_id(args.id)
            if isinstance(args, GetHistory | ReadSavepoints):
                if args.id not in self.project.sandboxes:
                    # It is our group's id, which a forgotten sandbox of another job may have had.
                    raise NotFound(f"job {self.job} has no sandbox {args.id}")
                if args.max_serial is not None:
                    self._check_serial(args.id, args.max_serial)
            if isinstance(args, ReadPayload | Reward | DeltaCall) and args.serial is not None:
                self._check_serial(args.id, args.serial)
            return args
        match verb:
            case subjects.CREATE:
                return self._create(call.parse(Create))
            case subjects.COMPOSITION_CREATE:
                request = call.parse(CreateComposition)
                own = {*request.volumes}
                if request.guest_of:
                    self._composition(CompositionRef(id=request.guest_of))
                    if of_host := self.project.own_volumes.get(request.guest_of):
                        own.update(of_host.volumes)
                services = {name: self._create(s, own) for name, s in request.services.items()}
                for member in request.members(request.id) if request.id else ():
                    self._create(member, own)
                return replace(request, services=services)
            case subjects.COMPOSITION_GET:
                return self._composition(call.parse(CompositionRef))
            case (
                subjects.COMPOSITION_PAUSE | subjects.COMPOSITION_RESUME | subjects.COMPOSITION_STOP
            ):
                return self._composition(call.parse(ChangeComposition))
            case subjects.GRADE:
                return self._grade(call.parse(GradeRequest))
            case subjects.LIST:
                query = call.parse(control_calls.List)
                return replace(query, job=self._job(query.job))
            case subjects.FOLLOW:
                follow = call.parse(FollowJob)
                return replace(follow, job=self._job(follow.job), workers=False)
            case subjects.IMAGE_LIST:
                return call.parse(control_calls.Call)
            case subjects.IMAGE_INSPECT:
                return call.parse(control_calls.ImageRef)
            case subjects.VOLUME_GET:
                self._published((volume := call.parse(VolumeRef)).name)
                return volume
            case subjects.IMAGE_TAG:
                return self._tag(call.parse(control_calls.TagImage))
        match verb.split("."):
            case ["node", _, action] if action in node_verbs.BY_VERB:
                return self._node_call(call.parse(node_verbs.BY_VERB[action]))
        raise self.refusal(f"call {subjects.public(verb)}")

    def _composition(self, args: CompositionRef) -> CompositionRef:
        members = self.project.compositions.get(args.id, {}).values()
        if {each.spec.job for each in members} != {self.job}:
            raise NotFound(f"job {self.job} has no composition {args.id}")
        return args

    def _create(self, args: _Create, own_volumes: Collection[str] = ()) -> _Create:
        if args.id and args.id.startswith(WORKER_PREFIX):
            raise InvalidRequest(f"ids that start with {WORKER_PREFIX} are for rollout workers")
        self.check_network(args.network)
        # The project's networks may have other jobs on them.
        if args.networks and not (args.member or isinstance(args, Service)):
            raise self.refusal("use private networks outside a composition")
        for mount in args.volume_mounts():
            if mount.name in own_volumes:
                continue
            if mount.name in self.project.volumes:  # other jobs may use it
                raise self.refusal(f"mount the project's volume {mount.name}")
            if any(each.writable for each in self._published(mount.name)) and not mount.read_only:
                raise self.refusal(f"write to the published directory {mount.name}; add `:ro`")
        return replace(args, job=self._job(args.job))

    def _published(self, name: str) -> Collection[Directory]:
        """What nodes publish under this name. The project's own volumes count as unknown."""
        if name in self.project.volumes or not (nodes := self.directories().get(name)):
            raise unknown(name)
        return nodes.values()

    def _grade(self, args: GradeRequest) -> GradeRequest:
        self._check_id(args.id)
        self.check_not_paused(self._job_is_paused(args.id))
        self._create(wire.decode_call(wire.encode({"image": "i"} | args.options), Create))
        return replace(args, options=args.options | {"job": self.job})

    def _node_call(self, args: node_calls.NodeCall | node_calls.Entrust) -> object:
        for id in args.sandboxes if isinstance(args, node_calls.Entrust) else (args.sandbox,):
            self._check_id(id)
            self.check_node_call(args, self._job_is_paused(id))
        return args

    def _job_is_paused(self, id: str) -> bool:
        sandbox = self.project.sandboxes.get(id)
        return sandbox is not None and sandbox.pause_reason in ("job", "lease")

    def _tag(self, args: control_calls.TagImage) -> control_calls.TagImage:
        name, known = canonical(args.name), map(self.project.images.get, spellings(args.name))
        if name in BUILTIN_IMAGES or any(tag and tag.image != args.image for tag in known):
            raise self.refusal(f"move the name {name}")
        return args

    def _check_id(self, id: str) -> None:
        """Require that all that the id names is ours. It can name a sandbox, a group, or both."""
        sandbox = self.project.sandboxes.get(id)
        named = (id, sandbox.request) if sandbox else (id,)
        jobs = {
            self.project.requests[each].spec.job for each in named if each in self.project.requests
        }
        self.check_owner(id, jobs.pop() if len(jobs) == 1 else None)

    def _check_serial(self, id: str, serial: int) -> None:
        """Require the id's latest serial, as an earlier sandbox may have been another job's."""
        sandbox = self.project.sandboxes.get(id)
        if sandbox is None or sandbox.serial != serial:
            raise NotFound(f"job {self.job} has no sandbox {id} with the serial {serial}")

    def _job(self, job: str | None) -> str:
        if job not in (None, self.job):
            raise self.refusal(f"act in job {job}")
        return self.job
