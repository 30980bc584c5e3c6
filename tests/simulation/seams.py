"""Every place where the simulation reaches into the product. All the rest runs as it is."""

import contextlib
import functools
import logging
import random
import sys
import time
from types import SimpleNamespace

import pytest

from dsec_events.api import wire
from dsec_events.log import checkpoint
from dsec_events.transport import bus
from dsec_nodes.agent import node_agent, reconciler
from dsec_nodes.agent.admission import Admission
from dsec_services import serve
from dsec_services.runtime import checkpointer, failover
from tests.simulation import machine
from tests.simulation.network import Connection


class _NoFork:
    def __init__(self, work):
        work()

    async def wait(self):
        return True


class _Errors(logging.Handler):
    """A service logs what a call raises, and goes on."""

    def __init__(self, errors):
        super().__init__(logging.ERROR)
        self._errors = errors

    def emit(self, record):
        self._errors.append(record.exc_info[1] if record.exc_info else RuntimeError(record.msg))


@contextlib.contextmanager
def simulated(clock, network, rng, reached):
    def read_checkpoint(path, read=checkpoint.read):
        found = read(path)
        reached["restart from a checkpoint"] += 1
        return found

    seams = {
        wire: {"secrets": SimpleNamespace(token_hex=lambda size: rng.randbytes(size).hex())},
        bus: {"_Client": lambda: Connection(network)},
        serve: {
            "random": SimpleNamespace(Random=lambda: random.Random(rng.random())),
            "open_store": machine.Idle,
        },
        # Sooner than in earnest, so that a short run has several of each.
        checkpoint: {"MIN_INTERVAL_BYTES": 20_000, "read": read_checkpoint},
        failover: {"SILENT_TICKS": 6},
        checkpointer: {"Fork": _NoFork},
        reconciler: {"Journal": machine.Journal},
        node_agent: {
            "resources": machine.host_module(clock),
            "node_limits": machine.host_module(clock),
            "NodeFolder": lambda folder: folder,
            "Admission": functools.partial(Admission, clock=clock.monotonic),
            "EgressManager": machine.EgressManager,
            "ExecServer": machine.ExecServer,
            "LocalLayerSource": machine.LayerSource,
            "LayerSecrets": machine.LayerSecrets,
            "Meters": machine.Meters,
            "node_metrics": machine.Idle(),
        }
        | dict.fromkeys(["Audit", "CacheFolder", "CacheStats", "open_store"], machine.Idle)
        | dict.fromkeys(["DiskSpace", "LayerWaits"], machine.Idle),
    }
    with pytest.MonkeyPatch.context() as patch:
        for module, names in seams.items():
            for name, stand_in in names.items():
                patch.setattr(module, name, stand_in)
        for module in _readers_of_time():
            patch.setattr(module, "time", clock)
        patch.setattr(logging.root, "handlers", [_Errors(clock.errors)])
        logging.disable(logging.WARNING)
        try:
            yield
        finally:
            logging.disable(logging.NOTSET)


@functools.cache
def _readers_of_time():
    ours = [module for name, module in sys.modules.items() if name.startswith("dsec_")]
    return [module for module in ours if vars(module).get("time") is time]
