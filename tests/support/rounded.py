"""Checkpoints that the native drafter's narrow formats hold exactly, so that a reference can have the same weights."""

import re

import numpy as np

from support import model_cases as cases

# The names of the matrices that have four bits under int4. The others have eight.
LAYER_MATRIX = re.compile(r"\.(self_attn|mlp)\.")


def _on_grid(matrix, format_):
    """Like `matrix`, but held exactly by both bfloat16 and the format.

    Each group of a row has its largest weight at the format's last level, under a scale that is a power of two.
    """
    width, last_level = {"int8": (256, 127), "int4": (32, -8)}[format_]
    rows = matrix.array()
    scales = 2 ** np.round(np.log2(np.abs(rows).max(1, keepdims=True) / abs(last_level) + 1e-20))
    groups = []
    for group in np.split(rows, range(width, rows.shape[1], width), axis=1):
        extremes = np.take_along_axis(group, np.abs(group).argmax(1, keepdims=True), 1)
        levels = np.round(group / np.where(extremes, extremes, 1) * last_level).clip(max=max(last_level, 7))
        groups.append(levels * np.sign(extremes * last_level) * scales)
    bits = np.hstack(groups).astype("<f4").view("<u4")
    assert not (bits & 0xFFFF).any()
    return matrix._replace(dtype="BF16", data=(bits >> 16).astype("<u2").tobytes())


def round_checkpoint(folder, format_):
    for path in folder.rglob("model*.safetensors"):
        tensors = cases.read_tensors(path)
        for name, tensor in tensors.items():
            if len(tensor.shape) == 2:
                tensors[name] = _on_grid(tensor, format_ if LAYER_MATRIX.search(name) else "int8")
        cases.write_tensors(path, tensors)


def drafts_of(session, fixture):
    return [cases.step(session, case.request(0))[0] for case in fixture.cases_within(session.geometry.window)]
