import numpy as np
import pytest
from support import sampled

import dsparkd


def outputs():
    return np.zeros(32, np.int32), np.zeros(32, np.float32)


@pytest.mark.parametrize("vocab_size", [32, 500, 129280])
def test_it_follows_the_protocols_rule(vocab_size):
    random = np.random.default_rng(vocab_size)
    for step_id in range(10):
        logits = random.normal(0, 3, vocab_size).astype(np.float32)
        support, q = outputs()
        token = dsparkd.sample(logits, 2**64 - 1, step_id, 128, support, q)

        fraction, exponent = np.frexp(logits)
        rounded = np.ldexp(np.round(fraction * 256) / 256, exponent)
        best = np.sort(np.argsort(-rounded, kind="stable")[:32])
        weights = np.exp((rounded[best] - rounded.max()) / 0.7, dtype=np.float64)
        assert support.tolist() == best.tolist()
        np.testing.assert_allclose(q, weights / weights.sum(), atol=40 / 2**24)
        assert q.sum(dtype=np.float64) == 1
        assert token == sampled.token_for(sampled.ticket(2**64 - 1, step_id, 128), support, q)


def test_logits_that_make_no_distribution_give_none():
    assert dsparkd.sample(np.full(40, np.nan), 1, 1, 1, *outputs()) is None


@pytest.mark.parametrize("support", [np.zeros(32, np.int64), np.zeros(31, np.int32), np.zeros(64, np.int32)[::2]])
def test_an_output_that_cannot_be_written_in_place_is_refused(support):
    with pytest.raises(dsparkd.UsageError, match="support_out"):
        dsparkd.sample(np.zeros(40), 1, 1, 1, support, outputs()[1])
