"""The store: immutable blobs named by their digests, in a folder or on S3.

    v1/layers/<hex>       the EROFS image whose SHA-256 is <hex>
    v1/layers/<hex>.zst   in its place on S3, if it is large: see dsec_layers.s3
    v1/manifests/<hex>    that layer's manifest
    v1/prefetch/<hex>     the chunks of it that its first runs read
    v1/landmarks/<hex>    its git index: see dsec_layers.git_index
    v1/blobs/<hex>        a step's payload: apart, so that removing a layer never takes one
    v1/savepoints/<serial>/<hex>     a sandbox's deltas: see dsec_layers.savepoints
    v1/archive/           what was purged from the log: see dsec_events.log.archive
    v1/holds/, v1/deferred/     what keeps layers from deletion: see dsec_layers.holds
    v1/scratch/           work in progress

A name appears only once all of its bytes are there.
"""

import errno
import hashlib
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dsec_events.files.private import sync
from dsec_events.model.errors import InvalidRequest, NotFound, Unavailable
from dsec_layers.limits import DEFAULT_LIMITS, PAYLOAD_FLOOR, STORE_FLOOR, StoreLimits
from dsec_layers.scratch import Scratch, descriptor_of

LAYOUT = "v1"
HOLDS = "holds"
COMPRESSED = ".zst"

_DIGEST = re.compile(r"sha256:([0-9a-f]{64})")
_FOLDERS = "layers", "manifests", "prefetch", "landmarks", "blobs"
_LAYERS, _MANIFESTS, _PREFETCH, _GIT_INDEXES, _BLOBS = _FOLDERS
_SAVEPOINTS = "savepoints"
_ARCHIVE = f"{LAYOUT}/archive"


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def hex_of(digest: str) -> str:
    if match := _DIGEST.fullmatch(digest):
        return match[1]
    raise InvalidRequest(f"{digest[:100]!r} is not a digest: expected sha256: and 64 hex digits")


class Store(ABC):
    """The blocking interface to a store, which any threads, processes and hosts may share.

    A missing item raises `NotFound`, and any other failure `Unavailable`. A subclass supplies the
    operations on keys, which raise `FileNotFoundError` or another `OSError`.
    """

    def __init__(self, address: str, local: Path, limits: StoreLimits) -> None:
        """`local` is a folder on this host, for work in progress."""
        self.address = address
        self.limits = limits
        self._local = local
        with self.writing():
            self._scratch = Scratch(local / LAYOUT / "scratch")

    def check(self) -> None:
        """Raise `Unavailable` unless the store can be written."""
        with self.writing():
            self._write(_key(_BLOBS, digest_of(b"")), b"")

    def require_free_space(self, size: int, floor: float = STORE_FLOOR) -> None:
        """Raise `ENOSPC` if writing `size` bytes on this host would use the log's reserve."""
        self.limits.log_reserve.require_free_space(self._local, size, floor)

    # Payloads

    def put(self, data: bytes) -> str:
        digest = digest_of(data)
        with self.writing():
            self._require_space_for_payload(len(data))
            self._write(_key(_BLOBS, digest), data)
        return digest

    def put_file(self, path: Path, *, digest: str | None = None) -> str:
        """Move a file into the store. A caller that has just hashed it can pass its `digest`."""
        with self.writing():
            digest = digest or digest_of_file(path)
            self._require_space_for_payload(0)  # the file has its space already
            self._move_in(_key(_BLOBS, digest), path)
        return digest

    def open(self, digest: str) -> BinaryIO:
        with self._reading(f"blob {digest}"):
            return self._local_file(_key(_BLOBS, digest)).open("rb")

    # Layers

    def put_layer(self, layer: str, image: Path) -> None:
        """Move `image` into the store."""
        with self.writing():
            self._move_in(_key(_LAYERS, layer), image)

    def has(self, layer: str) -> bool:
        try:
            self.size(layer)
        except NotFound:
            return False
        return True

    def size(self, layer: str) -> int:
        with self._reading_layer(layer) as key:
            return self._size(key)

    def path(self, layer: str) -> Path:
        """The whole layer as a file on this host, which may take a download."""
        with self._reading_layer(layer) as key:
            return self._local_file(key)

    def read_chunks(self, layer: str, indexes: range, chunk_size: int) -> list[bytes]:
        """Read consecutive chunks in one request. Verify them, with the manifest's digests."""
        with self._reading_layer(layer) as key:
            return self._read_chunks(key, indexes, chunk_size)

    def put_manifest(self, layer: str, data: bytes) -> None:
        with self.writing():
            self._write(_key(_MANIFESTS, layer), data)

    def manifest(self, layer: str) -> bytes:
        with self._reading(f"layer {layer}"):
            return self._read(_key(_MANIFESTS, layer))

    def put_prefetch_record(self, layer: str, record: bytes) -> None:
        with self.writing():
            self._write(_key(_PREFETCH, layer), record)

    def prefetch_record(self, layer: str) -> bytes:
        with self._reading(f"prefetch record of layer {layer}"):
            return self._read(_key(_PREFETCH, layer))

    def put_git_index(self, layer: str, record: bytes) -> None:
        with self.writing():
            self._write(_key(_GIT_INDEXES, layer), record)

    def git_index(self, layer: str) -> bytes:
        with self._reading(f"git index of layer {layer}"):
            return self._read(_key(_GIT_INDEXES, layer))

    def remove_layer(self, layer: str) -> None:
        with self.writing():
            for part in (_LAYERS, _MANIFESTS, _PREFETCH, _GIT_INDEXES):
                self._delete(_key(part, layer))

    # Savepoints

    def put_delta(self, serial: int, digest: str, path: Path) -> None:
        """Move a file into the store."""
        with self.writing():
            self._require_space_for_payload(0)  # the file has its space already
            self._move_in(_key(f"{_SAVEPOINTS}/{serial}", digest), path)

    def open_delta(self, serial: int, digest: str) -> int:
        """A descriptor of the delta, for the caller to close. It may take a download."""
        with self._reading(f"savepoint {digest}"):
            return self._open(_key(f"{_SAVEPOINTS}/{serial}", digest))

    def remove_deltas(self, serial: int) -> None:
        with self.writing():
            self._delete_folder(f"{LAYOUT}/{_SAVEPOINTS}/{serial}")

    # Markers: empty files whose names are the data

    def markers(self, folder: str) -> list[str]:
        with self._reading(f"folder {folder}"):
            return self._list(f"{LAYOUT}/{folder}")

    def put_marker(self, folder: str, name: str) -> None:
        with self.writing():
            self._write(f"{LAYOUT}/{folder}/{name}", b"")

    def remove_marker(self, folder: str, name: str) -> None:
        with self.writing():
            self._delete(f"{LAYOUT}/{folder}/{name}")

    # The log's archive

    def list_archived(self, folder: str) -> list[str]:
        with self._reading(f"archive {folder}"):
            return self._list(f"{_ARCHIVE}/{folder}")

    def read_archived(self, path: str) -> bytes:
        with self._reading(f"archive {path}"):
            return self._read(f"{_ARCHIVE}/{path}")

    def put_archived(self, path: str, data: bytes) -> None:
        with self.writing():
            limit = self.limits.archive_bytes
            if limit is not None and self._total_size(_ARCHIVE) + len(data) > limit:
                raise Unavailable(
                    f"the archive in {self.address} is at its limit of {limit / 2**20:,g} MiB, so "
                    "messages stay in the log until that is full too; raise `log.archive_mb`"
                )
            self._write(f"{_ARCHIVE}/{path}", data)

    def remove_archived(self, path: str) -> None:
        with self.writing():
            self._delete(f"{_ARCHIVE}/{path}")

    # Work in progress

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A private folder on this host, removed afterwards."""
        with ExitStack() as stack:
            with self.writing():
                folder = stack.enter_context(self._scratch.folder())
            yield folder

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Convert an `OSError`, such as a full disk, to `Unavailable`."""
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise Unavailable(
                    f"the disk that holds {error.filename or self.address} is full "
                    f"({error.strerror}); free some space and try again",
                    reason="store_full",
                ) from error
            raise Unavailable(f"cannot write to the store in {self.address}: {error}") from error

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            self._require_presence()
            raise NotFound(f"the store in {self.address} has no {what}; import it again") from None
        except OSError as error:
            raise Unavailable(f"cannot read from the store in {self.address}: {error}") from error

    @contextmanager
    def _reading_layer(self, layer: str) -> Iterator[str]:
        """Yield the layer's key."""
        with self._reading(f"layer {layer}"):
            yield _key(_LAYERS, layer)

    def _read_chunks(self, key: str, indexes: range, chunk_size: int) -> list[bytes]:
        length = len(indexes) * chunk_size
        data = self._read_range(key, indexes.start * chunk_size, length)
        return [data[start : start + chunk_size] for start in range(0, length, chunk_size)]

    def _open(self, key: str) -> int:
        return os.open(self._local_file(key), os.O_RDONLY)

    def _require_space_for_payload(self, size: int) -> None:  # noqa: B027  # optional
        """Raise `ENOSPC` if the store is on the log's disk, and that has too little left."""

    def _delete_folder(self, folder: str) -> None:
        for name in self._list(folder):
            self._delete(f"{folder}/{name}")

    def _require_presence(self) -> None:  # noqa: B027  # optional
        """Raise `Unavailable` if the whole store is missing, and not just one key."""

    @abstractmethod
    def _write(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def _move_in(self, key: str, path: Path) -> None:
        """Move a file to `key`, replacing a damaged one so that a new import repairs a layer."""

    @abstractmethod
    def _read(self, key: str) -> bytes: ...

    @abstractmethod
    def _read_range(self, key: str, offset: int, length: int) -> bytes: ...

    @abstractmethod
    def _list(self, folder: str) -> list[str]:
        """The names in a folder, which need not exist."""

    @abstractmethod
    def _size(self, key: str) -> int: ...

    @abstractmethod
    def _total_size(self, folder: str) -> int:
        """The size of all files in a folder and its subfolders."""

    @abstractmethod
    def _local_file(self, key: str) -> Path: ...

    @abstractmethod
    def _delete(self, key: str) -> None:
        """Delete a key. A missing key is not an error."""


class FolderStore(Store):
    """A store on a local disk or shared mount. Files are written, synced and renamed into place."""

    def __init__(
        self, root: Path, *, local: Path | None = None, limits: StoreLimits = DEFAULT_LIMITS
    ) -> None:
        """Give a shared mount a `local` folder: unpacking makes many small files, with owners."""
        self.root = root.absolute()
        super().__init__(str(self.root), local or self.root, limits)
        with self.writing():
            is_new = not (self.root / _ARCHIVE).is_dir()
            self._staging = Scratch(self.root / LAYOUT / "scratch") if local else self._scratch
            for part in (*_FOLDERS, _SAVEPOINTS):
                (self.root / LAYOUT / part).mkdir(exist_ok=True)
            (self.root / _ARCHIVE).mkdir(mode=0o700, exist_ok=True)  # it has all projects' events
            for folder in (self.root / LAYOUT, self.root) if is_new else ():
                sync(folder)

    def _require_space_for_payload(self, size: int) -> None:
        self.limits.log_reserve.require_free_space(self.root, size, PAYLOAD_FLOOR)

    def _require_presence(self) -> None:
        require_layout(self.root)

    @contextmanager
    def _reading_layer(self, layer: str) -> Iterator[str]:
        with super()._reading_layer(layer) as key:
            try:
                yield key
            except FileNotFoundError:
                if (self.root / (key + COMPRESSED)).exists():
                    raise Unavailable(
                        f"layer {layer} is still compressed, as it was in a bucket; run "
                        f"`unzstd --rm {self.root / LAYOUT / _LAYERS}/*{COMPRESSED}`"
                    ) from None
                raise

    def _write(self, key: str, data: bytes) -> None:
        with self._staging.folder() as folder:
            (folder / "blob").write_bytes(data)
            _publish(folder / "blob", self._target(key))

    def _target(self, key: str) -> Path:
        """The path for a new file, in a folder that exists."""
        if not (parent := (self.root / key).parent).is_dir():
            parent.mkdir(exist_ok=True)
            sync(parent.parent)
        return self.root / key

    def _move_in(self, key: str, path: Path) -> None:
        target = self._target(key)
        # An intact file keeps its inode, whose cached pages running sandboxes share.
        if not target.exists() or hex_of(digest_of_file(target)) != target.name:
            try:
                _publish(path, target)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                with self._staging.folder() as folder:
                    _publish(shutil.copyfile(path, folder / "blob"), target)
        else:
            sync(target.parent)  # whoever put it there may not have got that far
        path.unlink(missing_ok=True)

    def _read(self, key: str) -> bytes:
        return (self.root / key).read_bytes()

    def _read_range(self, key: str, offset: int, length: int) -> bytes:
        with descriptor_of(self.root / key) as file:
            # The caller reads ahead and caches for itself.
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)
            data = os.pread(file, length, offset)
            os.posix_fadvise(file, offset, length, os.POSIX_FADV_DONTNEED)
            return data

    def _list(self, folder: str) -> list[str]:
        try:
            return [path.name for path in (self.root / folder).iterdir()]
        except FileNotFoundError:
            self._require_presence()
            return []

    def _size(self, key: str) -> int:
        return (self.root / key).stat().st_size

    def _total_size(self, folder: str) -> int:
        total = 0
        for path in (self.root / folder).rglob("*"):
            with suppress(FileNotFoundError):  # it has just been deleted
                total += path.stat().st_size if path.is_file() else 0
        return total

    def _local_file(self, key: str) -> Path:
        self._size(key)  # raises if it is absent
        return self.root / key

    def _open(self, key: str) -> int:
        return os.open(f"{self.address}/{key}", os.O_RDONLY)  # a `Path` takes longer than the call

    def _delete(self, key: str) -> None:
        (self.root / key).unlink(missing_ok=True)

    def _delete_folder(self, folder: str) -> None:
        super()._delete_folder(folder)
        with suppress(FileNotFoundError):
            (self.root / folder).rmdir()


def require_layout(root: Path) -> None:
    if not (root / LAYOUT).is_dir():
        raise Unavailable(f"the store in {root} has no folder {LAYOUT}. Is it mounted?")


def _key(part: str, digest: str) -> str:
    return f"{LAYOUT}/{part}/{hex_of(digest)}"


def is_layer(key: str) -> bool:
    return key.startswith(f"{LAYOUT}/{_LAYERS}/")


def _publish(source: Path, target: Path) -> None:
    source.chmod(0o444)
    sync(source)
    source.rename(target)
    sync(target.parent)
