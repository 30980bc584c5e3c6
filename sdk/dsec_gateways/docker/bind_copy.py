"""Keeps one bind's copy in a sandbox in step with its source on the host."""

import asyncio
import posixpath
from collections.abc import Callable, Collection
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from typing import NamedTuple

import dsec
from dsec.tar_members import Member, members
from dsec.tarstream import in_chunks
from dsec_gateways.docker.bind_plan import Baseline, Stamp, Tree, is_copy, is_folder, parents, plan
from dsec_gateways.docker.bind_source import ChangedError, Source, check_size, spool
from dsec_gateways.docker.paths import ROOT, is_mount_point

_MAX_SINGLE_READS = 32
"""More files than this are read in one archive of their common folder."""
_ATTEMPTS = 5


class Place(NamedTuple):
    """Where a copy can be written."""

    sandbox: dsec.AsyncSandbox
    path: str

    def of(self, path: str) -> str:
        return f"{self.path}/{path}" if path else self.path


class Copy:
    def __init__(
        self, source: str, covered: Collection[str], baseline: Baseline, *, read_only: bool
    ) -> None:
        self._source, self._covered, self._read_only = Source(source, covered), covered, read_only
        self.baseline = baseline
        self.is_saved = True
        """False once the baseline may have changed."""
        self._owners: dict[str, tuple[int, int]] = {}

    async def synchronize(
        self, opened: AbstractAsyncContextManager[Place], save: Callable[[], None], *, fetch: bool
    ) -> None:
        """Without `fetch`, the sandbox is asked only if the host's side has changed."""
        host = await asyncio.to_thread(self._source.scan)
        before = {path: ours for path, (ours, _) in self.baseline.items() if ours}
        if "" not in host or host[""].kind != before.get("", host[""]).kind:
            return  # as with a real bind, the container keeps what has been removed or replaced
        if host == before and (self._read_only or not fetch):
            return
        async with opened as place:
            theirs = await self._scan(place)
            if "" not in self.baseline:  # nothing of the host's has arrived whole
                self.baseline[""] = None, theirs[""]
            to_sandbox, to_host, agreed = plan(self.baseline, host, theirs)
            others = [path for path, stamp in host.items() if stamp.kind == "other"]
            self.baseline |= {path: (host[path], theirs.get(path)) for path in others}
            self.is_saved &= not (to_sandbox or to_host or agreed)
            for path in agreed:
                self._note(path, host.get(path), theirs.get(path))
            if to_host and not self._read_only:
                await self._fetch(place, to_host, host, theirs)
            if to_sandbox == [""] and host[""].kind == "file":
                del self.baseline[""]  # it is written in place, and half of it must not come back
                save()
                self.is_saved = False
            if to_sandbox:
                await self._send(place, to_sandbox, host, theirs)

    def _note(self, path: str, ours: Stamp | None, theirs: Stamp | None) -> None:
        self.baseline[path] = ours, theirs
        if ours is None and theirs is None:
            del self.baseline[path]

    async def _scan(self, place: Place) -> Tree:
        entries, tree = await place.sandbox.tree(place.path, user=ROOT), Tree()
        for entry in entries:
            path = entry.name
            if path and {"", ".", ".."} & set(path.split("/")):
                raise dsec.InvalidRequest(f"the listing of {place.path} has the name {path!r}")
            if not (self._covered and any(p in self._covered for p in (path, *parents(path)))):
                tree[path] = _stamp(entry)
        if "" not in tree:
            raise dsec.InvalidRequest(f"the listing of {place.path} is damaged")
        check_size(self._source.path, len(tree), sum(each.size for each in tree.values()))
        self._owners = {e.name: (e.uid, e.gid) for e in entries if e.kind == "directory"}
        return tree

    async def _send(self, place: Place, paths: list[str], host: Tree, theirs: Tree) -> None:
        removed, pinned = set[str](), {each for path in self._covered for each in parents(path)}
        for path in paths:
            is_replaced = path not in host or host[path].kind != theirs.get(path, host[path]).kind
            if path in theirs and is_replaced and path not in pinned:
                if removed.isdisjoint(parents(path)):
                    with suppress(dsec.NotFound):
                        await place.sandbox.remove(place.of(path), recursive=True, user=ROOT)
                removed.add(path)
            if path not in host or path in removed:
                self._note(path, None, None)
        if wanted := [path for path in paths if path in host]:
            archive = in_chunks(self._source.archive(wanted, packed := Tree()))
            await place.sandbox.write_archive(place.path, archive, user=ROOT)
            theirs = await self._scan(place)
            for path, sent in packed.items():  # what is no copy has changed since
                self._note(path, sent, theirs[path] if is_copy(sent, theirs.get(path)) else sent)

    async def _fetch(self, place: Place, paths: list[str], host: Tree, theirs: Tree) -> None:
        """Removals come last, so that a failure cannot lose a file that was only renamed."""
        is_lossy = not host.keys().isdisjoint(paths)
        if is_lossy and not await is_mount_point(*place):  # a folder above it has been renamed
            raise dsec.InvalidRequest(f"the container has moved its bind of {self._source.path}")
        files, gone = await asyncio.to_thread(self._arrange, paths, host, theirs)
        await self._read_all(place, files, host, theirs)
        await asyncio.to_thread(self._remove, gone, host, theirs)

    async def _read_all(self, place: Place, files: set[str], host: Tree, theirs: Tree) -> None:
        if len(files) > _MAX_SINGLE_READS and not self._covered:
            with suppress(dsec.FileError, dsec.NotFound):  # a file changed while it was read
                await self._read(place, posixpath.commonpath(files), files, host, theirs)
        for path in sorted(files):
            for attempts_left in reversed(range(_ATTEMPTS)):
                try:
                    await self._read(place, path, files, host, theirs)
                    break
                except (dsec.FileError, dsec.NotFound) as error:
                    if error.reason in ("ENOENT", "ENOTDIR"):  # it has been removed since
                        break
                    if error.reason != "ENODATA" or not attempts_left:  # it shrank
                        raise

    def _arrange(self, paths: list[str], host: Tree, theirs: Tree) -> tuple[set[str], list[str]]:
        """Make the host's folders and links. Return the files to read, and the paths to remove."""
        source = self._source
        wanted = {p: theirs[p] for p in paths if p in theirs and source.accepts(p, theirs[p])}
        if "" in paths and ("" not in wanted or wanted[""].kind != host[""].kind):
            raise dsec.InvalidRequest(f"the container has replaced its bind of {source.path}")
        replaced = {p for p in wanted.keys() & host if is_folder(wanted[p]) != is_folder(host[p])}
        in_the_way = {path for path in paths if not replaced.isdisjoint((path, *parents(path)))}
        self._remove(sorted(in_the_way), host, {})
        for path, stamp in wanted.items():
            with suppress(ChangedError):
                if is_folder(stamp):
                    made = source.make_folder(path, host.get(path), stamp.mode, self._owners[path])
                    self._note(path, made, stamp)
                elif stamp.target is not None:
                    self._note(path, source.make_link(path, host.get(path), stamp.target), stamp)
        files = {path for path, stamp in wanted.items() if stamp.kind == "file"}
        return files, [path for path in paths if path not in wanted and path not in in_the_way]

    def _remove(self, paths: list[str], host: Tree, theirs: Tree) -> None:
        for path in reversed(paths):
            with suppress(ChangedError):
                if path in host:
                    self._source.remove(path, host[path])
                    del host[path]
            self._note(path, None, theirs.get(path))

    async def _read(
        self, place: Place, top: str, files: set[str], host: Tree, theirs: Tree
    ) -> None:
        """Copy those of the `files` that are at or below `top`, and take them off that set."""
        size = 0
        async with aclosing(place.sandbox.read_archive(place.of(top), user=ROOT)) as chunks:
            async for member in members(chunks):
                header = member[0]
                path = top if header.name == "." else posixpath.join(top, header.name)
                check_size(self._source.path, 0, size := size + header.size)
                if path in files and header.isreg():
                    with suppress(ChangedError):
                        self._note(
                            path, await self._write(path, host.get(path), member), theirs[path]
                        )
                    files.remove(path)

    async def _write(self, path: str, seen: Stamp | None, member: Member) -> Stamp:
        header, content = member
        with spool() as file:
            async for chunk in content:
                file.write(chunk)
            return await asyncio.to_thread(self._source.write, path, seen, header, file)


def _stamp(entry: dsec.Entry) -> Stamp:
    if entry.kind == "directory":
        return Stamp(entry.kind, entry.mode)
    modified, changed = round(entry.modified_at * 1e6), round((entry.changed_at or 0) * 1e6)
    return Stamp(entry.kind, entry.mode, entry.size, modified, changed, entry.target)
