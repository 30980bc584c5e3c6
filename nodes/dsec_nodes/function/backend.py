"""Starts function sandboxes, and keeps a pool of warm containers for each image and size.

An earlier agent's slots leave their cgroups, which the container backend recovers as orphans.
"""

import asyncio
import itertools
import os
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from dsec_events.api import wire
from dsec_events.model.errors import InvalidRequest, Unavailable
from dsec_nodes.backend import Instance, Load, StartParams
from dsec_nodes.container import ContainerBackend
from dsec_nodes.function.instance import StatelessSandbox
from dsec_nodes.function.pool import UNUSED_SECONDS, Pool, pool_key
from dsec_nodes.function.preload import Checkpoints
from dsec_nodes.function.queue import CallQueue
from dsec_nodes.function.slot import Slot

HOSTNAME = "function"
MAX_NODE_WARM = 512
"""Warm containers on a node. A project at its limit gets one only when a call is waiting."""
MAX_CREATING = 16
_DRAIN_SECONDS = 1.0


class FunctionBackend:
    name = "function"

    def __init__(self, folder: Path, containers: ContainerBackend) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder = folder
        self._containers = containers
        self._pools: dict[tuple[object, ...], Pool] = {}
        # One for each `qos`: the kernel ranks those, so none should wait behind another here.
        self._queues: defaultdict[str, CallQueue] = defaultdict(CallQueue)
        self._checkpoints = Checkpoints()
        self._threads = ThreadPoolExecutor(MAX_CREATING, "function")
        self._agent_id = wire.new_id()  # an earlier agent's container may still hold its name
        self._numbers = itertools.count()
        self._draining = asyncio.create_task(self._drain())

    async def start(self, params: StartParams) -> Instance:
        if params.spec.network != "none":
            raise InvalidRequest("a function has no network; use the container backend for one")
        await self._pool(params).verify()
        record = self._folder / params.name
        try:
            return StatelessSandbox.create(record, params, self._pool, self._checkpoints)
        except OSError as error:
            raise Unavailable(f"cannot write {record}: {error}") from error

    async def recover(self) -> dict[str, Instance]:
        names = os.listdir(self._folder)
        recover = partial(StatelessSandbox.recover, pool=self._pool, checkpoints=self._checkpoints)
        return {name: recover(self._folder / name) for name in names}

    def load(self) -> Load:
        return Load(0.0, 0.0)  # the container backend counts the warm containers

    async def close(self) -> None:
        self._draining.cancel()
        await asyncio.gather(*(pool.close() for pool in self._pools.values()))
        self._threads.shutdown()

    def _pool(self, params: StartParams) -> Pool:
        key = pool_key(params)
        if key not in self._pools:
            has_capacity = partial(self._has_capacity, params.project)
            new_slot, queue = partial(self._new_slot, params), self._queues[params.spec.qos]
            self._pools[key] = Pool(new_slot, self._threads, has_capacity, queue)
        return self._pools[key]

    def _new_slot(self, params: StartParams) -> Slot:
        name = f"cell-{self._agent_id}-{next(self._numbers)}"  # "cell" means warm container
        params = replace(params, name=name, hostname=HOSTNAME, layers=params.distinct_layers)
        return Slot(params, self._containers)

    def _has_capacity(self, project: str) -> bool:
        """Whether a project may add a warm container: it must hold fewer than are still free."""
        free, held = MAX_NODE_WARM, 0
        for key, pool in self._pools.items():
            free -= len(pool.warm)
            held += len(pool.warm) if key[0] == project else 0
        return held < free

    async def _drain(self) -> NoReturn:
        while True:
            await asyncio.sleep(_DRAIN_SECONDS)
            self._checkpoints.drain()
            for key, pool in list(self._pools.items()):
                pool.drain(time.monotonic() - UNUSED_SECONDS)
                if pool.empty:
                    del self._pools[key]
