"""Loop devices. Each detaches itself when its last descriptor and mount are gone."""

import errno
import fcntl
import os
import stat
import struct
import threading
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

CONTROL = "/dev/loop-control"
READ_ONLY = 1
DIRECT_IO = 16
_AUTOCLEAR = 4
_GET_STATUS64 = 0x4C05
_CONFIGURE = 0x4C0A
_CTL_ADD, _CTL_GET_FREE = 0x4C80, 0x4C82
_CONFIG = struct.Struct("=I4x52xI64s176x")  # of struct loop_config: fd, lo_flags, lo_file_name
# Of struct loop_info64: the backing file's device and inode, and lo_file_name.
_STATUS = struct.Struct("=QQ40x64s112x")
_MAX_ATTEMPTS = 100
_SEARCH_WIDTH = 32
_ATTACHED = "/sys/block/loop{}/loop"
_searching = threading.Lock()
_free: deque[int] = deque()


@dataclass(frozen=True, slots=True)
class LoopDevice:
    number: int
    fd: int

    @property
    def path(self) -> str:
        return f"/dev/loop{self.number}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self.fd)


def attach(file: int, flags: int = 0, label: str = "") -> LoopDevice:
    """Attach a file to a free device. The kernel flushes the file first, so this can be slow."""
    config = _CONFIG.pack(file, flags | _AUTOCLEAR, label.encode())
    for _ in range(_MAX_ATTEMPTS):
        number = _next_free()
        try:
            with ExitStack() as on_failure:
                fd = _open(number, os.O_RDONLY if flags & READ_ONLY else os.O_RDWR)
                on_failure.callback(os.close, fd)
                fcntl.ioctl(fd, _CONFIGURE, bytearray(config))  # mutable, to release the GIL
                on_failure.pop_all()
                return LoopDevice(number, fd)
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.ENXIO):  # another was first
                raise
    raise OSError(errno.EBUSY, f"other processes took {_MAX_ATTEMPTS} free loop devices in a row")


def _next_free() -> int:
    """The number of a device that was free a while ago, and that no other thread has just got.

    The kernel's search visits every device in use, and offers the same one until that is attached.
    So each search also yields the free numbers that follow.
    """
    with _searching:
        if not _free:
            first = _control(_CTL_GET_FREE)
            later = range(first + 1, first + _SEARCH_WIDTH)
            _free.extend([first, *(n for n in later if not os.path.exists(_ATTACHED.format(n)))])
        return _free.popleft()


def _open(number: int, mode: int) -> int:
    path = f"/dev/loop{number}"
    try:
        return os.open(path, mode)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENXIO):
            raise
    with suppress(FileExistsError):
        _control(_CTL_ADD, number)
    # A container's /dev is a copy of the host's, to which the kernel adds nothing.
    major, minor = map(int, Path(f"/sys/block/loop{number}/dev").read_text().split(":"))
    with suppress(FileExistsError):
        os.mknod(path, stat.S_IFBLK | 0o600, os.makedev(major, minor))
    return os.open(path, mode)


def _control(request: int, number: int = 0) -> int:
    with open(CONTROL, "rb", buffering=0) as control:
        return fcntl.ioctl(control, request, number)


def reopen(number: int, file: os.stat_result, label: str = "") -> LoopDevice | None:
    """Open a device, if it is still backed by this very file and was attached with this label."""
    try:
        fd = os.open(f"/dev/loop{number}", os.O_RDONLY)
    except OSError:
        return None
    with suppress(OSError):
        status = _STATUS.unpack(fcntl.ioctl(fd, _GET_STATUS64, bytes(_STATUS.size)))
        if status == (file.st_dev, file.st_ino, label.encode().ljust(64, b"\0")):
            return LoopDevice(number, fd)
    os.close(fd)
    return None


def backing_files() -> dict[int, Path]:
    """The file behind each attached device on the host."""
    files = {}
    for device in Path("/sys/block").glob("loop*"):
        with suppress(OSError):  # not attached
            path = (device / "loop/backing_file").read_bytes().removesuffix(b"\n")
            files[int(device.name.removeprefix("loop"))] = Path(os.fsdecode(path))
    return files
