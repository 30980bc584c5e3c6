"""A step of a function's sandbox: files in, one command, and files out, all in a fresh cell."""

import errno
import functools
import itertools
import posixpath
from collections.abc import Callable
from dataclasses import replace as replace_fields

from msgspec.structs import replace

from dsec_events import calls, steps, wire
from dsec_events.calls import CHUNK_BYTES, VOID, unescape
from dsec_events.errors import InvalidRequest, NotFound, Unavailable
from dsec_events.steps import Ending, Payload, Step
from dsec_nodes.function.instance import StatelessSandbox, Visit
from dsec_nodes.guest import GuestClosed, GuestViolation, applets
from dsec_nodes.sessions.berth import Berth
from dsec_nodes.sessions.execution import QUICK_SECONDS, Execution
from dsec_nodes.sessions.faults import check_faults
from dsec_nodes.sessions.journal import Journal
from dsec_nodes.sessions.payloads import Payloads
from dsec_nodes.sessions.programs import PIPES, printable

FILE_MODE = 0o755
READ_SECONDS = 60.0
"""For one file that is asked for."""

_STATELESS = (calls.Wait, calls.Output, calls.Collect, calls.Put, calls.Describe)
_KNOWN_AS = {calls.Outline.verb: "grade"}
"""What users know a call by, where its own verb would tell them nothing."""


def check_call(berth: Berth, call: calls.NodeCall) -> None:
    """Refuse what needs state of a function's sandbox, and a function's arguments of any other."""
    sandbox = berth.identity.id
    if not isinstance(berth.instance, StatelessSandbox):
        if isinstance(call, calls.Run) and (call.files or call.outputs):
            raise InvalidRequest(
                f"`files` and `outputs` are for the function backend; sandbox {sandbox} keeps its "
                "files, so use `write` and `read`"
            )
        return
    if isinstance(call, calls.Run):
        asked = [name for name in ("shell", "background", "tty") if getattr(call, name)]
    else:
        asked = [] if isinstance(call, _STATELESS) else [_KNOWN_AS.get(call.verb, call.verb)]
    if asked:
        raise InvalidRequest(
            f"sandbox {sandbox} is a function's, which is stateless and has no `{asked[0]}`; "
            "give a call its `files` and `outputs`, or use the container backend"
        )


async def receive_files(payloads: Payloads, project: str, call: calls.Run) -> dict[str, Payload]:
    files = {}
    for path, given in call.files.items():
        if isinstance(given, bytes):
            files[path] = await payloads.keep(given)
        else:
            files[path] = await payloads.claim(project, given)
    return files


async def collect(payloads: Payloads, journal: Journal, call: calls.Collect) -> bytes:
    result = step.result if (step := journal.find(call.id)) else None
    if result is None or (file := result.files.get(call.path)) is None:
        raise NotFound(f"step {call.id!r} has given no file {call.path!r}")
    data = await payloads.read(file, min(call.offset, file.size), CHUNK_BYTES)
    return wire.encode(calls.Piece(last=call.offset + len(data) >= file.size, closed=True), data)


async def perform(
    berth: Berth, payloads: Payloads, step: Step, run: steps.AnyAction, announce: Callable[[], None]
) -> Ending:
    """`announce` is called once at most, when the call turns out to be slow."""
    assert isinstance(berth.instance, StatelessSandbox)
    assert isinstance(run, steps.Run)
    async with berth.instance.visit() as visit:
        call = _Call(berth, payloads, visit, step, run, functools.cache(announce))
        try:
            ending = await call.perform()
        except (GuestClosed, GuestViolation) as error:  # the next call has another cell
            lost = f"the call's cell broke, so it has no result: {printable(error)}"
            raise Unavailable(lost, reason=VOID) from None
    await check_faults(berth.fault_since, step.started_at)
    return replace(ending, cpu_seconds=round(visit.usage.cpu_seconds, 6))


class _Call:
    def __init__(
        self,
        berth: Berth,
        payloads: Payloads,
        visit: Visit,
        step: Step,
        run: steps.Run,
        announce: Callable[[], None],
    ) -> None:
        self._berth = berth
        self._payloads = payloads
        self._guest = visit.guest
        self._turn = visit.turn
        self._step = step
        self._run = run
        self._announce = announce
        self._handles = itertools.count(PIPES)

    async def perform(self) -> Ending:
        for path, content in self._run.files.items():
            write = steps.Write(
                path=self._place(path), content=content, mode=FILE_MODE, user=self._run.user
            )
            handle = next(self._handles)
            await self._do(handle, write)
            await self._guest.release(handle)
        async with self._turn():
            ending = await self._do(self._step.step, self._run)
        if not self._run.outputs:
            return ending
        await self._guest.sweep(self._step.step)  # or what it left running could still write
        files, missing, room = {}, {}, self._run.max_files_bytes
        for path in dict.fromkeys(self._run.outputs):
            if isinstance(found := await self._read(unescape(self._place(path)), room), str):
                missing[path] = found
            else:
                files[path], room = await self._payloads.keep(found), room - len(found)
        return replace(ending, files=files, missing=missing)

    def _place(self, path: str) -> str:
        return posixpath.join(self._run.cwd or "", path)

    async def _do(self, handle: int, action: steps.Run | steps.Write) -> Ending:
        step = replace(self._step, action=action)
        execution = Execution(step, handle, self._guest, self._payloads)
        program = self._berth.defaults.program(action)
        ending = await execution.perform(program, self._announce, self._berth.deadline)
        if execution.was_refused:
            for refusal in await self._guest.refusals():
                self._berth.recorder.audit.note(self._berth.identity, *refusal)
        return ending

    async def _read(self, path: str, room: int) -> bytes | str:
        """A file, or the name of the errno that says why not: that is the workload's doing."""
        applet = self._berth.defaults.placed(applets.read(path), path, self._run.user)
        applet = replace_fields(applet, timeout=READ_SECONDS)
        handle, data = next(self._handles), bytearray()
        progress = await self._guest.spawn(handle, applet, wait=QUICK_SECONDS)
        data += progress.stdout.data
        while len(data) <= room and not progress.done:
            ended = progress.stdout.last  # so only its exit is still to come
            progress = await self._guest.poll(
                handle, len(data), wait=QUICK_SECONDS, until_end=ended
            )
            data += progress.stdout.data
        await self._guest.release(handle)
        if len(data) > room or (ending := progress.exit) is None:
            return "EFBIG"
        if ending.failure is not None:
            return errno.errorcode.get(ending.failure.errno, "EIO")
        if ending.exit_code != 0:
            return "ETIMEDOUT" if ending.timed_out else "EINTR"
        return bytes(data)
