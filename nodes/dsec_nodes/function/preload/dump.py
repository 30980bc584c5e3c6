"""Starts `warm.py`, and prints a checkpoint of its fork's child. See `native/restorer/main.c`.

It runs as `python -I -S -c THIS COMMAND...` in the image's Python, 3.8 or later, on x86-64. On
stderr, it lists the paths that the checkpoint depends on, or says why there is none.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import re
import select
import stat
import struct
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

IMPORT_FAILED = 3
CHECKPOINT_FD, MAPPED_FD = 3, 4
HEADER_OFFSET, HEADER_BYTES, HEADER_ADDRESS = 64 << 10, 1 << 20, 0x2000_1000_0000
CONSTANTS_OFFSET = HEADER_BYTES // 2
PAGE = mmap.PAGESIZE
UNUSED_PIDS = 128
"""More than a call uses before its command. Libraries tell that they were forked by a new pid."""

OPEN, CLOSE, MMAP, MPROTECT, BRK, SIGACTION, PREAD, MADVISE = 2, 3, 9, 10, 12, 13, 17, 28
SIGALTSTACK, PRCTL, ARCH_PRCTL, RSEQ = 131, 157, 158, 334
PTRACE_SINGLESTEP, PTRACE_GETREGS, PTRACE_SETREGS, PTRACE_GETFPREGS = 9, 12, 13, 14
PTRACE_GETEVENTMSG, PTRACE_SEIZE, PTRACE_GET_RSEQ_CONFIGURATION = 0x4201, 0x4206, 0x420F
PTRACE_O_TRACEFORK, PTRACE_EVENT_FORK, WALL = 2, 1, 0x40000000
PR_SET_NAME, PR_GET_TID_ADDRESS, ARCH_SET_FS = 15, 40, 0x1002
MAP_FIXED, MAP_GROWSDOWN, MAP_NORESERVE = 0x10, 0x100, 0x4000
MADV_POPULATE_WRITE, PF_EXITING = 23, 4
ADVICE = {"wf": 18, "hg": 14, "nh": 15}  # by its name in smaps: wipe on fork, huge pages or none
PAGE_PRESENT, PAGE_SWAPPED, PAGE_OF_FILE = 1 << 63, 1 << 62, 1 << 61
REGISTERS = """
    r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp ss fs_base
    gs_base ds es fs gs
""".split()  # noqa: SIM905
IN_A_SIGNAL_FRAME = "r8 r9 r10 r11 r12 r13 r14 r15 rdi rsi rbp rbx rdx rax rcx rsp rip eflags"

libc = ctypes.CDLL(None, use_errno=True)


class Mapping(NamedTuple):
    start: int
    end: int
    mode: str
    offset: int
    path: str
    flags: list[str]


def read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def refuse(reason: str) -> NoReturn:
    sys.exit(f"the interpreter {reason}")


def words(*values: int) -> bytes:
    return struct.pack(f"{len(values)}Q", *(value % (1 << 64) for value in values))


def ptrace(request: int, pid: int, address: int = 0, data: int = 0) -> None:
    if libc.ptrace(*map(ctypes.c_long, (request, pid, address, data))) < 0:
        raise OSError(ctypes.get_errno(), f"ptrace request {request} failed")


class Process:
    """A stopped process that this one traces."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.registers = dict(zip(REGISTERS, struct.unpack("27Q", self.get(PTRACE_GETREGS, 216))))  # noqa: B905
        self._memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        self._pages = os.open(f"/proc/{pid}/pagemap", os.O_RDONLY)

    def get(self, request: int, size: int) -> bytes:
        buffer = ctypes.create_string_buffer(size)
        ptrace(request, self.pid, size, ctypes.addressof(buffer))
        return buffer.raw

    def read(self, address: int, size: int) -> bytes:
        return os.pread(self._memory, size, address)

    def call(self, number: int, *arguments: int) -> int:
        """Have it make a system call, by repeating the instruction that it has stopped after."""
        registers = {**self.registers, "rax": number, "rip": self.registers["rip"] - 2}
        registers.update(zip(("rdi", "rsi", "rdx", "r10"), arguments))  # noqa: B905
        buffer = ctypes.create_string_buffer(words(*registers.values()))
        ptrace(PTRACE_SETREGS, self.pid, 0, ctypes.addressof(buffer))
        ptrace(PTRACE_SINGLESTEP, self.pid)
        os.waitpid(self.pid, WALL)
        result: int = struct.unpack("27q", self.get(PTRACE_GETREGS, 216))[REGISTERS.index("rax")]
        if result < 0:
            raise OSError(-result, f"system call {number} failed")
        return result

    def ask(self, size: int, number: int, *arguments: int | None) -> bytes:
        """What a system call writes to the argument that is `None`."""
        unused = self.registers["rsp"] - 512
        self.call(number, *(unused if each is None else each for each in arguments))
        return self.read(unused, size)

    def mappings(self) -> Iterator[Mapping]:
        pattern = r"^(\w+)-(\w+) (\S+) (\w+) \S+ \d+ *([^\n]*)\n.*?^VmFlags:([^\n]*)"
        listed = os.fsdecode(read(f"/proc/{self.pid}/smaps"))
        for start, end, mode, offset, path, flags in re.findall(pattern, listed, re.M | re.S):
            yield Mapping(int(start, 16), int(end, 16), mode, int(offset, 16), path, flags.split())

    def written(self, mapping: Mapping) -> list[tuple[int, int]]:
        """The address and size of each run of pages that a new mapping would not have."""
        count = (mapping.end - mapping.start) // PAGE
        entries = memoryview(os.pread(self._pages, 8 * count, 8 * mapping.start // PAGE)).cast("Q")
        held = PAGE_PRESENT | PAGE_SWAPPED
        marks = bytes(bool(entry & held) and not entry & PAGE_OF_FILE for entry in entries)
        runs = re.finditer(b"\1+", marks)
        return [(mapping.start + run.start() * PAGE, len(run[0]) * PAGE) for run in runs]


class Checkpoint:
    """The system calls that make a copy of a process, and the bytes that they refer to."""

    def __init__(self, process: Process) -> None:
        self.files: set[str] = set()
        self._process = process
        self._calls = bytearray()
        self._constants = bytearray()
        self._runs: list[tuple[int, int]] = []
        self._size = HEADER_OFFSET + HEADER_BYTES
        self._open_file = ""
        self._kernel_pages: list[Mapping] = []
        for mapping in process.mappings():
            if mapping.path.startswith(("[vvar", "[vdso")):
                self._kernel_pages.append(mapping)
            elif mapping.path != "[vsyscall]":
                self._map(mapping)
        self._call(CLOSE, MAPPED_FD)
        self._call(CLOSE, CHECKPOINT_FD)
        self._copy_thread()

    def print(self) -> None:
        [vdso] = (each.start for each in self._kernel_pages if each.path == "[vdso]")
        spans = b"".join(words(each.start, each.end - each.start) for each in self._kernel_pages)
        header = self._layout() + words(self._thread_id(), self._context(), vdso)
        header += spans.ljust(64, b"\0") + self._calls + words(-1)
        if max(len(header), len(self._constants)) > CONSTANTS_OFFSET:
            refuse("has too many mappings")
        for part in (header, self._constants):
            sys.stdout.buffer.write(part.ljust(CONSTANTS_OFFSET, b"\0"))
        for address, size in self._runs:
            for at in range(address, address + size, 1 << 20):
                sys.stdout.buffer.write(self._process.read(at, min(1 << 20, address + size - at)))

    def _call(self, *call: int) -> None:
        self._calls += words(*call).ljust(7 * 8, b"\0")

    def _constant(self, data: bytes) -> int:
        """The address at which the restorer will have these bytes, with a NUL after them."""
        address = HEADER_ADDRESS + CONSTANTS_OFFSET + len(self._constants)
        self._constants += data + bytes(64 - len(data) % 64)
        return address

    def _open(self, path: str) -> None:
        if not os.path.isfile(path) or path.startswith("/dev/"):
            refuse(f"has mapped {path}, which is no file of the image")
        if self._open_file != path:
            if self._open_file:
                self._call(CLOSE, MAPPED_FD)
            self._call(OPEN, self._constant(os.fsencode(path)), os.O_RDONLY)
            self._open_file = path
            self.files.add(path)

    def _map(self, mapping: Mapping) -> None:
        """Pages are copied, not mapped, so that they count and behave as the process's own."""
        start, size = mapping.start, mapping.end - mapping.start
        mode = sum(1 << bit for bit in range(3) if mapping.mode[bit] != "-")
        if "sh" in mapping.flags:
            refuse(f"shares the memory of {mapping.path}")
        flags = mmap.MAP_PRIVATE | MAP_FIXED
        flags |= MAP_GROWSDOWN * ("gd" in mapping.flags) | MAP_NORESERVE * ("nr" in mapping.flags)
        if mapping.path.startswith("/"):
            self._open(mapping.path)
        else:
            flags |= mmap.MAP_ANONYMOUS
        runs = self._process.written(mapping)
        first_mode = mode | mmap.PROT_WRITE if runs else mode
        self._call(MMAP, start, size, first_mode, flags, MAPPED_FD, mapping.offset)
        for flag in ADVICE.keys() & mapping.flags:
            self._call(MADVISE, start, size, ADVICE[flag])
        for address, length in runs:
            self._call(MADVISE, address, length, MADV_POPULATE_WRITE)  # quicker than its faults
            self._call(PREAD, CHECKPOINT_FD, address, length, self._size)
            self._size += length
        self._runs += runs
        if first_mode != mode:
            self._call(MPROTECT, start, size, mode)

    def _copy_thread(self) -> None:
        process = self._process
        self._call(ARCH_PRCTL, ARCH_SET_FS, process.registers["fs_base"])
        self._call(PRCTL, PR_SET_NAME, self._constant(read(f"/proc/{process.pid}/comm")[:-1]))
        rseq = process.get(PTRACE_GET_RSEQ_CONFIGURATION, 24)
        address, size, signature = struct.unpack_from("QII", rseq)
        if address:
            self._call(RSEQ, address, size, 0, signature)
        for number in range(1, 65):
            action = process.ask(32, SIGACTION, number, 0, None, 8)
            if any(action[:8]):
                self._call(SIGACTION, number, self._constant(action), 0, 8)

    def _layout(self) -> bytes:
        """A `struct prctl_mm_map`, from the fields of proc_pid_stat(5)."""
        fields = read(f"/proc/{self._process.pid}/stat").rpartition(b")")[2].split()
        before, after = (26, 27, 45, 46, 47), (28, 48, 49, 50, 51)
        values = [int(fields[number - 3]) for number in before + after]
        values.insert(len(before), self._process.call(BRK, 0))
        return words(*values, 0) + struct.pack("Ii", 0, -1)

    def _thread_id(self) -> int:
        address = int.from_bytes(self._process.ask(8, PRCTL, PR_GET_TID_ADDRESS, None), "little")
        if not address or self._process.read(address, 4) != struct.pack("i", self._process.pid):
            refuse("does not use the GNU C library")
        return address

    def _context(self) -> int:
        """A `struct ucontext`, as `rt_sigreturn` takes it."""
        process, registers = self._process, self._process.registers
        floating = process.get(PTRACE_GETFPREGS, 512)[:464].ljust(512, b"\0")  # no extended state
        context = words(0, 0) + process.ask(24, SIGALTSTACK, 0, None)
        context += words(*(registers[name] for name in IN_A_SIGNAL_FRAME.split()))
        context += struct.pack("H4xH32x", registers["cs"], registers["ss"])
        context += words(self._constant(floating)) + bytes(64)
        return self._constant(context + words(int(status(process.pid, "SigBlk"), 16)))


def status(pid: int, key: str) -> str:
    return os.fsdecode(read(f"/proc/{pid}/status")).partition(f"\n{key}:")[2].split()[0]


def is_running(thread: str) -> bool:
    """A thread that was joined, as OpenBLAS's are at a fork, is listed until its exit is over."""
    try:
        return not int(read(f"{thread}/stat").rpartition(b")")[2].split()[6]) & PF_EXITING
    except (FileNotFoundError, ProcessLookupError):
        return False


def inherited(pid: int) -> tuple[object, ...]:
    """What a call gets from the init, and not from the checkpoint."""
    settings = [status(pid, key) for key in ("Umask", "Uid", "Gid", "Seccomp_filters")]
    # The node may move a process to other cores, but never to more or fewer.
    scheduling = len(os.sched_getaffinity(pid)), os.getpriority(os.PRIO_PROCESS, pid)
    return settings, scheduling, read(f"/proc/{pid}/limits"), os.readlink(f"/proc/{pid}/cwd")


def start(command: list[str]) -> tuple[Process, bytes]:
    """Run the warm interpreter up to its fork. Returns the child, and the interpreter's report."""
    for _ in range(UNUSED_PIDS):
        thread = threading.Thread()
        thread.start()
        thread.join()
    (output, their_output), (report, their_report), (their_go, go) = os.pipe(), os.pipe(), os.pipe()
    environment = dict(each.split(b"=", 1) for each in read("/proc/self/environ").split(b"\0")[:-1])
    has_input = stat.S_ISFIFO(os.fstat(0).st_mode)
    if (pid := os.fork()) == 0:
        for number, fd in enumerate((their_output, their_output, their_report, their_go), 1):
            os.dup2(fd, number)
        os.execve(sys.executable, command, environment)
    os.close(their_report)
    if output in select.select([output, report], [], [])[0]:
        refuse("has printed something")
    with open(report, "rb") as file:
        reported = file.read()
    if not reported:
        refuse("has exited")
    if reported.startswith(b"\0"):
        refuse(reported[1:].decode())
    if b"\0" not in reported:
        os.write(2, reported)
        sys.exit(IMPORT_FAILED)
    ptrace(PTRACE_SEIZE, pid, 0, PTRACE_O_TRACEFORK)
    os.close(go)
    if os.waitpid(pid, WALL)[1] >> 16 != PTRACE_EVENT_FORK:
        refuse("did not fork")
    child = ctypes.c_long()
    ptrace(PTRACE_GETEVENTMSG, pid, 0, ctypes.addressof(child))
    os.waitpid(child.value, WALL)

    if sorted(os.listdir(f"/proc/{child.value}/fd")) != ["0", "1", "2"]:
        refuse("has left a file open")
    if len([name for name in os.listdir("/proc") if name.isdigit()]) > 4:  # with the init
        refuse("has left a process running")
    if inherited(child.value) != inherited(os.getpid()):
        refuse("has changed its folder, user, limits or priority")
    if has_input and not os.read(0, 1):
        refuse("has read its input")
    process = Process(child.value)
    if sum(is_running(f"/proc/{pid}/task/{each}") for each in os.listdir(f"/proc/{pid}/task")) > 1:
        refuse("has left a thread running")
    return process, reported


def main() -> None:
    if read("/proc/self/cmdline").split(b"\0")[:2] != [os.fsencode(sys.argv[1]), b"-I"]:
        refuse("is started by a script")
    process, paths = start(sys.argv[1:])
    checkpoint = Checkpoint(process)
    checkpoint.print()
    sys.stderr.buffer.write(b"\0".join([paths, *map(os.fsencode, checkpoint.files)]))


if __name__ == "__main__":
    main()
