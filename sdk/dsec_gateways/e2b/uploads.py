"""The archives that clients upload for builds. They are a cache: a client sends what is missing."""

import asyncio
import os
import secrets
import time
from collections.abc import AsyncIterable
from pathlib import Path

from dsec_gateways.e2b.errors import Code, Failure

MAX_BYTES = 8 << 30
KEPT_SECONDS = 3600


class Uploads:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def has(self, files_hash: str) -> bool:
        """Whether the archive is here. If so, it stays for `KEPT_SECONDS` more."""
        for path in self.folder.glob("*.tar"):
            if path.stat().st_mtime < time.time() - KEPT_SECONDS:
                path.unlink()
        if is_here := (path := self._path(files_hash)).exists():
            path.touch()
        return is_here

    async def receive(self, files_hash: str, chunks: AsyncIterable[bytes]) -> None:
        partial = self.folder / secrets.token_hex(8)
        try:
            with partial.open("xb") as file:
                async for chunk in chunks:
                    if file.tell() + len(chunk) > MAX_BYTES:
                        raise Failure(Code.INVALID, f"a step's files may have {MAX_BYTES:,} bytes")
                    await asyncio.to_thread(file.write, chunk)
            partial.replace(self._path(files_hash))
        finally:
            partial.unlink(missing_ok=True)

    def link(self, files_hash: str, context: Path) -> None:
        """Put the archive into a build's context, which must be below `folder`."""
        try:
            os.link(path := self._path(files_hash), context / path.name)
        except FileNotFoundError:
            raise Failure(Code.INVALID, f"the files {files_hash} have not been uploaded") from None

    def _path(self, files_hash: str) -> Path:
        return self.folder / f"{files_hash}.tar"
