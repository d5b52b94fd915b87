#!/usr/bin/env python3
"""The hash drafter as an `exec:` child, written from docs/child-protocol.md with the standard library alone."""

import hashlib
import json
import mmap
import os
import select
import socket
import struct

STEP, BEGIN_SESSION, STATS, HEALTH = 1, 2, 3, 4
OK, REQUEST_ERROR, BACKEND_ERROR = 0, 1, 2
CALLED_AT, CHILD_ASLEEP_AT, ANSWERED_AT, CALL_AT, ANSWER_AT = 0, 8, 64, 128, 192
ENTRIES_AT, FAILED_AT, STATS_AT, RESULTS_AT = 256, 2304, 2368, 18752
CALL, ANSWER, ENTRY = struct.Struct("<IIIIQQQII"), struct.Struct("<QII"), struct.Struct("<qqqqQIIIIiI")


class Child:
    def __init__(self):
        self.control = socket.socket(fileno=3)
        load = json.loads(self.control.makefile().readline())
        self.generation, self.spec = load["generation"], {**load["spec"], "offers_margins": True}
        self.geometry = self.spec["geometry"]
        self.rings = [{} for _ in range(self.geometry["max_slots"])]
        self.max_model_len = self.stats_bytes = 0

    def say(self, event, **fields):
        self.control.sendall(json.dumps({"event": event, "generation": self.generation, **fields}).encode() + b"\n")

    def attach(self):
        self.say("ready", spec=self.spec)
        _, files, _, _ = socket.recv_fds(self.control, 4096, 4)
        arena, mailbox, self.call_event, self.answer_event = files
        self.arena, self.mailbox = mmap.mmap(arena, 0, prot=mmap.PROT_READ), mmap.mmap(mailbox, 0)
        # The two counts need single accesses, which `struct` does not make.
        self.words = memoryview(self.mailbox).cast("Q")
        struct.pack_into("<I", self.mailbox, CHILD_ASLEEP_AT, 1)
        self.say("attached")

    def serve(self):
        while self.control not in select.select([self.control, self.call_event], [], [])[0]:
            os.eventfd_read(self.call_event)
            number = self.words[CALLED_AT // 8]
            if number != self.words[ANSWERED_AT // 8]:
                self.answer(number, self.call(*CALL.unpack_from(self.mailbox, CALL_AT)))

    def answer(self, number, outcome):
        ANSWER.pack_into(self.mailbox, ANSWER_AT, self.generation, outcome, self.stats_bytes)
        self.words[ANSWERED_AT // 8] = number
        os.eventfd_write(self.answer_event, 1)

    def call(self, op, reset_slots, max_model_len, mode, step_id, rows_offset, rows_bytes, entry_count, want_margins):
        for slot, ring in enumerate(self.rings):
            if reset_slots >> slot & 1:
                ring.clear()
        if op == STEP:
            for index in range(entry_count):
                self.step(index, rows_offset, *ENTRY.unpack_from(self.mailbox, ENTRIES_AT + index * ENTRY.size))
        elif op == BEGIN_SESSION:
            self.max_model_len = max_model_len
        elif op == STATS:
            stats = json.dumps(
                {
                    "generation": self.generation,
                    "max_model_len": self.max_model_len,
                    "rows_held": sum(map(len, self.rings)),
                }
            ).encode()
            self.mailbox[STATS_AT : STATS_AT + len(stats)], self.stats_bytes = stats, len(stats)
        return OK

    def step(self, index, rows_at, begin, end, first_pos, anchor_pos, _key, slot, first_row, count, wanted, token, _):
        shape, ring = self.geometry, self.rings[slot]
        row_bytes = 2 * shape["hidden"] * len(shape["taps"])
        for row in range(count):
            at = rows_at + (first_row + row) * row_bytes
            ring[(first_pos + row) % shape["window"]] = self.arena[at : at + row_bytes]

        window = b"".join(
            struct.pack("<q", position) + ring[position % shape["window"]] for position in range(begin, end)
        )
        digest = hashlib.blake2b(window + struct.pack("<qq", token, anchor_pos), digest_size=8).digest()
        state, array_bytes = int.from_bytes(digest, "little"), 4 * shape["max_slots"] * shape["num_spec"]
        for position in range(wanted):
            state = (state * 6364136223846793005 + 1442695040888963407) % 2**64
            at = RESULTS_AT + 4 * (index * shape["num_spec"] + position)
            struct.pack_into("<i", self.mailbox, at, (state >> 17) % shape["vocab_size"])
            for confidences_or_margins in (at + array_bytes, at + 2 * array_bytes):
                struct.pack_into("<f", self.mailbox, confidences_or_margins, (state >> 40 & 0xFFFF) / 65535)


if __name__ == "__main__":
    child = Child()
    child.attach()
    child.serve()
