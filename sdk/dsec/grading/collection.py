"""Takes the snapshots that hold a rollout's files for one grade. A refusal is a `FileError`."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import msgspec

from dsec import snapshots
from dsec._transport.node_client import NodeClient
from dsec.grading import alone, submission
from dsec.grading.composed import copies, first_start
from dsec.grading.composed.layout import Layout, loaded_paths
from dsec.grading.composed.observation import Observation
from dsec.grading.composed.review import Review, Rules, split_paths
from dsec.grading.graders import Graders
from dsec.grading.submission import Files
from dsec.members import Members, digest_of, size_of
from dsec_events.api import node_calls
from dsec_events.api.grades import GradeRequest
from dsec_events.model.errors import Error, InvalidRequest, NotFound, SandboxEnded
from dsec_events.model.steps import Ending, Submission

MAX_DROPPED_ELSEWHERE = 100


@dataclass(frozen=True, slots=True)
class Collection:
    graders: Graders
    id: str
    """The same id gives the same snapshots again."""

    async def from_live(self, node: NodeClient) -> Files:
        if not (member := self.graders.rollout.spec.get("member")):
            return await self._of_lone_sandbox(node)
        members = await Members.describe(self.graders.connection, member["composition"])
        if member["service"] not in members:
            raise SandboxEnded(f"sandbox {node.sandbox} has ended", reason="stopped")
        return await self.from_members(members)

    async def from_layers(self) -> Files:
        """Collect the files from a new sandbox that has the rollout's changes as a layer."""
        async with self.graders.holding(self.graders.rollout.image.layers) as copy:
            return await self._of_lone_sandbox(copy)

    async def after_end(self, ended: Error) -> Files:
        """Collect an ended rollout's files, from its last snapshot."""
        layers = self.graders.rollout.image.layers
        try:
            return await self.from_layers()
        except NotFound as gone:
            if not any(layer in str(gone) for layer in layers):
                raise
            raise NotFound(f"{ended}, and its files are no longer stored: {gone}") from None

    async def _of_lone_sandbox(self, node: NodeClient) -> Files:
        graders, request, rollout = self.graders, self.graders.request, self.graders.rollout
        if request.live:
            raise InvalidRequest(f"sandbox {request.id} is in no composition, so nothing is `live`")
        asked = await self._ask(node, request)
        alone.check_networks(request, rollout.spec)
        mounts, notes = await alone.mounts(graders.connection, request, rollout.spec, asked)
        ending = await self._submit(node, asked)
        files = submission.files_of(asked, ending, graders.command, rollout.kept)
        return replace(files, mounts=mounts, notes=notes)

    async def from_members(self, members: Members) -> Files:
        """Save the whole composition, and review the member's changes, in its volumes too."""
        graders, spec = self.graders, self.graders.rollout.spec
        command, options, service = graders.command, graders.options, spec["member"]["service"]
        request, elsewhere = split_paths(graders.request)
        asked = await self._ask(members[service].node, request)
        loaded = [*loaded_paths(request, command, graders.env)]
        layout = await Layout.find(members, service, asked, loaded)
        asked = msgspec.structs.replace(asked, mounts=layout.shared())
        rules = Rules.of(layout, asked, elsewhere)
        job = request.options.get("job", spec["job"])
        first = await first_start.saved(graders.connection, rules, options, job)
        review = Review(rules, first, request.max_bytes)
        saved = await submission.within_quota(partial(review.save, self.id), options.start_timeout)
        files = submission.files_of(asked, saved.endings[service], command, None)
        if layout.reviewed:
            created, now = (map(digest_of, each.extra) for each in (first, saved))
            async with graders.holding((*files.base, *created, *files.changes, *now)) as copy:
                ending = await self._submit(copy, asked, size_of(first.endings[service]))
            files = submission.files_of(asked, ending, command, files.submitted)
            saved = replace(saved, endings=saved.endings | {service: ending})
        around = {
            "grade": copies.as_graded(layout, saved, options.secrets),
            "baseline": copies.as_baseline(layout, saved, options.secrets),
        }
        elsewhere_too = islice(review.dropped_elsewhere(saved).items(), MAX_DROPPED_ELSEWHERE)
        dropped = files.submitted.dropped | dict(elsewhere_too)
        return replace(
            files,
            submitted=msgspec.structs.replace(files.submitted, dropped=dropped),
            around=around,
            notes=layout.notes(),
            services=await Observation.make(graders.connection, request, review, saved),
        )

    async def _ask(self, node: NodeClient, request: GradeRequest) -> Submission:
        graders = self.graders
        path = graders.env.get("PATH")
        return await submission.ask(node, graders.rollout, request, graders.command, path)

    async def _submit(self, node: NodeClient, asked: Submission, free_bytes: int = 0) -> Ending:
        call = node_calls.Snapshot(
            sandbox=node.sandbox,
            submission=asked,
            max_bytes=self.graders.request.max_bytes,
            free_bytes=free_bytes,
        )
        take = partial(snapshots.take, node, call, self.id)
        return (await submission.within_quota(take, self.graders.options.start_timeout))[1]
