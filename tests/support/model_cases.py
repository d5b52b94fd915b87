"""What every real drafter must do with the checkpoints in tests/data, checked through the wire.

The expected values there were computed by each publisher's own code. Each `check_*` takes a session with a worker that
serves the fixture in the shape `fixture.geometry(window)`. SETUPS lists the pairs that cover every case.
"""

import hashlib
import json
import math
import shutil
import struct
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, product, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from support import wire

CHECKPOINTS = Path(__file__).resolve().parents[1] / "data" / "checkpoints"
NAMES = sorted(folder.name for folder in CHECKPOINTS.iterdir() if folder.is_dir())
SETUPS = [("vanilla", 300), ("vanilla", 32), *((name, 40) for name in NAMES if name != "vanilla")]
# EAGLE-3, and the drafters that lie inside their target's checkpoint.
FAMILIES = CHECKPOINTS.parent / "families"
FAMILY_NAMES = sorted(folder.name for folder in FAMILIES.iterdir())
NATIVE_FAMILY_NAMES = [name for name in FAMILY_NAMES if "eagle3" in name or name == "qwen35_mtp"]
FAMILY_SETUPS = [
    *((name, 40) for name in FAMILY_NAMES),
    *((name, 6) for name in FAMILY_NAMES if name != "speculators_eagle31"),
]
BUILT_IN_IDENTITY = "5a" * 32
BF16_NAN, BF16_INFINITY = b"\xc0\x7f", b"\x80\x7f"


class Tolerance(NamedTuple):
    margin: float
    confidence: float


FLOAT32 = Tolerance(0.01, 0.001)
# The weights are the reference's own, but every activation is rounded. On a CPU that gives errors of 0.24 and 0.011.
BFLOAT16 = Tolerance(0.3, 0.015)


class Stored(NamedTuple):
    """A tensor as a safetensors file holds it."""

    dtype: str
    shape: list
    data: bytes

    def array(self):
        if self.dtype == "BF16":
            return (np.frombuffer(self.data, "<u2").astype("<u4") << 16).view("<f4").reshape(self.shape)
        kinds = {"F16": "<f2", "F32": "<f4", "I32": "<i4", "I64": "<i8"}
        return np.frombuffer(self.data, kinds[self.dtype]).reshape(self.shape)


def read_tensors(path):
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    return {
        name: Stored(entry["dtype"], entry["shape"], content[slice(*(start + at for at in entry["data_offsets"]))])
        for name, entry in json.loads(content[8:start]).items()
        if name != "__metadata__"
    }


def write_tensors(path, tensors):
    header, end = {}, 0
    for name, tensor in tensors.items():
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [end, end + len(tensor.data)]}
        end += len(tensor.data)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(tensor.data for tensor in tensors.values()))


def tensors_in(folder):
    return {name: t for file in folder.glob("model*.safetensors") for name, t in read_tensors(file).items()}


def borrowed_tables(folder, target):
    """By the drafter's names for them. A target without an output table ties it to its embedding."""
    own, lent = tensors_in(folder), {".".join(name.split(".")[-2:]): t for name, t in tensors_in(target).items()}
    tables = ("embed_tokens.weight", "lm_head.weight")
    return {name: lent.get(name) or lent[tables[0]] for name in tables if name not in own}


def identity(folder, target=None):
    """The protocol's digest of a checkpoint's files and borrowed tables, in hex."""
    parts = {path.name: path.read_bytes() for path in sorted([folder / "config.json", *folder.glob("model*")])}
    if target:
        parts |= {f"target/{name}": table.data for name, table in borrowed_tables(folder, target).items()}
    listing = "".join(f"{name} {hashlib.sha256(content).hexdigest()}\n" for name, content in parts.items())
    return hashlib.sha256(listing.encode()).hexdigest()


@dataclass(frozen=True)
class Case:
    name: str
    sequence: str
    window: int | None
    first_pos: int
    new_rows_from: int
    anchor_pos: int
    anchor_token: int
    rows: bytes
    ids: tuple
    margins: np.ndarray
    confidences: np.ndarray
    block_hidden: np.ndarray

    @property
    def n_rows(self):
        return self.anchor_pos - self.first_pos

    def request(self, slot, *, fresh=True):
        """The entry and its rows: the whole context for an emptied slot, or else only what this round adds."""
        first = self.first_pos if fresh else self.new_rows_from
        flags = wire.NEED_DRAFT | (wire.NEW_GEN if fresh else 0)
        entry = wire.Entry(slot, 1, first, self.anchor_pos - first, self.anchor_pos, self.anchor_token, flags)
        return entry, self.rows[(first - self.first_pos) * len(self.rows) // self.n_rows :]

    def check(self, draft, tolerance=FLOAT32, count=None):
        count = count or len(draft.ids)
        assert draft.status in (wire.OK, wire.PARTIAL_WINDOW), self.name
        assert draft.window_rows == self.n_rows, self.name
        assert draft.ids[:count] == self.ids[:count], self.name
        assert np.abs(draft.margin[:count] - self.margins[:count]).max() <= tolerance.margin, self.name
        assert np.abs(draft.confidence[:count] - self.confidences[:count]).max() <= tolerance.confidence, self.name
        assert not any(draft.ids[count:] + draft.margin[count:] + draft.confidence[count:]), self.name


class Fixture:
    def __init__(self, name):
        self.folder = (FAMILIES if name in FAMILY_NAMES else CHECKPOINTS) / name
        self.config = json.loads((self.folder / "config.json").read_text())
        self.weights = tensors_in(self.folder)
        tensors = read_tensors(self.folder / "cases.safetensors")
        self.index = json.loads((self.folder / "cases.json").read_text())
        self.is_autoregressive = self.index.get("family") in ("eagle3", "mtp")
        self.is_built_in = self.index.get("target") == "."
        self.target = self.folder / "target" if self.index.get("target") and not self.is_built_in else None
        self.target_flags = [f"--target={self.target}"] if self.target else []
        self.cases = [_case(index, tensors) for index in self.index["cases"]]
        if self.is_autoregressive:
            self.cases = list(map(self._with_tokens, self.cases, self.index["cases"]))

    def _with_tokens(self, case, index):
        """Each row ends in its token id, and a draft's confidence is its probability."""
        states = np.frombuffer(case.rows, "<i4").reshape(case.n_rows, -1)
        rows = np.column_stack([states, np.array(index["token_ids"], "<i4")]).tobytes()
        chances = [1 / np.exp(logits - logits.max()).sum() for logits in self.logits(case, case.ids)]
        return replace(case, rows=rows, confidences=np.array(chances))

    @cached_property
    def heads(self):
        """The tensors that follow the layers, by the names that block drafters have for them."""
        stored = self.weights | (borrowed_tables(self.folder, self.target) if self.target else {})
        if self.is_built_in:
            tables = ("lm_head.weight", "head.weight", "model.language_model.embed_tokens.weight")
            markov = [tensor for name, tensor in sorted(stored.items()) if "markov_head" in name]
            stored = {"lm_head.weight": next(stored[name] for name in tables if name in stored)}
            stored |= zip(["markov_w1.weight", "markov_w2.weight"], markov, strict=False)
        return {
            name.removeprefix("markov_head.").removeprefix("candidate_selector."): tensor.array()
            for name, tensor in stored.items()
            if name != "t2d"
        }

    def geometry(self, window=128, **changes):
        config, index = self.config, self.index
        shape = wire.Geometry(
            hidden=index.get("hidden") or config["hidden_size"],
            taps=tuple(index.get("taps") or config["target_layer_ids"]),
            window=window,
            num_spec=len(self.cases[0].ids),
            vocab_size=index.get("vocab_size") or config["vocab_size"],
            noise_token=0 if self.is_autoregressive else index.get("noise_token") or config["mask_token_id"],
            max_rows=4 * window,
            identity=BUILT_IN_IDENTITY if self.is_built_in else identity(self.folder, self.target),
            reads_tokens=self.is_autoregressive,
        )
        return replace(shape, **changes)

    def flags(self):
        """What a worker must be told to offer `geometry`, but for the window."""
        given = [f"--identity={BUILT_IN_IDENTITY}"] * self.is_built_in
        return self.target_flags + given + [f"--num-spec={len(self.cases[0].ids)}"] * self.is_autoregressive

    def cases_within(self, window):
        return [case for case in self.cases if case.n_rows <= window]

    def sequences(self, window):
        """The runs of successive rounds that a worker with this window can follow."""
        runs = [list(run) for _, run in groupby(self.cases, key=lambda case: case.sequence)]
        return [run for run in runs if all(case.window in (None, window) and case.n_rows <= window for case in run)]

    def logits(self, case, tokens):
        """What each draft of `case` is chosen from if `tokens` are the choices, from the reference's hidden states.

        Those of an autoregressive drafter hold only up to the first choice that is not the reference's.
        """
        weights, config = self.heads, self.config | self.config.get("dflash_config", {})
        rank = weights["markov_w1.weight"].shape[1] if "markov_w1.weight" in weights else 0
        kind, state = config.get("markov_head_type"), np.zeros(rank)

        def project(name, *parts):
            return weights[f"{name}.weight"] @ np.concatenate(parts) + weights.get(f"{name}.bias", 0)

        def by_token(logits):
            spread = np.full(self.index.get("vocab_size") or config["vocab_size"], -np.inf)
            spread[np.arange(len(logits)) + weights.get("d2t", 0)] = logits
            return spread

        for done, (hidden, previous) in enumerate(
            zip(case.block_hidden[-len(case.ids) :], [case.anchor_token, *tokens[:-1]], strict=False)
        ):
            if self.is_autoregressive and tuple(tokens[:done]) != case.ids[:done]:
                return
            base = config.get("output_multiplier", 1) * project("lm_head", hidden)
            if cap := config.get("final_logit_softcapping"):
                base = cap * np.tanh(base / cap)
            if count := config.get("selector_top_k"):
                query = weights["predecessor_codebook"][previous] * project("hidden_projection", hidden)
                base = np.where(base >= np.sort(base)[-count], base + weights["successor_codebook"] @ query, -np.inf)
            if not len(state):
                yield by_token(base)
                continue
            features = weights["markov_w1.weight"][previous]
            if kind == "gated":
                features = features * _sigmoid(project("gate_proj", hidden, features))
            if kind == "rnn":
                keep, candidate, output = np.split(project("joint_proj", state, features, hidden), 3)
                state, features = _sigmoid(keep) * state + _sigmoid(-keep) * np.tanh(candidate), np.tanh(output)
            yield by_token(base + project("markov_w2", features))

    def copy_to(self, folder):
        return shutil.copytree(self.folder, folder, ignore=shutil.ignore_patterns("cases.*"), dirs_exist_ok=True)


def _case(index, tensors):
    def values(name):
        return tensors[f"{index['key']}.{name}"].array()

    has_confidences = f"{index['key']}.confidences" in tensors
    return Case(
        name=index["name"],
        sequence=index["sequence"],
        window=index["window"],
        first_pos=index["first_position"],
        new_rows_from=index["new_rows_from"],
        anchor_pos=index["anchor_position"],
        anchor_token=index["anchor_token"],
        rows=tensors[f"{index['key']}.rows"].data,
        ids=tuple(values("draft_ids").tolist()),
        margins=values("margins"),
        confidences=values("confidences") if has_confidences else np.ones_like(values("margins")),
        block_hidden=values("block_hidden"),
    )


def _sigmoid(values):
    return 1 / (1 + np.exp(-values))


def step(session, *requests):
    """One STEP with margins. Each request is an entry and its rows."""
    return session.step([entry for entry, _ in requests], b"".join(rows for _, rows in requests), wire.WANT_MARGIN)


def check_alone(session, fixture, tolerance=FLOAT32):
    # Largest first, so that each case finds the leftovers of a longer one in its slot.
    for case in sorted(fixture.cases_within(session.geometry.window), key=lambda case: -case.n_rows):
        case.check(*step(session, case.request(0)), tolerance)


def check_rounds(session, fixture, tolerance=FLOAT32):
    """Sends only each round's new rows. After the round it adds rows that are then rolled back, and asks again."""
    for run in fixture.sequences(session.geometry.window):
        for case in run:
            case.check(*step(session, case.request(1, fresh=case is run[0])), tolerance)
            if spare := min(3, session.geometry.window - case.n_rows):
                detour = wire.Entry(1, 1, case.anchor_pos, spare, case.anchor_pos + spare)
                step(session, (detour, case.rows[: session.geometry.row_bytes] * spare))
            case.check(*step(session, (wire.Entry(1, 1, 0, 0, case.anchor_pos, case.anchor_token), b"")), tolerance)


def check_in_pieces(session, fixture, tolerance=FLOAT32):
    """A prompt comes in steps that want no drafts."""
    size = session.geometry.row_bytes
    for case, piece in product(fixture.cases_within(session.geometry.window)[-2:], (1, 4)):
        for first in range(0, case.n_rows, piece):
            count, position = min(piece, case.n_rows - first), case.first_pos + first
            entry = wire.Entry(0, 1, position, count, position + count, flags=0 if first else wire.NEW_GEN)
            step(session, (entry, case.rows[first * size : (first + count) * size]))
        case.check(*step(session, (wire.Entry(0, 1, 0, 0, case.anchor_pos, case.anchor_token), b"")), tolerance)


def check_batched(session, fixture, tolerance=FLOAT32):
    """Every case beside others in batches of each size, and then whole sequences side by side."""
    cases, slots = fixture.cases_within(session.geometry.window), session.geometry.max_slots
    for start in range(len(cases)):
        batch = [cases[(start + index) % len(cases)] for index in range(2 + start % (slots - 1))]
        drafts = step(session, *(case.request((start - index) % slots) for index, case in enumerate(batch)))
        for case, draft in zip(batch, drafts, strict=True):
            case.check(draft, tolerance)

    runs = sorted(fixture.sequences(session.geometry.window), key=len)[-slots:]
    for number, by_slot in enumerate(zip_longest(*runs)):
        batch = [(slot, case) for slot, case in enumerate(by_slot) if case]
        drafts = step(session, *(case.request(slot, fresh=number == 0) for slot, case in batch))
        for (_, case), draft in zip(batch, drafts, strict=True):
            case.check(draft, tolerance)


def check_mixed_step(session, fixture, tolerance=FLOAT32):
    """One STEP with a refused entry, one that only brings rows, one that wants two drafts and one that wants all."""
    case, other = fixture.cases_within(session.geometry.window)[-1], fixture.cases[0]
    changes = [{"anchor_token": -1}, {"flags": wire.NEW_GEN}, {"n_out": 2}, {}]
    requests = [each.request(slot) for slot, each in enumerate([other, case, case, other])]
    requests = [(replace(entry, **change), rows) for (entry, rows), change in zip(requests, changes, strict=True)]
    refused, silent, short, whole = step(session, *requests)
    assert (refused.status, silent.status, any(silent.ids)) == (wire.BAD_ENTRY, wire.OK, False)
    case.check(short, tolerance, count=2)
    other.check(whole, tolerance)
    case.check(*step(session, (wire.Entry(1, 1, 0, 0, case.anchor_pos, case.anchor_token), b"")), tolerance)


def check_non_finite_rows(session, fixture, tolerance=FLOAT32):
    """They fail their own request, drafted or not. The slot's next request is too short to overwrite them."""
    long, short = max(fixture.cases_within(session.geometry.window), key=lambda case: case.n_rows), fixture.cases[0]
    for value in (BF16_NAN, BF16_INFINITY):
        for flags in (wire.NEW_GEN | wire.NEED_DRAFT, wire.NEW_GEN):
            entry, rows = long.request(0)
            end = len(rows) - 4 * fixture.is_autoregressive
            spoiled = replace(entry, flags=flags), rows[: end - 2] + value + rows[end:]
            before, failed, after = step(session, short.request(1), spoiled, long.request(2))
            assert (failed.status, any(failed.ids)) == (wire.ENTRY_INTERNAL, False)
            short.check(before, tolerance)
            long.check(after, tolerance)
            short.check(*step(session, short.request(0)), tolerance)


def check_sampled(session, fixture):
    """Each q must be that of the logits after the token that was drawn. An entry with mask 0 gets the greedy drafts."""
    begin_sampled(session)
    detours = 0
    for seed, case in enumerate(3 * fixture.cases_within(session.geometry.window)):
        (greedy, drawn), supports, qs = sampled_step(session, [case.request(0), case.request(1)], [0, 1], seed)
        assert greedy.ids == case.ids[: len(greedy.ids)], case.name
        for token, logits, support, q in zip(
            drawn.ids, fixture.logits(case, drawn.ids), supports[1], qs[1], strict=not fixture.is_autoregressive
        ):
            assert q[support == token] > 0, case.name
            rounding = (
                np.abs(logits[support[np.isfinite(logits[support])]]).max() / 128 + FLOAT32.margin
            )  # The sampler works on bfloat16 logits.
            assert logits[support].min() >= np.delete(logits, support).max() - rounding, case.name
            expected = np.exp((logits[support] - logits.max()) / 0.7)
            np.testing.assert_allclose(q, expected / expected.sum(), rtol=math.expm1(rounding / 0.7), atol=1e-5)
        detours += drawn.ids[:-1] != greedy.ids[:-1]
    assert detours, "no draw left the greedy path, so nothing showed which token the Markov head reads"
    assert wire.frame_status(session.hello()) == wire.OK


def begin_sampled(session):
    hello = bytearray(session.geometry.hello())
    struct.pack_into("<I", hello, 68, 2)
    assert wire.frame_status(session.call(wire.HELLO, bytes(hello))) == wire.OK


def sampled_step(session, requests, masks, seed):
    count, num_spec = len(requests), session.geometry.num_spec
    table = b"".join(entry.pack() for entry, _ in requests) + b"".join(struct.pack("<qI4x", seed, m) for m in masks)
    rows, row_bytes = b"".join(rows for _, rows in requests), session.geometry.row_bytes
    offset = (32 + len(table) + 63) // 64 * 64
    head = struct.pack("<QHHIII8x", seed, count, wire.SAMPLED, len(rows) // row_bytes, row_bytes, offset)
    reply = session.call(wire.STEP, (head + table).ljust(offset, b"\0") + rows)
    assert wire.frame_status(reply) == wire.OK
    assert zlib.crc32(reply[wire.HEADER.size : -4]) == int.from_bytes(reply[-4:], "little")
    size = 4 * count * num_spec * 32
    supports = np.frombuffer(reply[-4 - 2 * size : -4 - size], "<i4").reshape(count, num_spec, 32)
    return wire.drafts(reply), supports, np.frombuffer(reply[-4 - size : -4], "<f4").reshape(supports.shape)


CHECKS = [
    check_alone,
    check_rounds,
    check_in_pieces,
    check_batched,
    check_mixed_step,
    check_non_finite_rows,
    check_sampled,
]
