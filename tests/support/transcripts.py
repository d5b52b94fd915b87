"""Recorded exchanges with a worker that runs the hash drafter.

A transcript is JSON Lines. The first line is the geometry. Each other line has a `note`, a `request` in hex, perhaps
`fill`: [seed, size] for that many SHAKE-128 bytes to append, and the `reply` in hex, as `comparable` gives it.
"""

import json

from support import wire
from support.worker import DATA

NAMES = ["engine-default", "engine-small", "limits", "refusals"]


def load(name):
    """Gives the geometry and the exchanges."""
    shape, *exchanges = map(json.loads, (DATA / "transcripts" / f"{name}.jsonl").read_text().splitlines())
    return wire.Geometry(**{**shape, "taps": tuple(shape["taps"])}), exchanges


def request_of(exchange):
    return bytes.fromhex(exchange["request"]) + wire.filler(*exchange.get("fill", ("", 0)))


def comparable(reply):
    """The reply without what may differ between workers: timings, the name, the sampled capability, statistics."""
    out = bytearray(reply)
    op = wire.HEADER.unpack_from(out)[2]
    if len(out) == wire.HEADER.size:
        return reply
    if op == wire.STEP:
        out[48:56] = bytes(8)
    elif op == wire.HELLO:
        out[44] &= ~8
        out[120:160] = bytes(40)
    elif op == wire.STATS and isinstance(json.loads(out[32:]), dict):
        out[20:24], out[32:] = bytes(4), b""
    return bytes(out)


def replay(link, exchanges):
    assert exchanges
    for line, exchange in enumerate(exchanges, 2):
        reply = comparable(link.call(request_of(exchange)))
        assert reply.hex() == exchange["reply"], f"line {line}: {exchange['note']}"
