"""The streaming tar reader, and the merging of a command's two streams."""

import asyncio
import contextlib
import io
import random
import tarfile

import pytest

from dsec import InvalidRequest, Output
from dsec.files import as_async
from dsec.output import in_order
from dsec.tar_members import archive_of, decompressed, members


def random_archive(rng, mode="w"):
    buffer, format = io.BytesIO(), rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
    with tarfile.open(fileobj=buffer, mode=mode, format=format) as archive:
        for number in range(rng.randrange(5)):
            header = tarfile.TarInfo(f"{number}{rng.choice(['a', 'é', chr(0xDCFF)]) * 60}" * 2)
            header.uid, header.mtime = rng.choice([5, 1 << 30]), rng.randrange(1 << 34)
            header.type = rng.choice([tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE])
            header.linkname = "t" * rng.randrange(1, 300) * header.issym()
            data = rng.randbytes(rng.choice([0, 1, 512, 2000]) * header.isreg())
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return buffer.getvalue()


def copied(data, size):
    async def copy():
        async def chunks():
            for at in range(0, len(data), size):
                yield data[at : at + size]

        return b"".join([each async for each in archive_of(members(decompressed(chunks())))])

    return asyncio.run(copy())


def described(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return [
            (
                m.name,
                m.type,
                m.uid,
                m.mtime,
                m.linkname,
                m.isreg() and archive.extractfile(m).read(),
            )
            for m in archive
        ]


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
def test_a_copy_has_what_tarfile_reads(mode):
    rng = random.Random(mode)
    for _ in range(15):
        data = random_archive(rng, mode)
        assert described(copied(data, rng.choice([97, 512, 5000]))) == described(data)


def test_a_damaged_archive_raises_only_invalid_request():
    rng, refused = random.Random(2), 0
    for _ in range(200):
        data = bytearray(random_archive(rng, rng.choice(["w", "w", "w:gz"])))
        data[rng.randrange(min(len(data), 1500))] = rng.randrange(256)
        refused += 1
        with contextlib.suppress(InvalidRequest):
            copied(bytes(data[: rng.choice([len(data), rng.randrange(2000)])]), 700)
            refused -= 1
    assert refused > 50


def test_compressed_zeros_are_unpacked_in_small_chunks():
    buffer, header = io.BytesIO(), tarfile.TarInfo("zeros")
    header.size = 5 << 20
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(header, io.BytesIO(bytes(header.size)))

    async def sizes():
        return [len(each) async for each in decompressed(as_async([buffer.getvalue()]))]

    found = asyncio.run(sizes())
    assert max(found) <= 1 << 20
    assert sum(found) > header.size


@pytest.mark.parametrize("honest", [True, False])
def test_reads_of_any_size_give_each_byte_once_and_in_order(honest):
    rng = random.Random(3)
    for _ in range(300):
        streams, marks, written = [b"", b""], [], b""
        for time in range(rng.randrange(12)):
            marks.append((time, *(len(each) if honest else rng.randrange(60) for each in streams)))
            streams[rng.randrange(2)] += (data := rng.randbytes(rng.randrange(1, 9)))
            written += data
        marks.append((99, *map(len, streams)))
        seen, merged = {"stdout": b"", "stderr": b""}, b""
        while list(seen.values()) != streams:
            out, err = (
                Output(
                    source, len(seen[source]), stream[len(seen[source]) :][: rng.randrange(1, 20)]
                )
                for source, stream in zip(seen, streams, strict=True)
            )
            for source, offset, data, _ in in_order(out, err, marks, complete=False):
                assert offset == len(seen[source])
                seen[source] += data
                merged += data
        assert merged == written or not honest
