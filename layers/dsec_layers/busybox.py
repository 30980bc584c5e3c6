"""The smallest useful root file system: the host's static busybox, and a link for each applet."""

import io
import struct
import tarfile
from pathlib import Path

from dsec_events.model.errors import Unavailable
from dsec_layers.checks import how_to_install, require
from dsec_layers.programs import output_of

_FOLDERS = {
    **dict.fromkeys(("dev", "etc", "home", "mnt", "opt", "proc", "run", "sys", "var"), 0o755),
    **dict.fromkeys(("usr", "usr/bin", "usr/sbin", "usr/local", "usr/local/bin"), 0o755),
    **dict.fromkeys(("tmp", "var/tmp"), 0o1777),
    "root": 0o700,
}
_FILES = {
    "etc/passwd": b"root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/home:/bin/false\n",
    "etc/group": b"root:x:0:\nnogroup:x:65534:\n",
    "etc/hosts": b"127.0.0.1 localhost\n::1 localhost\n",
}
_LINKS = {"bin": "usr/bin", "sbin": "usr/sbin", "etc/mtab": "/proc/self/mounts"}
_PT_INTERP = 3


def write_busybox_tar(path: Path) -> None:
    program = Path(require("busybox"))
    binary = program.read_bytes()
    if not _is_static(binary):
        raise Unavailable(
            f"{program} is not a static 64-bit program: {how_to_install('busybox-static')}"
        )
    # As in Debian, /bin is /usr/bin, so that one toolkit layer suits both built-in images.
    applets = output_of(["busybox", "--list-full"], timeout=10).split()
    links = {f"usr/{a.removeprefix('usr/')}": "/usr/bin/busybox" for a in applets if "/" in a}
    links.pop("usr/bin/busybox", None)

    with tarfile.open(path, "w") as tar:

        def add(name: str, kind: bytes, mode: int, data: bytes = b"", link: str = "") -> None:
            header = tarfile.TarInfo(name)
            header.type, header.mode, header.size, header.linkname = kind, mode, len(data), link
            tar.addfile(header, io.BytesIO(data))

        for name, mode in _FOLDERS.items():
            add(name, tarfile.DIRTYPE, mode)
        for name, data in _FILES.items():
            add(name, tarfile.REGTYPE, 0o644, data)
        add("usr/bin/busybox", tarfile.REGTYPE, 0o755, binary)
        for name, target in (_LINKS | links).items():
            add(name, tarfile.SYMTYPE, 0o777, link=target)


def _is_static(elf: bytes) -> bool:
    """Whether this is a 64-bit ELF file that names no dynamic loader."""
    if not elf.startswith(b"\x7fELF\x02"):
        return False
    table, entry_size, count = struct.unpack_from("=32xQ14xHH", elf)
    kinds = (struct.unpack_from("=I", elf, table + i * entry_size)[0] for i in range(count))
    return _PT_INTERP not in kinds
