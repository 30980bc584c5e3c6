"""The secrets of E2B's API. Each derives from the gateway's token, and opens nothing else."""

import base64
import hashlib
import secrets
import time
from dataclasses import dataclass

from dsec_gateways.server import Token


@dataclass(frozen=True, slots=True)
class Credentials:
    token: Token

    @property
    def api_key(self) -> str:
        return "e2b_" + self.token.derive("api")

    @property
    def gateway_id(self) -> str:
        """No secret. It tells this gateway, also after a restart, from the project's others."""
        return self.token.derive("id")[:12]

    def access_token(self, sandbox_id: str) -> str:
        """For one sandbox's commands, files and ports."""
        return self.token.derive(f"access {sandbox_id}")

    def traffic_token(self, sandbox_id: str) -> str:
        """For one sandbox's ports."""
        return self.token.derive(f"traffic {sandbox_id}")

    def host_key(self, sandbox_id: str) -> str:
        """A part of the host names of one sandbox's ports, so that nobody can guess those."""
        return self.token.derive(f"host {sandbox_id}")

    def upload_signature(self, files_hash: str, expires: int) -> str:
        """For the upload of one build step's files."""
        return self.token.derive(f"upload {files_hash} {expires}")


def matches(given: str | None, expected: str) -> bool:
    return given is not None and secrets.compare_digest(_bytes(given), expected.encode())


def file_signature(access_token: str, path: str, verb: str, user: str, expires: int | None) -> str:
    """The signature that the SDKs put in a URL to `read` or `write` a file."""
    parts = [path, verb, user, access_token, *([] if expires is None else [str(expires)])]
    digest = hashlib.sha256(_bytes(":".join(parts))).digest()
    return "v1_" + base64.b64encode(digest).decode().rstrip("=")


def has_expired(expires: int | None) -> bool:
    return expires is not None and expires < int(time.time())


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
