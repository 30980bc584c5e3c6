"""The gateway's containers by id and name: a cache of the sandboxes that have a record."""

import asyncio
import re
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import msgspec
from aiohttp import web

import dsec
from dsec_gateways.docker.container import RECORD, Container, Record, amended
from dsec_gateways.docker.events import Events
from dsec_gateways.docker.translation import GATEWAY, NAME

_HEX = re.compile(r"[0-9a-f]{1,64}")
_NAME = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9_.-]{1,254}")
_AMENDMENTS = f"""
    SELECT sandbox_id, (note -> '{RECORD}')::VARCHAR AS changes FROM notes
    WHERE list_contains(string_split(?, ' '), sandbox_id) AND changes IS NOT NULL
    ORDER BY note_number
"""
_ENDED_UNASKED = """
    SELECT id FROM sandboxes
    WHERE labels['dsec.gateway'] = 'docker' AND end_reason != 'stopped' AND ready_at IS NOT NULL
    AND epoch(ended_at) > epoch(now()) - 3600
"""
_IDS_PER_QUERY = 1000
_MAX_DROPPED = 10_000


class Containers:
    """A gateway sees the containers of its own job, whichever gateway has created them."""

    def __init__(
        self,
        client: dsec.AsyncClient,
        job: str | None,
        events: Events,
        on_adopted: Callable[[Container], Awaitable[None]],
    ) -> None:
        self._client, self._job, self._events, self._on_adopted = client, job, events, on_adopted
        self._by_id: dict[str, Container] = {}
        self._ids: dict[str, str] = {}
        """By name, with the names that are reserved."""
        self._creating: set[str] = set()
        self._dropped: OrderedDict[str, None] = OrderedDict()
        """The last removed. A slow list still has their sandboxes, and so do their readers."""
        self._loaded = False
        self._adopting = asyncio.Lock()

    async def find(self, reference: str) -> Container:
        """By id, name or the start of an id. Only a miss asks the cluster."""
        await self.load()
        if found := self._lookup(reference):
            return found
        if _HEX.fullmatch(reference):
            await self._refresh()
        elif _NAME.fullmatch(name := reference.removeprefix("/")):
            await self._refresh({NAME: name})
        if found := self._lookup(reference):
            return found
        raise dsec.NotFound(f"No such container: {reference}")

    async def all(self) -> list[Container]:
        """The newest first."""
        await self.load()
        await self._refresh()
        return sorted(self._by_id.values(), key=lambda each: -each.info.requested_at)

    async def load(self) -> None:
        """Take up what an earlier gateway left, with the containers that were lost meanwhile."""
        if self._loaded:
            return
        async with self._adopting:
            if not self._loaded:
                infos = await self._client.list_info(job=self._job, labels=GATEWAY)
                for row in await self._client.sql(_ENDED_UNASKED):
                    with suppress(dsec.NotFound):
                        infos.append(await (await self._client.get(row["id"])).info())
                await self._adopt(infos)
                self._loaded = True

    @contextmanager
    def reserving(self, name: str, id: str) -> Iterator[None]:
        """Hold a name while its container is created or renamed."""
        if not _NAME.fullmatch(name):
            raise dsec.InvalidRequest(
                f"Invalid container name ({name}), only [a-zA-Z0-9][a-zA-Z0-9_.-] are allowed"
            )
        if holder := self._ids.get(name):
            raise _name_conflict(name, holder)
        self._ids[name] = id
        self._creating.add(id)
        try:
            yield
        finally:
            self._creating.discard(id)
            if (container := self._by_id.get(id)) is None or container.name != name:
                self.release(name, id)

    async def check_first(self, name: str, id: str) -> None:
        """Raise if another gateway gave the name away first. The log's order decides."""
        for info in await self._refresh({NAME: name}):
            if info.id == id:
                return
            known = self._by_id.get(info.id)
            if known.name == name if known else info.state != "stopping":
                raise _name_conflict(name, info.id)

    def add(self, container: Container) -> None:
        self._by_id[container.id] = container
        self._ids[container.name] = container.id

    def drop(self, container: Container) -> None:
        self._by_id.pop(container.id, None)
        self.release(container.name, container.id)
        self._dropped[container.id] = None
        if len(self._dropped) > _MAX_DROPPED:
            self._dropped.popitem(last=False)

    def release(self, name: str, id: str) -> None:
        if self._ids.get(name) == id:
            del self._ids[name]

    def _lookup(self, reference: str) -> Container | None:
        id = self._ids.get(reference.removeprefix("/"), "")
        if found := self._by_id.get(reference) or self._by_id.get(id):
            return found
        matching = [each for id, each in self._by_id.items() if id.startswith(reference)]
        if len(matching) > 1:
            raise dsec.InvalidRequest(f"multiple IDs found with provided prefix: {reference}")
        return matching[0] if matching and reference else None

    async def _refresh(self, labels: dict[str, str] | None = None) -> list[dsec.SandboxInfo]:
        listed = await self._client.list_info(job=self._job, labels=GATEWAY | (labels or {}))
        infos = [each for each in listed if self._is_ours(each)]
        for info in infos:
            if known := self._by_id.get(info.id):
                known.info = info
        if unknown := [each for each in infos if self._is_new(each)]:
            async with self._adopting:
                await self._adopt(unknown)
        return infos

    def _is_ours(self, info: dsec.SandboxInfo) -> bool:
        """A fork has its parent's labels, but no record."""
        return RECORD in info.annotations and info.job == self._job and info.id not in self._dropped

    def _is_new(self, info: dsec.SandboxInfo) -> bool:
        is_usable = info.main is not None and info.main.ready and info.state != "stopping"
        return is_usable and info.id not in self._by_id and info.id not in self._creating

    async def _adopt(self, infos: list[dsec.SandboxInfo]) -> None:
        new = {each.id: each for each in infos if self._is_ours(each) and self._is_new(each)}
        sandboxes = {id: await self._client.get(id) for id in new}
        records = {id: await _record_of(sandboxes[id], info) for id, info in new.items()}
        for start in range(0, len(new), _IDS_PER_QUERY):
            ids = " ".join([*new][start : start + _IDS_PER_QUERY])
            for row in await self._client.sql(_AMENDMENTS, [ids]):
                id = row["sandbox_id"]
                records[id] = amended(records[id], msgspec.json.decode(row["changes"]))
        for id, record in records.items():
            if record.removed and new[id].ended_at is None:
                await sandboxes[id].stop()
        kept = [
            Container(sandboxes[id], new[id], record, self._events)
            for id, record in records.items()
            if not record.removed
        ]
        for container in kept:
            self.add(container)
        for container in kept:
            await self._on_adopted(container)


CONTAINERS = web.AppKey("containers", Containers)


async def find(request: web.Request) -> Container:
    """The container that the route's `{id}` names."""
    return await request.app[CONTAINERS].find(request.match_info["id"])


async def _record_of(sandbox: dsec.AsyncSandbox, info: dsec.SandboxInfo) -> Record:
    """The log has placeholders for the keys in `Env`, and only the node has their values."""
    annotations = info.annotations
    if b"[secret " in msgspec.json.encode(annotations):
        with suppress(dsec.SandboxEnded, dsec.SandboxLost):
            annotations = await sandbox.annotations()
    return msgspec.convert(annotations[RECORD], Record)


def _name_conflict(name: str, holder: str) -> dsec.Conflict:
    return dsec.Conflict(
        f'Conflict. The container name "/{name}" is already in use by container "{holder}". You '
        "have to remove (or rename) that container to be able to reuse that name."
    )
