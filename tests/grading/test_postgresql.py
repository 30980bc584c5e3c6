"""Reading PostgreSQL's write-ahead log."""

import random
import struct
from itertools import starmap

from dsec.grading.composed.postgresql import records


def test_a_write_ahead_log_gives_its_records_whatever_follows_it():
    generator = random.Random(1)

    def record(id, deletes):
        size = generator.randrange(24, 99)
        return struct.pack("<II8xBB", size, id, 0x10 * deletes, 10).ljust(size + -size % 8)

    for _ in range(200):
        count = generator.randrange(9)
        given = [(generator.randrange(1 << 32), generator.random() < 0.5) for _ in range(count)]
        log = b"".join(starmap(record, given))
        assert [*records(log + bytes(generator.randrange(40)))] == given
        assert [*records(log + generator.randbytes(40))][:count] == given
