"""A drafter whose distribution is far from any target's, and partly on tokens that the target does not have."""

import numpy as np

import dsparkd

TARGET_VOCABULARY, PADDED_VOCABULARY = 40, 64


class Skewed(dsparkd.Drafter):
    def __init__(self, geometry):
        self.spec = dsparkd.Spec(geometry, offers_sampling=True)
        self._logits = np.random.default_rng(1).standard_normal(PADDED_VOCABULARY).astype(np.float32)

    def step(self, batch):
        for index, entry in enumerate(batch.entries):
            for place in range(entry.wanted):
                draw = (entry.sampling_key, batch.step_id, entry.anchor_pos + place)
                drawn = dsparkd.sample(self._logits, *draw, batch.support[index, place], batch.q[index, place])
                batch.ids[index, place] = drawn if entry.sample else PADDED_VOCABULARY - 1
