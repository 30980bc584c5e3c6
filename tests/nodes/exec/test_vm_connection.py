"""Sessions on a simulated machine: a real container, whose streams break as a machine's do."""

import asyncio
import socket
from contextlib import suppress
from types import SimpleNamespace

import pytest

from dsec_events.api import node_calls, subjects, wire
from dsec_events.api.assignments import AttemptRef
from dsec_events.api.control_calls import LayerInfo
from dsec_events.log.stream import TRAJECTORIES, Stream
from dsec_events.model.errors import (
    Conflict,
    InvalidRequest,
    NotFound,
    OutcomeUnknown,
    SandboxEnded,
)
from dsec_events.model.spec import Image, Spec, Vmm
from dsec_events.transport.bus import Bus
from dsec_layers.store import FolderStore
from dsec_nodes.audit import Audit
from dsec_nodes.backend import PageOutResult
from dsec_nodes.exec import ExecServer, Journal, Journals
from dsec_nodes.guest import channel, reconnecting
from tests.waiting import eventually

IMAGE = Image(layers=("sha256:" + "0" * 64,))


class SimulatedMachine:
    vmm, suspended, own_disk, refusal = Vmm("none", "none"), False, False, None

    def __init__(self, container):
        self.container, self.streams, self.console = container, [], b""
        for name in ("network_namespace", "copy_changes", "freeze", "memory_mb", "destroy"):
            setattr(self, name, getattr(container, name))
        for name in ("usage", "cpu_times", "set_cpu_weight", "threads", "disk", "footprint"):
            setattr(self, name, getattr(container, name))

    def cut(self):
        while self.streams:
            with self.streams.pop() as stream, suppress(OSError):
                stream.shutdown(socket.SHUT_RDWR)

    async def connect(self):
        assert not self.suspended
        if self.refusal:
            raise self.refusal
        stream = await self.container.connect()
        self.streams.append(stream.dup())
        return stream

    async def page_out(self):
        self.cut()
        self.suspended = True
        return PageOutResult(1, 0)

    async def thaw(self):
        self.suspended = False
        await self.container.thaw()

    async def save(self, key):
        self.cut()

    async def read_console(self, offset):
        return offset, self.console[offset:]

    async def write_console(self, data):
        self.console += data

    def require_alive(self):
        pass

    async def screenshot(self):
        return b"PNG"


class Box:
    def __init__(self, session):
        self.session = session

    async def ask(self, kind, reply=node_calls.StepState, **fields):
        answer = self.session.answer(kind(sandbox="s", **fields), memoryview(b""))
        head, body = wire.split(await asyncio.wait_for(answer, 20))
        return wire.decode_reply(head, reply), bytes(body)

    async def do(self, kind, **fields):
        result = (await self.ask(kind, wait=20, **fields))[0].result
        if result and result.problem:
            raise result.problem.exception()
        return result

    async def run(self, command, **fields):
        result = await self.do(node_calls.Run, command=command, **fields)
        return result and result.stdout and result.stdout.data

    async def sleep(self):
        await self.session.workload.freeze()
        await self.session.workload.page_out()


@pytest.fixture
async def node(nats_url, tmp_path, backend, start_params):
    bus = await Bus.connect(nats_url)
    await Stream(bus, TRAJECTORIES).ensure()
    server = ExecServer(bus, "n", FolderStore(tmp_path / "store"), Audit("n", record=None))
    ready, broken, journals = asyncio.Event(), [], Journals(tmp_path / "journals")
    serving = asyncio.create_task(server.run(ready.set))
    await ready.wait()
    machine = SimulatedMachine(await backend.start(start_params()))

    async def image_service(message):
        await bus.publish(message.reply, wire.encode(LayerInfo(IMAGE.layers[0], 1)))

    async def open_session(serial=1, origin=None, fresh_fork=False, **spec):
        sandbox, journal = AttemptRef("p", "s", serial, 1), Journal(journals, str(serial))
        if fresh_fork:
            journal.inherit(sandbox, origin, journals.fork_point("p", origin))
        spec = Spec(image="x", backend="vm", origin=origin, **spec)
        session = await server.open(
            *(sandbox, spec, IMAGE, machine, journal, broken.append),
            fresh_fork=fresh_fork,
            wake=lambda: session.workload.thaw(),
        )
        return Box(session)

    await bus.subscribe(subjects.stored(), image_service)
    yield SimpleNamespace(
        open_session=open_session, machine=machine, broken=broken, journals=journals
    )
    serving.cancel()
    await asyncio.wait([serving])
    machine.cut()
    await bus.close()
    journals.secret_store.discard()
    journals.close()


async def test_work_goes_on_after_a_sleep_in_which_calls_are_answered(node, monkeypatch):
    box = await node.open_session()
    await box.run("cd /tmp", shell="a")
    await box.run("read line; echo $line; stty size", background=True, tty=True, id="c")
    await box.ask(node_calls.Read, node_calls.PipeChunk, pipe="p", path="/bin/busybox")
    with monkeypatch.context() as impatient:
        await box.sleep()
        impatient.setattr(channel, "STALL_SECONDS", 0)
        impatient.setattr(reconnecting, "EXTRA_STALL_SECONDS", 0)
        (spans, _), (state, _), _ = await asyncio.gather(
            box.ask(node_calls.Output, node_calls.Spans, id="c", wait=0.01),
            box.ask(node_calls.Wait, id="c", wait=0.01),
            box.ask(node_calls.Resize, node_calls.Done, id="c", rows=7, columns=9),
        )
    assert (spans.last, state.result, node.machine.suspended) == (False, None, True)
    await box.do(node_calls.Feed, process="c", input=b"hi\n")
    assert (await box.do(node_calls.Wait, id="c")).stdout.data == b"hi\r\nhi\r\n7 9\r\n"
    assert await box.run("pwd", shell="a") == b"/tmp\n"
    assert (await box.ask(node_calls.Pull, node_calls.PipeChunk, pipe="p", offset=1))[1].startswith(
        b"ELF"
    )
    assert node.broken == []


@pytest.mark.parametrize("lossless", [False, True])
async def test_what_was_written_before_a_sleep_can_be_read_in_it(node, lossless):
    box = await node.open_session()
    await box.run("echo one; touch /said; cat", background=True, lossless=lossless, id="c")
    await box.run("until test -e /said; do :; done")
    await box.sleep()
    spans, data = await box.ask(node_calls.Output, node_calls.Spans, id="c", stdout=1)
    assert (spans.stdout.offset, data, node.machine.suspended) == (1, b"ne\n", True)
    await box.do(node_calls.Feed, process="c", input=b"two")
    assert (await box.ask(node_calls.Output, node_calls.Spans, id="c", stdout=4))[1] == b"two"
    await box.do(node_calls.Feed, process="c", close=True)
    assert (await box.do(node_calls.Wait, id="c")).stdout.data == b"one\ntwo"


async def test_a_signal_on_its_way_into_a_sleep_is_sent_once(node):
    box = await node.open_session()
    await box.run("sleep 100", background=True, id="c")
    guest = box.session.executor.init
    signal = asyncio.create_task(guest.signal(1, 18))
    await asyncio.sleep(0)
    await box.session.workload.page_out()
    await asyncio.wait_for(signal, 20)  # asleep: so it was not kept for the next stream
    assert node.machine.suspended


async def test_the_next_agent_resumes_a_sleeping_machine_and_can_end_it(node):
    box = await node.open_session()
    await box.run("cat", background=True, id="c")
    await box.sleep()
    box.session.detach()
    box = await node.open_session()
    await box.session.workload.freeze()
    assert await box.run("cat", background=True, id="c") is None
    assert node.machine.suspended
    await box.do(node_calls.Feed, process="c", input=b"still here", close=True)
    assert (await box.do(node_calls.Wait, id="c")).stdout.data == b"still here"

    await box.run("cat", background=True)
    await box.sleep()
    box.session.close()
    assert (box.session.trajectory.live, node.broken) == ({}, [])


async def test_a_stream_that_breaks_unasked_loses_the_machine(node):
    await node.open_session()
    node.machine.cut()
    await eventually(lambda: node.broken)


async def test_a_fork_takes_over_commands_and_masks_its_parents_secrets(node):
    parent = await node.open_session(secret_names=("KEY",))
    parent.session.set_secrets({"KEY": "hunter2"}, {})
    await parent.run("true", id="over")
    await parent.run("x=1", shell="a")
    await parent.run("read _; echo $KEY", background=True, id="c")
    await parent.ask(node_calls.Read, node_calls.PipeChunk, pipe="p", path="/bin/busybox")
    box = parent
    for serial in (2, 3):  # the container stands in for its own copy, and then for that one's
        origin = (await box.do(node_calls.Snapshot, memory=True)).origin
        assert await box.run("echo on") == b"on\n"
        box.session.detach()
        box = await node.open_session(serial, origin, fresh_fork=True)
    box.session.detach()
    box = await node.open_session(3, origin)  # as the next agent

    assert await box.run("echo $x$KEY", shell="a") == b"1hunter2\n"
    assert await box.run("echo [$KEY]") == b"[]\n"
    await box.do(node_calls.Feed, process="c", input=b"\n")
    state, _ = await box.ask(node_calls.Wait, id="c", wait=20)
    assert (state.step, state.result.stdout.data) == (1, b"hunter2\n")
    await eventually(lambda: not box.session.trajectory.live)
    assert Journal(node.journals, "3").find("c").result.stdout.data == b"*******\n"
    with pytest.raises(NotFound):
        await box.ask(node_calls.Pull, node_calls.PipeChunk, pipe="p", offset=0)
    with pytest.raises(InvalidRequest, match="no memory that this project saved"):
        node.journals.fork_point("other", origin)
    fork_point = node.journals.fork_point("p", origin)
    with pytest.raises(InvalidRequest, match="parent's `hide`"):
        fork_point.check(Spec(image="x", backend="vm", hide=("/a",)), IMAGE)
    with pytest.raises(InvalidRequest, match="layers of its snapshot"):
        fork_point.check(fork_point.spec, Image(layers=("sha256:" + "1" * 64,)))


async def test_what_is_typed_at_a_console_arrives_and_is_not_recorded(node):
    box = await node.open_session()
    for _ in range(2):
        await box.do(node_calls.WriteConsole, id="typed", input=b"swordfish\r", typed=True)
    await box.do(node_calls.WriteConsole, id="piped", input=b"ls\n")
    assert node.machine.console == b"swordfish\rls\n"
    typed, piped = (box.session._context.find(id).action for id in ("typed", "piped"))
    assert (typed.withheld, typed.content.size, typed.content.data) == (True, 0, b"")
    assert (piped.withheld, piped.content.data) == (False, b"ls\n")


async def test_a_users_own_guest_may_have_no_agent_and_may_reboot(node, monkeypatch):
    node.machine.own_disk, node.machine.refusal = True, ConnectionRefusedError()
    box = await node.open_session()
    with monkeypatch.context() as impatient:
        impatient.setattr(reconnecting, "AGENT_SECONDS", 0.05)
        impatient.setattr(reconnecting, "_TRY_SECONDS", 0)
        with pytest.raises(Conflict, match="install it in the disk image"):
            await box.run("true")
    await box.do(node_calls.WriteConsole, input=b"root\n")
    assert (await box.ask(node_calls.ReadConsole, node_calls.Span, offset=1))[1] == b"oot\n"
    assert (await box.ask(node_calls.Screenshot, node_calls.Done))[1] == b"PNG"
    with pytest.raises(InvalidRequest, match="disk image"):
        await box.do(node_calls.Snapshot)

    node.machine.refusal = None
    await box.run("sleep 100", background=True, id="c")
    node.machine.cut()
    with pytest.raises(OutcomeUnknown, match="reboot"):
        await box.do(node_calls.Wait, id="c")
    assert (await box.run("echo back"), node.broken) == (b"back\n", [])

    node.machine.refusal = ProcessLookupError()
    node.machine.cut()
    with suppress(OutcomeUnknown, SandboxEnded):
        await box.run("true")
    await eventually(lambda: node.broken)
