"""The bytes of a TCP connection, for tests that choose how they are cut, and an engine that checks its drafts."""

import os
import socket
import struct

from support import wire
from support.worker import PATIENCE_S

SOAK = os.environ.get("DSPARK_SOAK") == "1"
SCHEMES = ["tcp", "o1tcp"]
TCP_IOS = ["uring", "sockets"]


def soak_seconds(whole):
    return max(1, whole * int(os.environ.get("DSPARK_SOAK_PERCENT", 100)) // 100)


def dial(port):
    peer = socket.create_connection(("127.0.0.1", port), PATIENCE_S)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return peer


def kill(peer):
    """Resets the connection, as the kernel does for a process that dies with bytes unread."""
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    peer.close()


def opening(scheme):
    """What a client sends before its first frame."""
    hello = wire.OFL_HELLO.pack(1, wire.MAX_REQUEST, wire.MAX_REPLY, 1, 0, 0, b"", 0, 0, b"dspark-v1", b"")
    header = wire.OFL_HEADER.pack(b"OFL1", 1, 1, 0, 0, 0, 0, 0, len(hello), 0, 0, 0, 0, 0)
    return b"" if scheme == "tcp" else header + hello


def framed(scheme, message, ofl_op=wire.STEP):
    if scheme == "tcp":
        return struct.pack("<I", len(message)) + message
    return wire.OFL_HEADER.pack(b"OFL1", 1, 3, ofl_op, 0, 0, 1, 1, len(message), wire.MAX_REPLY, 0, 0, 0, 0) + message


def read_message(scheme, stream):
    """The next message of a binary file, without its framing."""
    if scheme == "tcp":
        return stream.read(struct.unpack("<I", stream.read(4))[0])
    return stream.read(wire.OFL_HEADER.unpack(stream.read(wire.OFL_HEADER.size))[8])


class Engine(wire.Session):
    """Decodes one request, a row a round, and holds the hash drafter to its rule."""

    def __init__(self, link, geometry, session_id=7):
        super().__init__(link, geometry, session_id)
        self.rows = []

    @classmethod
    def on(cls, worker, scheme="tcp", session_id=7):
        engine = cls(worker.connect(scheme), worker.geometry, session_id)
        assert wire.frame_status(engine.hello()) == wire.OK
        return engine

    def next_round(self):
        """Gives a STEP, and the ids that must come back."""
        shape, position = self.geometry, len(self.rows)
        self.rows.append((position, wire.filler(str(position), shape.row_bytes)))
        ids, _ = wire.hash_drafts(self.rows[-shape.window :], 7, position + 1, shape.num_spec, shape.vocab_size)
        return self.step_message([wire.Entry(0, 1, position, 1, position + 1)], self.rows[-1][1]), tuple(ids)

    def decode(self, rounds=1):
        for _ in range(rounds):
            message, ids = self.next_round()
            assert wire.drafts(self.link.call(message))[0].ids == ids
