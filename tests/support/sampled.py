"""Sampled mode on the wire, and its random numbers, written from the protocol alone."""

import hashlib
import itertools
import struct
import zlib
from typing import NamedTuple

from support import wire

SUPPORT_SIZE, TOTAL_COUNT = 32, 2**24


def key_of(session_id, slot, generation, seed):
    message = struct.pack("<IIIq", session_id, slot, generation, seed)
    return int.from_bytes(hashlib.blake2b(message, digest_size=8, person=b"PP3-draft-v1").digest(), "little")


def ticket(key, step_id, position):
    """The first word of Philox4x32-10, cut to 24 bits."""
    (b, a), (d, c), (k1, k0) = divmod(step_id, 2**32), divmod(position, 2**32), divmod(key, 2**32)
    d ^= 0x50503301
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(0xD2511F53 * a, 2**32), divmod(0xCD9E8D57 * c, 2**32)
        a, b, c, d = high1 ^ b ^ k0, low1, high0 ^ d ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return a % TOTAL_COUNT


def token_for(drawn_ticket, support, q):
    running = itertools.accumulate(int(share * TOTAL_COUNT) for share in q)
    return next(token for token, count in zip(support, running, strict=True) if count > drawn_ticket)


class Sampled(NamedTuple):
    """One entry of a reply. `support` and `q` have 32 values for each position."""

    draft: wire.Draft
    mask: int
    support: list[tuple[int, ...]]
    q: list[tuple[float, ...]]


class SampledSession(wire.Session):
    @classmethod
    def on(cls, link, geometry, session_id=7):
        session = cls(link, geometry, session_id)
        assert wire.frame_status(session.hello()) == wire.OK
        return session

    def hello(self):
        body = bytearray(self.geometry.hello())
        struct.pack_into("<I", body, 68, 2)
        return self.call(wire.HELLO, bytes(body))

    def send(self, entries, records, step_id=1, flags=wire.SAMPLED):
        """A record is (seed, mask). Every row is `row()`."""
        row_count = sum(entry.n_rows for entry in entries)
        table = b"".join([*(entry.pack() for entry in entries), *(struct.pack("<qI4x", *each) for each in records)])
        offset = (32 + len(table) + 63) // 64 * 64
        head = struct.pack("<QHHIII8x", step_id, len(entries), flags, row_count, self.geometry.row_bytes, offset)
        return self.call(wire.STEP, (head + table).ljust(offset, b"\0") + row_count * self.row())

    def row(self):
        return wire.filler("sampled", self.geometry.row_bytes)

    def sample(self, entries, records, step_id=1):
        return parse(self.send(entries, records, step_id))


def parse(reply):
    assert wire.frame_status(reply) == wire.OK
    count, num_spec, flags = struct.unpack_from("<HHI", reply, 40)
    assert flags == wire.SAMPLED
    values = count * num_spec * SUPPORT_SIZE
    magic, version, n, width, masks, support, q, crc = struct.unpack(
        f"<4sIII{4 * count}s{4 * values}s{4 * values}sI", reply[64 + 8 * count * (1 + num_spec) :]
    )
    assert (magic, version, n, width, crc) == (b"PP3Q", 1, count, num_spec, zlib.crc32(reply[32:-4]))
    supports, qs = list(struct.iter_unpack("<32i", support)), list(struct.iter_unpack("<32f", q))
    return [
        Sampled(draft, mask, supports[i * num_spec : (i + 1) * num_spec], qs[i * num_spec : (i + 1) * num_spec])
        for i, (draft, (mask,)) in enumerate(zip(wire.drafts(reply), struct.iter_unpack("<i", masks), strict=True))
    ]
