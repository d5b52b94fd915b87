"""The model and the steps that the PyTorch drafter's benchmarks share."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from dsparkd import Geometry
from dsparkd.torch_drafter.config import Config
from dsparkd.torch_drafter.model import Model
from dsparkd.torch_drafter.pipeline import Pipeline
from dsparkd.torch_drafter.plan import Request

WINDOW = 2048
DRAFTS = 7
NEW_ROWS = 4
BATCHES = (1, 64, 256)
MAX_MODEL_LEN = 1 << 20
# DeepSeek's drafter for Qwen3-4B.
SHAPE_4B = {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 5,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "markov_rank": 256,
}
TAPS = (1, 9, 17, 25, 33)


def random_model(device: torch.device, dtype: torch.dtype, **changes: int) -> Model:
    """At the 4B shape, but for `changes`."""
    config = Config(
        rms_norm_eps=1e-6,
        rope_theta=1e6,
        target_layer_ids=TAPS,
        block_size=DRAFTS,
        mask_token_id=0,
        enable_confidence_head=True,
        confidence_head_with_markov=True,
        **SHAPE_4B | changes,
    )
    torch.manual_seed(0)
    with device:
        model = Model(config).to(dtype).requires_grad_(False)
    model.join_projections()
    return model


def geometry_for(model: Model, max_slots: int) -> Geometry:
    vocab_size, hidden = model.embed_tokens.weight.shape
    sizes = {"window": WINDOW, "num_spec": DRAFTS, "max_slots": max_slots, "max_rows": NEW_ROWS * max_slots}
    return Geometry(hidden=hidden, taps=TAPS, vocab_size=vocab_size, noise_token=0, **sizes)


def random_rows(geometry: Geometry) -> NDArray[np.uint8]:
    return torch.randn(geometry.max_rows, geometry.row_bytes // 2).bfloat16().view(torch.uint8).numpy()


def decode_round(pipeline: Pipeline, lengths: Sequence[int], sampled: bool = False) -> list[Request]:
    """A request for each length of context. As in a window that slides, the contexts start inside a page."""
    requests = [
        Request(slot, 1, 1 + length, slot * NEW_ROWS, NEW_ROWS, 1, DRAFTS, (slot, 0) if sampled else None)
        for slot, length in enumerate(lengths)
    ]
    if not all(pipeline.cache.hold(request.slot, request.begin, request.end) for request in requests):
        raise MemoryError(f"the device has no room for {len(lengths)} contexts")
    return requests


def weight_bytes(model: Model) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def needed_weight_bytes(model: Model) -> int:
    """What a step cannot help reading: not the two token tables, but the Markov head's matrix for each draft."""
    markov = model.markov_head
    assert markov is not None
    tables = model.embed_tokens.weight.nbytes + markov.markov_w1.weight.nbytes
    return weight_bytes(model) - tables + (DRAFTS - 1) * markov.markov_w2.weight.nbytes


def live_cache_bytes(model: Model, requests: Sequence[Request]) -> int:
    return model.cache_shape.bytes_per_position * sum(request.end - request.begin for request in requests)
