"""The JSON of the OCI image specification and of `docker save`, as far as an import reads it."""

from posixpath import normpath
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from dsec.images.metadata import kept_labels, kept_ports
from dsec.images.oci.bundle import Bundle, checked
from dsec_events.model.errors import InvalidRequest
from dsec_events.model.spec import MAX_SECONDS, Digest, Image

MAX_DOCUMENT_BYTES = 4 << 20
"""What the distribution specification has registries accept for a manifest."""

T = TypeVar("T")
BlobDigest = Annotated[str, Meta(pattern=r"^(sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128})\Z")]


class Platform(Struct, frozen=True):
    os: str = ""
    architecture: str = ""


class Descriptor(Struct, frozen=True):
    digest: BlobDigest
    platform: Platform | None = None
    annotations: dict[str, str] | None = None


class Manifest(Struct, frozen=True):
    """An index has `manifests`; an image's manifest has the other two."""

    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None


class Saved(Struct, frozen=True, rename="pascal"):
    """One image in the `manifest.json` of `docker save`."""

    config: str
    layers: list[str] | None
    repo_tags: list[str] | None = None


class _Healthcheck(Struct, frozen=True, rename="pascal"):
    """Times are in nanoseconds, and 0 stands for the default."""

    test: tuple[str, ...] | None = None
    interval: int = 0
    timeout: int = 0
    start_period: int = 0
    start_interval: int = 0
    retries: int = 0

    def fields(self) -> dict[str, object]:
        times = ("interval", "timeout", "start_period", "start_interval")
        given = {name: getattr(self, name) / 1e9 for name in times if getattr(self, name) > 0}
        seconds = {name: min(value, MAX_SECONDS) for name, value in given.items()}
        return {"test": self.test or (), "retries": max(self.retries, 0) or None, **seconds}


class _Settings(Struct, frozen=True, rename="pascal"):
    env: list[str] | None = None
    user: str | None = None
    working_dir: str | None = None
    entrypoint: tuple[str, ...] | None = None
    cmd: tuple[str, ...] | None = None
    shell: tuple[str, ...] | None = None
    volumes: dict[str, object] | None = None
    healthcheck: _Healthcheck | None = None
    stop_signal: str | None = None
    on_build: tuple[str, ...] | None = None
    labels: dict[str, str | None] | None = None
    exposed_ports: dict[str, object] | None = None


class _Rootfs(Struct, frozen=True):
    diff_ids: list[Digest] | None = None


class Config(Platform, frozen=True, kw_only=True):
    rootfs: _Rootfs
    settings: _Settings | None = field(default=None, name="config")

    def with_docker_settings_of(self, other: "Config") -> "Config":
        """Take from `other` the settings that Docker's format has and OCI's lacks."""
        docker = other.settings or _Settings()
        settings = msgspec.structs.replace(
            self.settings or _Settings(),
            shell=docker.shell,
            healthcheck=docker.healthcheck,
            on_build=docker.on_build,
        )
        return msgspec.structs.replace(self, settings=settings)

    def defaults(self) -> Image:
        """Return the image's settings, as an `Image` without layers."""
        given = self.settings or _Settings()
        pairs = (each.partition("=") for each in given.env or ())
        fields = {
            "layers": (),
            "env": {name: value for name, equals, value in pairs if name and equals},
            "user": given.user or None,
            "workdir": "/" + given.working_dir.lstrip("/") if given.working_dir else None,
            "entrypoint": given.entrypoint or (),
            "cmd": given.cmd or (),
            "shell": given.shell or (),
            "volumes": sorted({normpath("/" + each.lstrip("/")) for each in given.volumes or ()}),
            "healthcheck": given.healthcheck and given.healthcheck.fields(),
            "stop_signal": given.stop_signal or None,
            "onbuild": given.on_build or (),
            "labels": kept_labels({k: v or "" for k, v in (given.labels or {}).items()}),
            "exposed_ports": kept_ports(given.exposed_ports or ()),
        }
        try:
            return msgspec.convert(fields, Image)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"its settings cannot be used ({error})") from None


def load(bundle: Bundle, name: str, kind: type[T], digest: str | None = None) -> T:
    data = bytearray()
    for chunk in checked(bundle, name, digest):
        data += chunk
        if len(data) > MAX_DOCUMENT_BYTES:
            raise InvalidRequest(f"its {name[:200]!r} is over {MAX_DOCUMENT_BYTES:,} bytes of JSON")
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidRequest(f"its {name[:200]!r} is malformed ({error})") from None
