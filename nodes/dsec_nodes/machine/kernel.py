"""Provides the kernel that guests boot, Debian's or the operator's own, and an initramfs for it.

    XDG_CACHE_HOME/dsec/kernels-v1/<kernel>/     vmlinuz, vmlinux, modules/, <programs>.cpio
    XDG_CACHE_HOME/dsec/kernels-v1/latest        the package that was last used

Names are derived from the content, so a path always holds the same bytes.
"""

import hashlib
import platform
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

from dsec_events.files import compression
from dsec_events.files.private import sync
from dsec_events.model.errors import Unavailable
from dsec_layers import debian
from dsec_layers.cache import cache_folder, lock_entry
from dsec_layers.checks import has_apt, how_to_install
from dsec_layers.programs import output_of, running
from dsec_nodes.isolation.launcher import BINARIES, INIT
from dsec_nodes.machine import initramfs, kernel_cache
from dsec_nodes.machine.vmm import Kernel

GUEST_AGENT = BINARIES / "dsec-steward"
"""The guest agent. Its file keeps this name, as users' disks hold it."""
PACKAGE = "linux-image-cloud-amd64"
ARGUMENTS = (
    "rdinit=/dsec-steward quiet panic=-1 cryptomgr.notests no_timer_check audit=0"
    " i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd"
    # Zeroing on allocation would touch, and so cost the host, pages that the guest never uses.
    " init_on_alloc=0"
)
"""Kernel arguments for the guest agent and a fast boot. A monitor adds its console and clock."""
MAX_DOWNLOAD_SECONDS = 600.0

_Apt = dict[str, str] | None
"""The environment for apt's programs, or None for the host's own."""
_CACHE = "kernels-v1"
_ELF = b"\x7fELF"
_BZIMAGE = struct.Struct("<497xB16x4s66xII")  # setup sectors, magic, the payload's offset and size


def allowance_mb(memory_mb: int) -> int:
    """What a guest needs beyond its workload's memory, for its kernel and for held output."""
    return 192 + memory_mb // 48  # the kernel keeps 64 bytes about each page, and page tables


def missing(own: Path | None = None) -> str | None:
    """Why `provide` cannot succeed on this host, as far as that shows without trying."""
    if platform.machine() != "x86_64":
        return f"virtual machines need an x86_64 host, and this one is {platform.machine()}"
    if not (GUEST_AGENT.exists() and INIT.exists()):
        install = how_to_install("gcc", "libc6-dev")
        return f"{GUEST_AGENT} was not built; {install}, and reinstall dsec"
    if own is not None:
        return None if own.is_file() else f"the guest kernel {own} is not a file"
    if has_apt() or (cache_folder(_CACHE) / "latest").exists():
        return None
    return "the guest kernel comes from Debian's package, and this host has no apt; give --kernel"


def provide(
    own: Path | None = None, modules: Path | None = None, *, user: Path | None = None, keep: int = 1
) -> Kernel:
    """Return the guest kernel, downloading or unpacking it on first use. Blocks.

    `modules` is the folder with the modules of `own`, which may have them all built in. If `user`
    names the calling backend's folder, the cache is then trimmed to `keep` kernels.
    """
    if why := missing(own):
        raise Unavailable(why)
    if modules is not None and (own is None or not modules.is_dir()):
        raise Unavailable(f"{modules} must be a folder of modules, given with their kernel")
    cache = cache_folder(_CACHE)
    try:
        with lock_entry(cache / "kernel", lambda _: None):
            folder = _packaged(cache) if own is None else _supplied(cache, own, modules)
            programs = _digest(GUEST_AGENT, INIT, Path(initramfs.__file__))
            archive = _once(
                folder / f"{programs}.cpio",
                partial(initramfs.write, programs=(GUEST_AGENT, INIT), modules=folder / "modules"),
            )
            if user is not None:
                kernel_cache.record_use(archive, user, keep)
    except OSError as error:
        raise Unavailable(f"cannot make the guest kernel in {cache}: {error}") from error
    elf = folder / "vmlinux"
    return Kernel(str(folder / "vmlinuz"), str(elf) if elf.exists() else None, str(archive))


def elf_of(image: bytes) -> bytes | None:
    """The kernel inside a bzImage, unless this host lacks the program that unpacks it."""
    if image.startswith(_ELF):
        return image
    sectors, magic, offset, size = _BZIMAGE.unpack_from(image.ljust(_BZIMAGE.size, b"\0"))
    if magic != b"HdrS":
        raise Unavailable("the guest kernel is neither a bzImage nor an ELF file")
    payload = image[((sectors or 4) + 1) * 512 + offset :][:size]
    command = compression.decompressor(payload)
    if command is None or not shutil.which(program := command[0]):
        return None
    if program != "gzip":  # whose own format ends in the size that the build adds to the others
        payload = payload[:-4]
    with running(command, timeout=120, stdin=subprocess.PIPE) as unpacker:
        elf, _ = unpacker.communicate(payload)
    if unpacker.returncode or not elf.startswith(_ELF):
        raise Unavailable(f"the guest kernel is damaged: {program} cannot unpack it")
    return elf


def _packaged(cache: Path) -> Path:
    """Get the newest kernel that apt knows of, or else the last one that was used."""
    latest = cache / "latest"
    try:
        with tempfile.TemporaryDirectory(dir=cache, prefix=".draft-") as lists:
            apt = None if debian.is_host() else debian.private_apt(debian.SUITE, Path(lists))
            package = _newest_package(apt)
            folder = _once(cache / package.replace("=", "_"), partial(_download, package, apt))
    except Unavailable:
        if not latest.exists():
            raise
        return latest.resolve()
    latest.unlink(missing_ok=True)
    latest.symlink_to(folder.name)
    return folder


def _newest_package(apt: _Apt) -> str:
    """The kernel's package as `name=version`. `PACKAGE` is a metapackage that depends on it."""
    with suppress(Unavailable):
        record = output_of(["apt-cache", "show", "--no-all-versions", PACKAGE], timeout=60, env=apt)
        if found := re.search(r"^Depends:.*?(linux-image-[\w.+-]+) \(= ([^)]+)\)", record, re.M):
            return f"{found[1]}={found[2]}"
    raise Unavailable(f"apt does not know {PACKAGE}, the guest kernel; run `apt-get update`")


def _parts_of(package: str, apt: _Apt) -> list[str]:
    """The packages with its files. After Debian 13, the kernel and its modules have one each."""
    record = output_of(["apt-cache", "show", package], timeout=60, env=apt)
    depends = "".join(re.findall(r"^Depends:.*", record, re.M)[:1])
    split = re.findall(r"(linux-(?:binary|modules)-[\w.+-]+) \(= ([^)]+)\)", depends)
    return [package, *(f"{name}={version}" for name, version in split)]


def _download(package: str, apt: _Apt, folder: Path) -> None:
    scratch = folder.parent
    fetch = ["env", f"--chdir={scratch}", "apt-get", "-o", "APT::Sandbox::User=root", "download"]
    try:
        output_of([*fetch, *_parts_of(package, apt)], timeout=MAX_DOWNLOAD_SECONDS, env=apt)
    except Unavailable as error:
        raise Unavailable(f"cannot download {package}; run `apt-get update`. {error}") from error
    tree = scratch / "package"
    for archive in scratch.glob("*.deb"):
        output_of(["dpkg-deb", "--extract", str(archive), str(tree)], timeout=300)
    image = next(chain(tree.glob("boot/vmlinuz-*"), tree.glob("usr/lib/modules/*/vmlinuz")), None)
    if image is None:
        raise Unavailable(f"{package} holds no kernel; supply one")
    _unpack(image, tree, folder)


def _supplied(cache: Path, image: Path, modules: Path | None) -> Path:
    name = _digest(image, *(initramfs.needed_modules(modules).values() if modules else ()))
    return _once(cache / f"own-{name}", partial(_unpack, image, modules))


def _unpack(image: Path, modules: Path | None, folder: Path) -> None:
    (folder / "modules").mkdir(parents=True)
    content = image.read_bytes()
    (folder / "vmlinuz").write_bytes(content)
    if elf := elf_of(content):
        (folder / "vmlinux").write_bytes(elf)
    for name, path in initramfs.needed_modules(modules).items() if modules else ():
        (folder / "modules" / f"{name}.ko").write_bytes(initramfs.read_module(path))


def _once(path: Path, make: Callable[[Path], None]) -> Path:
    """Create `path` atomically and world-readable, unless it exists. `make` writes a draft."""
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".draft-") as scratch:
            draft = Path(scratch, "draft")
            make(draft)
            for part in (draft, *draft.rglob("*")):
                part.chmod(0o755 if part.is_dir() else 0o644)
                sync(part)
            draft.rename(path)
    return path


def _digest(*files: Path) -> str:
    digests = (hashlib.sha256(file.read_bytes()).digest() for file in files)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]
