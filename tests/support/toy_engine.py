"""An engine with a paged KV cache and no model, and a drafter that checks the rows that it gets from it.

A row is a digest of the whole text up to its token, and decides the next token. So only a request's own rows give
drafts that stand.
"""

import threading
from collections import Counter

import numpy as np

import dsparkd
from dsparkd.engine_core import EngineCore, TargetStep

VOCABULARY, NUM_SPEC, WINDOW, BLOCK = 1000, 3, 16, 4
SHAPE = {"hidden": 4, "taps": (0,), "window": WINDOW, "num_spec": NUM_SPEC, "vocab_size": VOCABULARY, "noise_token": 0}


def row_after(row, token):
    return (row * 6364136223846793005 + token + 1) % 2**64


def token_after(row):
    return (row >> 33) % VOCABULARY


def prompt_of(length, seed):
    return np.random.default_rng(seed).integers(0, VOCABULARY, length).tolist()


class Checker(dsparkd.Drafter):
    """Counts each window as "whole", "short" or "wrong". It stands still while `running` is clear."""

    def __init__(self, max_slots=4):
        self.spec = dsparkd.Spec(dsparkd.Geometry(**SHAPE, max_slots=max_slots, reads_tokens=True))
        self.verdicts, self.is_useless, self.running = Counter(), False, threading.Event()
        self.running.set()
        self._slots = [{} for _ in range(max_slots)]

    def step(self, batch):
        self.running.wait()
        for index, entry in enumerate(batch.entries):
            held = self._slots[entry.slot]
            rows = [int.from_bytes(row.tobytes(), "little") for row in batch.rows_of(entry)]
            held.update(enumerate(zip(rows, batch.tokens_of(entry).tolist(), strict=True), entry.first_pos))
            if not entry.wanted:
                continue
            window = [held[position] for position in range(entry.begin, entry.end)]
            row, token = window[0][0], entry.anchor_token
            chain = [row, *(row := row_after(row, each) for _, each in window[1:])]
            is_right = chain == [each for each, _ in window] and token_after(row) == token
            self.verdicts[
                "wrong" if not is_right else "whole" if len(window) == min(entry.end, WINDOW) else "short"
            ] += 1
            for place in range(entry.wanted):
                row = row_after(row, token)
                token = token_after(row)
                batch.ids[index, place] = (token + self.is_useless) % VOCABULARY
            batch.confidences[index] = 0.9

    def take_verdicts(self):
        verdicts, self.verdicts = self.verdicts, Counter()
        return verdicts


class Request:
    def __init__(self, prompt, blocks, computed):
        self.text, self.blocks, self.computed, self.rows = list(prompt), list(blocks), computed, []
        for token in prompt:
            self.rows.append(row_after(self.rows[-1] if self.rows else 0, token))


class ToyEngine:
    def __init__(self, client, max_requests=4, kv_block_size=BLOCK, drafts=NUM_SPEC, target_ms=1, **options):
        sizes = {"max_requests": max_requests, "max_drafts": NUM_SPEC, "vocab_size": VOCABULARY}
        self.core = EngineCore(client, **sizes, kv_block_size=kv_block_size, drafts=drafts, **options)
        self.target_ms, self.plan = target_ms, None
        self.requests, self.free_blocks = {}, list(range(4096))

    def add(self, index, prompt, cached_blocks=(), cached_tokens=None, **options):
        computed = len(cached_blocks) * BLOCK if cached_tokens is None else cached_tokens
        request = self.requests[index] = Request(prompt, cached_blocks, computed)
        self.core.add_request(index, len(prompt), request.blocks, **options)
        return request

    def remove(self, index):
        self.core.remove_request(index)
        return self.requests.pop(index)

    def run(self, indices=None, chunk=1000):
        """One pass of the target, for all requests or some. Gives its plan and its step, to be submitted."""
        indices = np.array(list(self.requests) if indices is None else indices, np.int64)
        proposals = self.core.collect(indices)
        passes, places, tokens, rows = [], [], [], []
        for index, count, ids in zip(indices.tolist(), proposals.counts, proposals.ids.tolist(), strict=True):
            request = self.requests[index]
            first, known = request.computed, len(request.text)
            ran = request.text[first : first + chunk] + ids[:count]
            if first + chunk >= known:
                self._extend(request, ids[:count])
            request.computed = min(first + chunk, known) + max(0, len(request.text) - known - 1)
            rejected = first + len(ran) - request.computed
            passes.append((len(ran), first, rejected, request.text[-1] if len(request.text) > known else -1))
            while len(request.blocks) * BLOCK < first + len(ran):
                request.blocks.append(self.free_blocks.pop())
            places += [request.blocks[at // BLOCK] * BLOCK + at % BLOCK for at in range(first, first + len(ran))]
            tokens += ran
            rows += request.rows[first : request.computed] + [0] * rejected
        counts, *fields = np.array(passes).T.copy()
        zeros = np.zeros_like(indices)
        by_token = np.array(places), np.array(tokens, np.int32), np.array(rows, np.uint64).view(np.uint8)
        self.plan = self.core.plan(indices)
        return self.plan, TargetStep(indices, np.cumsum([0, *counts]), *fields, zeros, zeros, *by_token, self.target_ms)

    def step(self, indices=None, chunk=1000):
        """Gives how many tokens ran."""
        plan, step = self.run(indices, chunk)
        if plan.needs_rows:
            self.core.submit(plan, step)
        return len(step.tokens)

    def finish(self):
        self.core.finish_round()
        return self.core.take_figures()

    @staticmethod
    def _extend(request, drafts):
        for draft in [*drafts, None]:
            request.text.append(token_after(request.rows[-1]))
            request.rows.append(row_after(request.rows[-1], request.text[-1]))
            if request.text[-1] != draft:
                return
