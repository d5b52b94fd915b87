"""Drafters written in Python. Each is also a factory for `--drafter python:support.python_drafters:NAME`."""

import ctypes
import logging
import os
import time

import numpy as np

import dsparkd
from support import wire
from support.worker import SMALL

IDENTITY = bytes.fromhex(SMALL.identity)
# Anchor tokens that make `Moody` misbehave.
RAISE, NOT_A_NUMBER, MINUS_ONE, FAIL, FALL_ILL, SLEEP, HOLD_THE_GIL, CRASH, EXIT = range(100, 109)


def geometry_of(shape=SMALL):
    return dsparkd.Geometry(**{name: value for name, value in vars(shape).items() if name != "identity"})


def hash_function(geometry):
    return dsparkd.FunctionDrafter(wire.hash_drafts, geometry, identity=IDENTITY)


def hash_function_with_margins(geometry):
    def drafts(*arguments):
        ids, confidences = wire.hash_drafts(*arguments)
        return ids, confidences, confidences

    return dsparkd.FunctionDrafter(drafts, geometry, identity=IDENTITY, offers_margins=True)


class Moody(dsparkd.Drafter):
    """Drafts its anchor token, or samples around it."""

    def __init__(self, geometry):
        self.spec = dsparkd.Spec(geometry, identity=IDENTITY, offers_margins=True, offers_sampling=True)
        self.well = True

    def step(self, batch):
        for index, entry in enumerate(batch.entries):
            batch.ids[index] = entry.anchor_token
            for position in range(entry.wanted if entry.sample else 0):
                logits = -np.abs(np.arange(self.spec.geometry.vocab_size) - entry.anchor_token) / 8
                draw = entry.sampling_key, batch.step_id, entry.anchor_pos + position
                outputs = batch.support[index, position], batch.q[index, position]
                batch.ids[index, position] = dsparkd.sample(logits, *draw, *outputs)
            self.misbehave(entry.anchor_token, batch, index)

    def misbehave(self, token, batch, index):
        if token == RAISE:
            raise RuntimeError("as asked, in \udcff")
        if token == NOT_A_NUMBER:
            batch.confidences[index, 1] = np.nan
        if token == MINUS_ONE:
            batch.ids[index, 0] = -1
        if token in (FAIL, FALL_ILL):
            batch.failed[index] = 1
            self.well = token == FAIL
        if token == SLEEP:
            os.write(2, b"asleep\n")
            time.sleep(120)
        if token == HOLD_THE_GIL:
            ctypes.PyDLL(None).sleep(120)
        if token == CRASH:
            os._exit(9)
        if token == EXIT:
            raise SystemExit

    def healthy(self):
        return self.well

    def stats(self):
        return {"load": np.float32(0.5)}


class LastTokens(dsparkd.Drafter):
    """Drafts the tokens of its newest rows."""

    def __init__(self, geometry):
        self.spec = dsparkd.Spec(geometry)

    def step(self, batch):
        for index, entry in enumerate(batch.entries):
            batch.ids[index] = batch.tokens_of(entry)[-entry.wanted :]


def chatty(geometry):
    logging.getLogger("backend").info("weights are loaded")
    print('{"event": "not for the worker"}')
    return Moody(geometry)


def optioned(geometry, root, tp_size=1):
    print(f"{root!r} {tp_size!r}")
    return Moody(geometry)


def raising(geometry):
    raise OSError("the weights are gone")


def not_a_drafter(geometry):
    return wire.hash_drafts


class Unprepared(Moody):
    def prepare(self, arena):
        raise MemoryError("no room on the GPU")
