"""A drafter that knows the target's text in advance, and gets a seeded share of it wrong."""

import json
import os
import random

import dsparkd

ERROR_RATE = 0.25


def replaying(text, geometry, error_rate=ERROR_RATE, on_window=None):
    def draft(window, anchor_token, anchor_pos, num_spec, vocab_size):
        if on_window:
            on_window(window, anchor_token, anchor_pos)
        errors = random.Random(anchor_pos)
        truth = (text[anchor_pos + 1 :] + [0] * num_spec)[:num_spec]
        return [(token + (errors.random() < error_rate)) % vocab_size for token in truth], [0.5] * num_spec

    return dsparkd.FunctionDrafter(draft, geometry)


def from_environment(geometry):
    """For `--drafter python:support.scripted_drafter:from_environment`."""
    return replaying(json.loads(os.environ["SCRIPTED_TEXT"]), geometry)
