"""Kernels on shapes and values that no fixture has, against the plainest arithmetic. For any device."""

import numpy as np
import torch

import dsparkd
from dsparkd import _core
from dsparkd.torch_drafter import picking
from dsparkd.torch_drafter.attention import PAGE_POSITIONS, AttentionRule, Contexts, KeysValues
from dsparkd.torch_drafter.kernels import PLAIN

# Empty; short; a whole page; long and starting inside a page; far beyond 32 bits.
RANGES = [(7, 7), (0, 3), (64, 128), (190, 450), (2**33 + 5, 2**33 + 100)]
COLUMNS = 6
# Query rows, own rows, query heads, key heads, head_dim and the rule.
ATTENTION_SHAPES = {
    "the 4B drafter's heads": (7, 7, 4, 1, 128, AttentionRule(0.09)),
    "more queries than a tile": (17, 17, 5, 1, 24, AttentionRule(0.2, 70, causal=True)),
    "a window that stays": (4, 4, 2, 2, 16, AttentionRule(0.3, 2, window_moves=False)),
    "one query after its drafts": (1, 3, 4, 2, 256, AttentionRule(0.06, 100, causal=True)),
}


def kernels_named(name):
    if name == "plain":
        return PLAIN
    from dsparkd.torch_drafter.gpu import TritonKernels

    return TritonKernels()


def check_attention(kernels, shape, device="cpu"):
    rows, own_rows, heads, key_heads, head_dim, rule = ATTENTION_SHAPES[shape]
    torch.manual_seed(0)
    queries = torch.randn(len(RANGES), rows, heads, head_dim)
    own = torch.randn(2, len(RANGES), own_rows, key_heads, head_dim)
    table = 1 + torch.randperm(len(RANGES) * COLUMNS).view(-1, COLUMNS)
    # Ours must not even read outside a range. Plain attention does, and gives it no weight.
    pool = torch.full(
        (1 + table.numel(), 2, PAGE_POSITIONS, key_heads, head_dim), 9.0 if kernels == "plain" else np.nan
    )
    expected = torch.empty_like(queries)
    for request, (begin, end) in enumerate(RANGES):
        positions, context = torch.arange(begin, end), torch.randn(end - begin, 2, key_heads, head_dim)
        pool[table[request, positions // PAGE_POSITIONS % COLUMNS], :, positions % PAGE_POSITIONS] = context
        for row, own_row in enumerate(range(own_rows - rows, own_rows)):
            edge = end - rule.sliding_window + own_row * rule.window_moves if rule.sliding_window else begin
            own_seen = own[:, request, : own_row + 1 if rule.causal else None].transpose(0, 1)
            seen = torch.cat([context[positions >= edge], own_seen]).repeat_interleave(heads // key_heads, dim=2)
            weights = (rule.scale * (seen[:, 0] * queries[request, row]).sum(dim=2, keepdim=True)).softmax(dim=0)
            expected[request, row] = (weights * seen[:, 1]).sum(dim=0)

    contexts = Contexts(*torch.tensor(RANGES, device=device).unbind(dim=1), table.to(device))
    cached = KeysValues(*pool.to(device).unbind(dim=1))
    mixed = kernels_named(kernels).attend(queries.to(device), KeysValues(*own.to(device)), cached, contexts, rule)
    torch.testing.assert_close(mixed.cpu(), expected, rtol=0, atol=2e-5)


def check_draws(kernels, logit_count, device="cpu"):
    """The device's draws are those of `dsparkd.sample`, also where many logits tie once they are rounded."""
    torch.manual_seed(0)
    logits = torch.randn(20, logit_count) * torch.logspace(-3, 1, 20)[:, None] + 8
    logits[0], logits[1, 3:] = 1, -torch.inf
    logits[2, -40:] += 20
    logits[3, 1], logits[4, -1], logits[5] = torch.nan, torch.inf, -torch.inf
    tickets = np.empty(len(logits), np.int64)
    _core.draw_tickets(2**63 + 1, 77, 1000, tickets)

    scores = kernels_named(kernels).score(logits.to(device), None, want_tiles=True)
    draws = picking.draw(scores.tiles, torch.tensor(tickets, device=device))
    support, q = np.empty(32, np.int32), np.empty(32, np.float32)
    for request, row in enumerate(logits):
        drawn = dsparkd.sample(row.numpy(), 2**63 + 1, 77, 1000 + request, support, q)
        assert (drawn is None) == (request in (3, 4, 5)) == (not scores.margin[request].isfinite())
        if drawn is not None:
            first, second = row.topk(2).values
            assert (scores.best[request].item(), scores.margin[request].item()) == (row.argmax(), first - second)
            assert (draws.drawn[request].item(), draws.support[request].tolist()) == (drawn, support.tolist())
            counts = draws.counts[request].cpu().numpy()
            # Two libraries' exp may differ in the last bit, and the highest count takes up what the others lose.
            assert counts.sum() == 2**24 and np.abs(counts - q * 2**24).max() <= 32
