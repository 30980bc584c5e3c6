"""Loop devices. Each detaches itself when its last descriptor and mount are gone."""

import errno
import fcntl
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress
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
_SEARCHED_FOR_EACH = 256
_claiming = threading.Lock()  # or our own threads would all be offered the same free device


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


class _Candidates:
    """Numbers of devices that are probably free.

    The kernel's search visits every device in use. So after a long one, the next few numbers are
    tried without it, until one is taken. They are free on a node that is filling up.
    """

    def __init__(self) -> None:
        self._run: Iterator[int] = iter(())

    def next(self) -> int:
        with open(CONTROL, "rb", buffering=0) as control:
            if (number := next(self._run, None)) is None:
                number = fcntl.ioctl(control, _CTL_GET_FREE)
                self._run = iter(range(number + 1, number + 1 + number // _SEARCHED_FOR_EACH))
            elif not os.path.exists(f"/dev/loop{number}"):
                with suppress(FileExistsError):
                    fcntl.ioctl(control, _CTL_ADD, number)
        return number

    def skip_run(self) -> None:
        self._run = iter(())


_candidates = _Candidates()


def attach(file: int, flags: int = 0, label: str = "") -> LoopDevice:
    config = _CONFIG.pack(file, flags | _AUTOCLEAR, label.encode())
    mode = os.O_RDONLY if flags & READ_ONLY else os.O_RDWR
    with _claiming:
        for _ in range(_MAX_ATTEMPTS):
            number = _candidates.next()
            fd = None
            try:
                fd = os.open(f"/dev/loop{number}", mode)
                fcntl.ioctl(fd, _CONFIGURE, bytearray(config))  # mutable, to release the GIL
                return LoopDevice(number, fd)
            except OSError as error:
                if fd is not None:
                    os.close(fd)
                if error.errno not in (errno.EBUSY, errno.ENXIO):  # another process was first
                    raise
                _candidates.skip_run()
    raise OSError(errno.EBUSY, f"other processes took {_MAX_ATTEMPTS} free loop devices in a row")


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
