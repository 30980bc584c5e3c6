"""The store on S3. An object appears only once its last part has arrived.

A large layer is kept compressed, under its key with `.zst` added. Callers see only its content.
"""

import errno
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import obstore.store
from obstore.exceptions import BaseError

from dsec_events.model.errors import Unavailable
from dsec_layers import seekable
from dsec_layers.integrity import damaged
from dsec_layers.limits import PAYLOAD_FLOOR, StoreLimits
from dsec_layers.location import Bucket
from dsec_layers.manifest import CHUNK_BYTES
from dsec_layers.store import COMPRESSED, HOLDS, LAYOUT, Store, digest_of_file, hex_of, is_layer

if TYPE_CHECKING:
    from obstore.store import S3Config

PART_BYTES = 16 << 20
MAX_PARTS = 10_000  # S3's limit
PARTS_AT_ONCE = 4
REQUEST_SECONDS = 120.0
MAX_BACKOFF_SECONDS = 2.0
MAX_COPIES_BYTES = 8 << 30
"""Limit on local copies of whole objects. The latest one is kept whatever its size."""
MIN_COMPRESSED_BYTES = PART_BYTES
"""A smaller layer, as most snapshots are, takes one request to write and none to open."""
MAX_SEEK_TABLES = 512
# SeaweedFS compresses a part that has no type, and then inflates megabytes for each range read.
_BINARY_HEADERS = {"Content-Type": "application/vnd.dsec.blob"}
_PERMISSIONS = (
    "check the keys, which need s3:GetObject, s3:PutObject, s3:DeleteObject and s3:ListBucket"
)
_environment_lock = threading.Lock()


class _Compressed(NamedTuple):
    table: seekable.SeekTable
    e_tag: str | None
    """Of the object with that table. Another version of zstd may replace it with other bytes."""


class S3Store(Store):
    def __init__(self, bucket: Bucket, local: Path, limits: StoreLimits) -> None:
        super().__init__(str(bucket), local, limits)
        self._copies = local / LAYOUT / "copies"
        self._compressed: dict[str, _Compressed] = {}
        self._remembering = threading.Lock()
        config: S3Config = {
            "region": bucket.region,
            "access_key_id": bucket.access_key_id,
            "secret_access_key": bucket.secret_access_key,
            "virtual_hosted_style_request": bucket.virtual_hosted,
            "disable_bulk_delete": True,  # which not every server has; we delete one at a time
        }
        config.update(cast("S3Config", {key.lower(): value for key, value in bucket.options}))
        if endpoint := bucket.request_endpoint:
            config["endpoint"] = endpoint
        if bucket.session_token:
            config["session_token"] = bucket.session_token
        with self.writing(), _as_os_errors(), _without_aws_variables():
            self._copies.mkdir(exist_ok=True)
            self._objects = obstore.store.S3Store(
                bucket.name,
                prefix=bucket.prefix or None,
                config=config,
                client_options={
                    "allow_http": (bucket.endpoint or "").startswith("http://"),
                    "timeout": timedelta(seconds=REQUEST_SECONDS),
                    "default_headers": _BINARY_HEADERS if bucket.endpoint else {},
                },
                retry_config={
                    "max_retries": 10_000,  # the timeout is the real limit
                    "retry_timeout": timedelta(seconds=limits.retry_seconds),
                    "backoff": {
                        "init_backoff": timedelta(seconds=0.05),
                        "max_backoff": timedelta(seconds=MAX_BACKOFF_SECONDS),
                        "base": 2,
                    },
                },
            )

    def check(self) -> None:
        super().check()
        self._require_presence()

    def _require_presence(self) -> None:
        """List a folder, since a read cannot tell a missing bucket from a missing key."""
        try:
            self._list(f"{LAYOUT}/{HOLDS}")
        except OSError as error:
            raise Unavailable(f"cannot list the store in {self.address}: {error}") from error

    def _write(self, key: str, data: bytes) -> None:
        with _as_os_errors():
            self._objects.put(key, data)

    def _move_in(self, key: str, path: Path) -> None:
        size = path.stat().st_size
        part = max(PART_BYTES, size // (MAX_PARTS - 10))  # random bytes grow a little
        put = partial(self._objects.put, chunk_size=part, max_concurrency=PARTS_AT_ONCE)
        # A layer that an earlier release stored keeps its form, as its nodes may be reading it.
        if is_layer(key) and size >= MIN_COMPRESSED_BYTES and self._plain_size(key) is None:
            with path.open("rb") as file, _as_os_errors():
                put(key + COMPRESSED, seekable.compress(file))
        else:
            with _as_os_errors():
                put(key, path)
        path.unlink()

    def _read(self, key: str) -> bytes:
        with _as_os_errors():
            return bytes(self._objects.get(key).bytes())

    def _read_range(self, key: str, offset: int, length: int) -> bytes:
        with _as_os_errors():
            return bytes(self._objects.get_range(key, start=offset, length=length))

    def _read_chunks(self, key: str, indexes: range, chunk_size: int) -> list[bytes]:
        if known := self._compressed.get(key):
            with suppress(OSError):
                return self._read_frames(key, known, indexes)
            with self._remembering:  # it may have been replaced
                self._compressed.pop(key, None)
        with suppress(FileNotFoundError):
            return super()._read_chunks(key, indexes, chunk_size)
        return self._read_frames(key, self._open_compressed(key), indexes)

    def _read_frames(self, key: str, compressed: _Compressed, indexes: range) -> list[bytes]:
        def read_range(offset: int, length: int) -> bytes:
            with _as_os_errors():
                span = offset, offset + length
                found = self._objects.get(key + COMPRESSED, options={"range": span})
                if found.meta["e_tag"] != compressed.e_tag:
                    raise OSError(f"{key}{COMPRESSED} was replaced while it was being read")
                return bytes(found.bytes())

        return compressed.table.read(read_range, indexes)

    def _open_compressed(self, key: str) -> _Compressed:
        """Fetch the seek table of a key's compressed form, and remember it."""
        versions = []

        def read_last(size: int) -> bytes:
            with _as_os_errors():
                found = self._objects.get(key + COMPRESSED, options={"range": {"suffix": size}})
                versions.append(found.meta)
                return bytes(found.bytes())

        try:
            opened = _Compressed(seekable.SeekTable(read_last), versions[0]["e_tag"])
            if opened.table.stored_size != versions[0]["size"]:
                raise ValueError("its seek table does not add up to its size")
        except ValueError as error:
            layer = f"sha256:{key.rpartition('/')[2]}"
            raise damaged(layer, f"is corrupt in {self.address}: {error}") from error
        with self._remembering:
            self._compressed[key] = opened
            if len(self._compressed) > MAX_SEEK_TABLES:
                del self._compressed[next(iter(self._compressed))]
        return opened

    def _list(self, folder: str) -> list[str]:
        with _as_os_errors():
            pages = self._objects.list(folder, chunk_size=1000)
            return [each["path"].rpartition("/")[2] for page in pages for each in page]

    def _size(self, key: str) -> int:
        size = self._plain_size(key)
        return self._open_compressed(key).table.size if size is None else size

    def _plain_size(self, key: str) -> int | None:
        with suppress(FileNotFoundError), _as_os_errors():
            return self._objects.head(key)["size"]
        return None

    def _total_size(self, folder: str) -> int:
        with _as_os_errors():
            pages = self._objects.list(folder, chunk_size=1000)
            return sum(each["size"] for page in pages for each in page)

    def _delete(self, key: str) -> None:
        for name in (key, key + COMPRESSED) if is_layer(key) else (key,):
            with suppress(FileNotFoundError), _as_os_errors():
                self._objects.delete(name)
        self._copy_of(key).unlink(missing_ok=True)

    def _local_file(self, key: str) -> Path:
        copy = self._copy_of(key)
        try:
            _mark_used(copy)
        except FileNotFoundError:
            self._download(key, copy)
        return copy

    def _copy_of(self, key: str) -> Path:
        return self._copies / key.replace("/", "-")

    def _download(self, key: str, copy: Path) -> None:
        size = self._size(key)
        self._evict_to_fit(size)
        self.require_free_space(size, PAYLOAD_FLOOR)  # a step's input has been accepted by now
        with self.scratch() as folder:
            with (draft := folder / "copy").open("wb") as file:
                chunks, step = range(-(-size // CHUNK_BYTES)), PART_BYTES // CHUNK_BYTES
                for first in chunks[::step]:
                    file.writelines(self._read_chunks(key, chunks[first:][:step], CHUNK_BYTES))
                file.flush()
                os.fsync(file.fileno())
            if not key.endswith(hex_of(digest_of_file(draft))):
                raise OSError(f"{key} is corrupt: its bytes do not match its name")
            _mark_used(draft)
            draft.rename(copy)

    def _evict_to_fit(self, needed: int) -> None:
        copies = []
        for copy in self._copies.iterdir():
            with suppress(FileNotFoundError):  # another process is evicting too
                status = copy.stat()
                copies.append((status.st_mtime_ns, status.st_size, copy))
        spare = self.limits.log_reserve.spare_bytes(self._copies)
        limit = min(MAX_COPIES_BYTES, spare + sum(size for _, size, _ in copies))
        for _, size, copy in sorted(copies, reverse=True):
            needed += size
            if needed > limit:
                copy.unlink(missing_ok=True)


def _mark_used(path: Path) -> None:
    now = time.time_ns()  # finer than the file system's own clock
    os.utime(path, ns=(now, now))


@contextmanager
def _without_aws_variables() -> Iterator[None]:
    """Hide `AWS_*` variables: the client reads the environment and cannot be told to ignore it."""
    with _environment_lock:
        hidden = {key: os.environ.pop(key) for key in list(os.environ) if key.startswith("AWS_")}
        try:
            yield
        finally:
            os.environ.update(hidden)


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        summary = str(error).partition("\n\nDebug source")[0][:500]
        if "NoSuchBucket" in str(error):
            raise OSError(
                f"there is no such bucket; create it, or correct its name ({summary})"
            ) from error
        if "AccessDenied" in str(error) or "403 Forbidden" in str(error):
            raise OSError(f"access is denied; {_PERMISSIONS} ({summary})") from error
        if isinstance(error, FileNotFoundError):
            raise FileNotFoundError(errno.ENOENT, summary) from error
        raise OSError(summary) from error
