"""What a guest sends is read with care: its steward's answers, and its account of its files."""

import asyncio
import os
import random
import socket
import stat

import pytest

from dsec_events.errors import FileError
from dsec_nodes.container import disk
from dsec_nodes.machine import link
from dsec_nodes.machine.changes import ENTRY, RECORD, Kind, unpack

FOLDER, FILE, LINK = stat.S_IFDIR | 0o755, stat.S_IFREG | 0o644, stat.S_IFLNK | 0o777


def record(kind, body=b"", number=0):
    return RECORD.pack(kind, len(body), number) + body


def entry(name, mode, size=0, links=1, inode=0, device=0):
    return record(Kind.ENTRY, ENTRY.pack(mode, 5, 6, links, inode, device, size, 1000, 7) + name)


def tree(*records):
    return [entry(b".", FOLDER), *records, record(Kind.LEAVE)]


def in_parts(rng, data):
    cuts = sorted(rng.randrange(len(data) + 1) for _ in range(5))
    return (data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True))


def invent(rng, path, expected):
    """The records of a random folder's entries. `expected` gets what each path should hold."""
    for number in range(rng.randrange(1, 5)):
        name = rng.choice((b"a", b"\xff\n", b"...", b"-")) + b"%d" % number
        place, data = path + b"/" + name, rng.randbytes(rng.randrange(1, 50))
        kind = rng.choice(("file", "link", "whiteout", *["folder"] * (path.count(b"/") < 3)))
        if kind == "file":
            hole = rng.choice((0, 9000))
            yield entry(name, FILE, hole + len(data) + 3)
            yield record(Kind.XATTR, b"user.note\0" + data)
            yield record(Kind.DATA, data, hole)
            expected[place] = (FILE, bytes(hole) + data + bytes(3), {"user.note": data})
        elif kind == "link":
            yield entry(name, LINK) + record(Kind.DATA, b"../outside")
            expected[place] = (LINK, b"../outside", {})
        elif kind == "whiteout":
            yield entry(name, stat.S_IFCHR, links=9)
            expected[place] = (stat.S_IFCHR, None, {})
        else:
            yield entry(name, FOLDER) + record(Kind.XATTR, b"trusted.overlay.redirect\0/old")
            yield from invent(rng, place, expected)
            yield record(Kind.LEAVE)
            expected[place] = (FOLDER, None, {"trusted.overlay.redirect": b"/old"})


def survey(root):
    found = {}
    for folder, folders, files in os.walk(bytes(root)):
        for path in (folder + b"/" + name for name in folders + files):
            status, content = os.lstat(path), None
            assert not stat.S_ISBLK(status.st_mode)
            assert status.st_rdev == 0
            if stat.S_ISLNK(status.st_mode):
                content = os.readlink(path)
            elif stat.S_ISREG(status.st_mode):
                with open(path, "rb") as file:
                    content = file.read(1 << 16)
            names = os.listxattr(path, follow_symlinks=False)
            xattrs = {name: os.getxattr(path, name, follow_symlinks=False) for name in names}
            found[path.removeprefix(bytes(root))] = (status.st_mode, content, xattrs)
    return found


@pytest.fixture
def scratch(tmp_path):
    """Makes empty folders, and fails the test if what is beside them has changed."""
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "file").write_text("the host's")
    before, made = (survey(outside), outside.stat().st_mode, outside.stat().st_uid), []

    def make():
        made.append(tmp_path / str(len(made)))
        made[-1].mkdir()
        return made[-1]

    yield make
    assert (survey(outside), outside.stat().st_mode, outside.stat().st_uid) == before
    assert set(tmp_path.iterdir()) == {outside, *made}


def test_any_tree_arrives_as_it_was(scratch):
    for seed in range(40):
        rng, expected = random.Random(seed), {}
        data = b"".join(tree(*invent(rng, b"", expected)))
        assert survey(unpack(in_parts(rng, data), scratch(), 8)) == expected


def test_a_damaged_account_is_refused_or_harmless(scratch):
    refused = 0
    for seed in range(300):
        rng = random.Random(seed)
        records = tree(*invent(rng, b"", {}))
        if seed % 2:
            records.insert(rng.randrange(len(records)), rng.choice(records))
            del records[rng.randrange(len(records))]
        data = bytearray(b"".join(records))
        for _ in range(0 if seed % 2 else 3):
            data[rng.randrange(len(data))] = rng.choice((0, 0xFF, ord("/"), rng.randrange(256)))
        folder = scratch()
        try:
            unpack(in_parts(rng, bytes(data)), folder, 8)
        except FileError:
            refused += 1
        assert set(os.listdir(folder)) <= {"upper", "links"}
        survey(folder)
    assert 50 < refused < 300


def test_no_name_leads_through_a_link(scratch, tmp_path):
    outside = bytes(tmp_path / "outside")
    to_folder = entry(b"a", LINK) + record(Kind.DATA, outside)
    to_file = entry(b"a", LINK, links=2) + record(Kind.DATA, outside + b"/file")
    for records in (
        (to_folder, entry(b"a", FOLDER), entry(b"new", FILE), record(Kind.LEAVE)),
        (to_folder, entry(b"a/new", FILE)),
        (to_file, entry(b"a", FILE, 1), record(Kind.DATA, b"x")),
        (to_file, entry(b"b", FILE, 1, links=2), record(Kind.DATA, b"x")),
        (entry(b"..", FOLDER), record(Kind.LEAVE)),
    ):
        with pytest.raises(FileError):
            unpack(iter(tree(*records)), scratch(), 8)


def test_devices_and_foreign_attributes_are_dropped(scratch):
    device = entry(b"disk", stat.S_IFBLK | 0o666, device=os.makedev(7, 0))
    label = entry(b"file", FILE) + record(Kind.XATTR, b"trusted.overlay.metacopy\0")
    assert survey(unpack(iter(tree(device, label)), scratch(), 8)) == {
        b"/disk": (stat.S_IFSOCK | 0o666, None, {}),
        b"/file": (FILE, b"", {}),
    }


def test_it_holds_no_more_than_the_disk(scratch):
    def scattered(count):
        bytes_apart = (record(Kind.DATA, b"x", n << 12) for n in range(count))
        return iter(tree(entry(b"a", FILE, 1 << 30), *bytes_apart))

    assert (unpack(scattered(250), scratch(), 1) / "a").stat().st_size == 1 << 30
    with pytest.raises(FileError, match="more than its disk"):
        unpack(scattered(260), scratch(), 1)


def test_it_leaves_room_on_the_nodes_disk(scratch, monkeypatch):
    monkeypatch.setattr(disk, "MIN_HOST_FREE_MB", 1 << 40)
    with pytest.raises(FileError, match="no room"):
        unpack(iter(tree(entry(b"a", FILE))), scratch(), 1)


@pytest.fixture
async def linked():
    """A link with one request on its way, and the nonce of that."""
    ours, theirs = socket.socketpair()
    with theirs:
        wire = await link.Link.over(ours)
        answer = wire.send(link.Op.HELLO)
        yield wire, answer, theirs.recv(100)[len(link.MAGIC) :][: link.NONCE_BYTES]
        wire.fail(OSError())
        await asyncio.sleep(0)


async def test_answers_are_found_among_stale_bytes(linked):
    wire, answer, nonce = linked
    rng = random.Random(1)
    for number in range(1, 200):
        body = rng.choice((b"", link.MAGIC, nonce)) + rng.randbytes(rng.randrange(100))
        stale = link.HEADER.pack(bytes(16), number, 0, 500) + nonce[: rng.randrange(16)]
        stale = stale[rng.randrange(len(stale)) :] + b"\0"
        for part in in_parts(rng, stale + link.HEADER.pack(nonce, number, 3, len(body)) + body):
            wire.data_received(part)
        assert answer.result() == (3, body)
        answer = wire.send(link.Op.HELLO)
    answer.cancel()


@pytest.mark.parametrize("fault", ["huge", "endless"])
async def test_a_guest_cannot_fill_the_nodes_memory(linked, fault):
    wire, answer, nonce = linked
    if fault == "huge":
        wire.data_received(link.HEADER.pack(nonce, 1, 0, link.MAX_ANSWER + 1))
    else:
        wire.data_received(bytes(link.MAX_STALE_BYTES + 100))
    assert isinstance(answer.exception(), OSError)
