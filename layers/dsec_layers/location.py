"""Which store a cluster uses."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from msgspec import Struct

from dsec_events.errors import InvalidRequest
from dsec_layers.limits import DEFAULT_LIMITS, StoreLimits
from dsec_layers.store import FolderStore, Store

_S3 = re.compile(r"s3://(?P<bucket>[A-Za-z0-9][\w.-]*)(?P<prefix>(/[\w-][\w.-]*)*)/?", re.ASCII)
_REQUIRED = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")


class SharedFolder(Struct, frozen=True, tag="folder"):
    path: str

    def __str__(self) -> str:
        return self.path


class Bucket(Struct, frozen=True, kw_only=True, tag="s3"):
    name: str
    prefix: str
    endpoint: str | None
    region: str
    access_key_id: str
    secret_access_key: str
    session_token: str | None = None

    @classmethod
    def parse(cls, url: str, environ: Mapping[str, str]) -> Self:
        if not (match := _S3.fullmatch(url)):
            raise InvalidRequest(
                f"{url!r} is not a store: expected a folder, or s3://BUCKET/PREFIX made of "
                "letters, digits, `_`, `.` and `-`"
            )
        # Without keys the client would ask the network for some, and fail late and obscurely.
        if missing := [name for name in _REQUIRED if not environ.get(name)]:
            raise InvalidRequest(f"the store {url} needs {' and '.join(missing)} to be set")
        return cls(
            name=match["bucket"],
            prefix=match["prefix"].lstrip("/"),
            endpoint=environ.get("AWS_ENDPOINT_URL") or None,
            region=environ.get("AWS_REGION") or environ.get("AWS_DEFAULT_REGION") or "us-east-1",
            access_key_id=environ["AWS_ACCESS_KEY_ID"],
            secret_access_key=environ["AWS_SECRET_ACCESS_KEY"],
            session_token=environ.get("AWS_SESSION_TOKEN") or None,
        )

    def __repr__(self) -> str:
        """Without the keys."""
        return f"s3://{self.name}/{self.prefix}".rstrip("/")


Location = SharedFolder | Bucket
"""A store that nodes read on demand."""


def parse_location(address: str, environ: Mapping[str, str]) -> Location:
    if "://" in address or not address:
        return Bucket.parse(address, environ)
    return SharedFolder(str(Path(address).absolute()))


def open_store(local: Path, shared: Location | None, limits: StoreLimits = DEFAULT_LIMITS) -> Store:
    """`local` is the store itself if none is `shared`, and else holds this host's work on it."""
    match shared:
        case None:
            return FolderStore(local, limits=limits)
        case SharedFolder(path):
            return FolderStore(Path(path), local=local, limits=limits)
        case Bucket():
            from dsec_layers.s3 import S3Store  # a large library, which few processes need

            return S3Store(shared, local, limits)
