"""`dsec init`: writes the settings, secrets and certificate that all control hosts start from."""

import ipaddress
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from dsec_cluster import address, flags
from dsec_cluster.flags import Override, Overrides
from dsec_cluster.home import Home
from dsec_events.files.private import write_private
from dsec_events.model.errors import Conflict, Unavailable
from dsec_layers.checks import how_to_install

CERTIFICATE_DAYS = 3650
_FILES = {"tls_cert": "server.pem", "tls_key": "server.key", "tls_ca": "ca.pem"}


def prepare(home: Home, servers: Sequence[str], overrides: Overrides) -> list[str]:
    """Write the files, and return their names. A certificate that the settings name is kept."""
    if home.secrets.exists():
        raise Conflict(f"{home.root} has a cluster already. Set DSEC_HOME to another folder.")
    addresses = [address.of(server) for server in servers]
    merged = {**overrides, "bus.servers": Override("HOST", [*map(str, addresses)])}
    settings, _ = flags.read(home, merged)
    if needs_certificate := settings.bus.tls_cert is None:
        merged |= {f"bus.{key}": Override(key, f"tls/{name}") for key, name in _FILES.items()}
    settings, text = flags.read(home, merged)
    home.make()
    secrets = flags.with_store_keys(home.read_secrets(), settings, merged)
    flags.check_store(home, settings, secrets)
    if needs_certificate:
        _create_certificate(home.root / "tls", sorted({each.host for each in addresses}))
    flags.save(home, secrets, text)
    return [home.settings.name, home.secrets.name, *["tls/"] * needs_certificate]


def _create_certificate(folder: Path, hosts: list[str]) -> None:
    """Create one certificate for all servers. The CA's key is discarded, so it signs no other."""
    names = ",".join(f"{'IP' if _is_ip(host) else 'DNS'}:{host}" for host in hosts)
    with tempfile.TemporaryDirectory() as scratch:
        _sign(scratch, "ca", "-addext", "keyUsage=critical,keyCertSign")
        leaf = ("-addext", f"subjectAltName={names}", "-addext", "basicConstraints=CA:FALSE")
        _sign(scratch, "server", "-CA", "ca.pem", "-CAkey", "ca.key", *leaf)
        folder.mkdir(mode=0o700, exist_ok=True)
        for name in _FILES.values():
            write_private(folder / name, Path(scratch, name).read_bytes(), fsync=True)


def _sign(folder: str, name: str, *options: str) -> None:
    key = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes")
    files = ("-keyout", f"{name}.key", "-out", f"{name}.pem", "-subj", f"/CN=dsec {name}")
    command = ["openssl", "req", "-x509", "-days", str(CERTIFICATE_DAYS), *key, *files, *options]
    try:
        subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True, timeout=30)
    except FileNotFoundError:
        raise Unavailable(f"a certificate needs openssl: {how_to_install('openssl')}") from None
    except subprocess.SubprocessError as error:
        raise Unavailable(f"openssl made no certificate: {getattr(error, 'stderr', '')}") from None


def _is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
