"""Writes the well-formed inputs that the fuzzers start from: PYTHONPATH=tests python tests/fuzz/make_seeds.py"""

import json
import struct
from dataclasses import asdict
from pathlib import Path

from support import wire
from support.streams import framed

TINY = wire.Geometry(1, (1, 2, 3, 4, 5), 4, 2, 40, 39, 3, 8, "00" * 32)


def messages(mode, trouble=0):
    """`trouble` is the target's options for the second STEP."""

    def step(*entries):
        records = struct.pack("<qI4x", 42, 1) * len(entries) if mode == 2 else b""
        table = b"".join(entry.pack() for entry in entries) + records
        n_rows, offset = sum(entry.n_rows for entry in entries), (32 + len(table) + 63) // 64 * 64
        head = struct.pack("<QHHIII8x", 1, len(entries), mode, n_rows, TINY.row_bytes, offset)
        return wire.STEP, (head + table).ljust(offset, b"\0") + wire.filler("", n_rows * TINY.row_bytes)

    run = [
        (wire.HELLO, TINY.hello()[:68] + struct.pack("<I", mode) + TINY.hello()[72:]),
        step(wire.Entry(0, 1, 0, 4, 4), wire.Entry(2, 5, 9, 2, 11)),
        step(wire.Entry(2, 4, 0, 1, 1), wire.Entry(0, 1, 3, 3, 6)),
        step(wire.Entry(0, 1, 0, 0, 5)),
        (wire.RESET, struct.pack("<I", 1)),
        step(wire.Entry(0, 1, 0, 0, 5), wire.Entry(1, 1, 0, 1, 1), wire.Entry(2, 5, 11, 1, 12)),
        (wire.STATS, b""),
    ]
    return b"".join(
        struct.pack("<BH", 1 | trouble * (i == 2), 32 + len(body)) + wire.frame(op, 0, 0, body)
        for i, (op, body) in enumerate(run)
    )


def replies():
    def reply(options, flags):
        request = bytes([options, wire.NEED_DRAFT, 0, 9, 1])
        return request + struct.pack("<QHHI16xHHI2i2f", 0, 1, 2, flags, wire.OK, 4, 0, 3, 4, 0.5, 1)

    trailer = struct.pack("<4s4I64i64f4x", b"PP3Q", 1, 1, 2, 1, *[*range(32)] * 2, *[1 / 32] * 64)
    return {
        "greedy": reply(0, 0),
        "margins": reply(4, wire.WANT_MARGIN) + struct.pack("<2f", 0, 7),
        "sampled": reply(8 | 16, wire.SAMPLED) + trailer,
        "hello": bytes(5) + struct.pack("<6I104x", 1, 3, 8, 13, 4, 2),
    }


def framing():
    ping = wire.frame(wire.PING, 1, 1, b"body")
    hello = wire.OFL_HELLO.pack(1, 300, 100, 1, 0, 0, b"", 0, 0, b"dspark-v1", b"host")
    opening = wire.OFL_HEADER.pack(b"OFL1", 1, 1, 0, 0, 0, 0, 0, len(hello), 0, 0, 0, 0, 0) + hello
    send = wire.OFL_HEADER.pack(b"OFL1", 1, 3, wire.PING, 2, 0, 1, 1, len(ping), 80, 0, 0, 0, 0)
    return {
        "stub": b"\2" + framed("tcp", b"no header") + framed("tcp", ping) + framed("tcp", bytes(300)) * 3,
        "ofl": b"\0" + opening + framed("o1tcp", ping) + framed("o1tcp", bytes(300), ofl_op=0) * 3,
        "rdma-short-of-room": b"\0" + send + struct.pack("<QII", 1, 2, 10) * 2 + ping,
        "rdma": b"\0" + send + struct.pack("<QII", 1, 2, 40) * 2 + ping,
    }


def child_lines():
    geometry = {key: value for key, value in asdict(TINY).items() if key != "identity"}
    spec = {"geometry": geometry, "identity": "ab" * 32, "markov_identity": "00" * 32, "max_model_len": 4096}
    spec |= {f"offers_{mode}": True for mode in ("greedy", "margins", "sampling")}
    details = {"ready": {"spec": spec}, "attached": {}, "error": {"kind": "config", "message": 'a "b"\né'}}
    return {event: json.dumps({"event": event, "generation": 1, **more}).encode() for event, more in details.items()}


def recording(taps):
    tensors = {
        "rows": ("BF16", [5, len(taps), 2], bytes(20 * len(taps))),
        "tokens": ("I32", [7], struct.pack("<7i", -1, *range(6))),
        "taps": ("I32", [len(taps)], struct.pack(f"<{len(taps)}i", *taps)),
        "rounds": ("I32", [2, 3], struct.pack("<6i", 2, 3, 2, 5, 0, 0)),
    }
    header, data = {"__metadata__": {"dsparkd_recording": "1"}}, b""
    for name, (dtype, shape, values) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(values)]}
        data += values
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


SEEDS = {
    "child_lines": child_lines(),
    "framing": framing(),
    "messages": {
        "greedy": messages(1),
        "sampled": messages(2),
        "away": messages(1, 2),
        "throws": messages(1, 4),
        "raves": messages(2, 8),
        "restart": messages(1, 16),
    },
    "recording": {"two-taps": recording([3, -1]), "no-taps": recording([])},
    "replies": replies(),
}

for target, seeds in SEEDS.items():
    folder = Path(__file__).parent / "corpus" / target
    folder.mkdir(exist_ok=True)
    for name, seed in seeds.items():
        (folder / name).write_bytes(seed)
