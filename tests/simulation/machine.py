"""A model of all that lies below the node agent: its host, its disk and its sandboxes."""

import asyncio
import io
from types import SimpleNamespace

from dsec_events.model.errors import InvalidRequest, Unavailable
from dsec_events.model.spec import FEATURES, Capacity, Usage
from dsec_nodes.backend import Load, PageOutResult
from dsec_nodes.host.contention import CpuTimes
from dsec_nodes.host.resources import Memory

MEMORY_MB = 16_384


class Idle:
    """Stands in for a part that has no say in which sandboxes run. Its methods do nothing."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, name):
        waits = name in ("run", "keep_sampling", "keep_reporting")
        return self._wait if waits else Idle

    async def _wait(self, *_):
        await asyncio.Event().wait()


class EgressManager(Idle):
    async def adopt(self, sandboxes):
        pass

    def recover(self, sandbox, instance, network, is_member):
        return None


class Meters(Idle):
    def close(self, sandbox, counted):
        return counted


class LayerSource(Idle):
    async def files(self, layers):
        return (), None, ()

    def serves(self, mount):
        return True


class LayerSecrets(Idle):
    async def of(self, layers, files):
        return ()


class Instance:
    disk = None

    def __init__(self, machine, params):
        self.machine, self.name = machine, params.name
        self.key = params.project, params.hostname
        self.alive, self.frozen = True, False
        self.session = None

    async def freeze(self):
        await self.machine.take_time()
        self.frozen = True

    async def thaw(self):
        await self.machine.take_time()
        self.frozen = False

    def thaw_commands(self):
        """No composition here has a guest, so none are frozen."""

    async def page_out(self):
        await self.machine.take_time()
        return PageOutResult(50.0, 1.0)

    def memory_mb(self):
        return 51.0

    def cpu_times(self):
        return CpuTimes()

    async def destroy(self):
        self.alive = False
        await self.machine.take_time()
        self.machine.instances.pop(self.name, None)
        return Usage(cpu_seconds=1.0)


class Session(Idle):
    savepoints = None
    has_other_secrets = False

    def __init__(self, instance, on_broken, wake, now):
        self.workload, self.on_broken, self.idle_since = instance, on_broken, now
        self.wake = wake

    async def recover(self):
        pass

    def delays_pause(self):
        return False

    def close(self, lost=None):
        self.workload.session = None


class ExecServer:
    def __init__(self, *_):
        pass

    async def run(self, serving):
        serving()

    async def open(self, sandbox, spec, image, instance, journal, *, on_broken, wake, **_):
        machine = instance.machine
        await machine.take_time()
        if not instance.alive:
            raise OSError("its init is dead")
        machine.on_served(instance)
        instance.session = Session(instance, on_broken, wake, machine.clock.now)
        return instance.session


class Journals:
    def __init__(self):
        self.kept, self.pauses = {}, {}

    def records(self):
        return dict(self.kept)

    def begin(self, name, record):
        self.kept[name] = record

    async def delete(self, name, has_savepoints=False):
        self.kept.pop(name, None)
        self.pauses.pop(name, None)


class Journal:
    def __init__(self, journals, name):
        self._pauses, self._name = journals.pauses, name

    def network(self):
        return None

    def pause(self):
        return self._pauses.get(self._name)

    def save_pause(self, report):
        self._pauses[self._name] = report


class File(io.BytesIO):
    """The outbox's path, and the file that it opens."""

    def open(self, *_, **__):
        return self

    def read_bytes(self):
        return self.getvalue()

    def write(self, data):
        self.seek(0, io.SEEK_END)
        return super().write(data)

    def close(self):
        pass


class Folder(Idle):
    def __init__(self):
        self.outbox, self.log = File(), None

    def belong_to(self, log):
        self.log = log


class Machine:
    """It outlives its agents, and is their backend."""

    def __init__(self, name, clock, rng, on_served):
        self.name, self.clock, self.rng, self.on_served = name, clock, rng, on_served
        self.slots = rng.randint(2, 5)
        self.swap_mb = rng.choice([0, 4096])
        self.failing = 0.0
        """The part of its starts that fail."""
        self.short_until = 0.0
        self.instances = {}
        self.folder, self.journals = Folder(), Journals()

    def sessions(self):
        return [each.session for each in self.instances.values() if each.session]

    def lose_agent(self):
        for instance in self.instances.values():
            instance.session = None

    def lose_power(self):
        for instance in self.instances.values():
            instance.alive = False
        self.folder.outbox.truncate(0)  # it is never synced

    async def take_time(self):
        await asyncio.sleep(0.001 + 0.3 * self.rng.random() ** 4)

    async def start(self, params):
        if self.rng.random() < self.failing:
            await self.take_time()
            raise self.rng.choice([Unavailable, Unavailable, InvalidRequest])("it did not start")
        instance = self.instances[params.name] = Instance(self, params)
        await self.take_time()
        return instance

    async def recover(self):
        return dict(self.instances)

    def load(self):
        return Load(0.0, 51.0 * len(self.instances))

    def memory(self):
        available_mb = 100 if self.clock.now < self.short_until else MEMORY_MB // 2
        return Memory(MEMORY_MB, available_mb, self.swap_mb, self.swap_mb)


def host_module(clock):
    """Stands in for `dsec_nodes.host.resources`, and for `node_limits`."""
    return SimpleNamespace(
        capacity=lambda _, backends, sandboxes, **limits: Capacity(
            features=FEATURES,
            backends=backends,
            cpus=8,
            memory_mb=MEMORY_MB,
            disk_mb=1 << 20,
            sandboxes=sandboxes,
        ),
        cores=lambda: 8,
        memory=lambda: clock.running.machine.memory(),
        stalled_percent=lambda: 0.0,
        disk_free_mb=lambda _: 1 << 20,
    )
