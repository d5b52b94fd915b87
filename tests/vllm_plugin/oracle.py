"""A drafter that knows the answers, and gives them only for a window whose every row is what transformers computes.

Equal text would prove nothing, since wrong rows give equal text too. It runs as a child of a real worker, reads the
known texts from $ORACLE_FOLDER, and appends a verdict there for each request that it drafts for.
"""

import json
import os
import time
from pathlib import Path

import numpy as np

import dsparkd


def widened(row_bytes):
    return (np.frombuffer(row_bytes, np.uint16).astype(np.uint32) << 16).view(np.float32)


def make(geometry):
    folder, tolerance = Path(os.environ["ORACLE_FOLDER"]), float(os.environ["ORACLE_TOLERANCE"])
    texts = {}

    def draft(window, anchor_token, anchor_pos, num_spec, _vocab_size):
        while (folder / "stall").exists():
            time.sleep(0.01)
        texts.update({path: dict(np.load(path)) for path in folder.glob("*.npz") if path not in texts})
        begin, rows = window[0][0], np.stack([widened(row) for _, row in window])
        answer = None
        for text in texts.values():
            if anchor_pos < len(text["tokens"]) and text["tokens"][anchor_pos] == anchor_token:
                known = text["rows"][begin:anchor_pos].reshape(len(rows), len(geometry.taps), -1)
                errors = np.linalg.norm(rows.reshape(known.shape) - known, axis=2) / np.linalg.norm(known, axis=2)
                if errors.max() < tolerance:
                    answer = text["tokens"][anchor_pos + 1 :][:num_spec].tolist()
        whole = len(rows) == min(anchor_pos, geometry.window)
        with open(folder / "verdicts", "a") as verdicts:
            print(json.dumps("wrong" if answer is None else "right" if whole else "short"), file=verdicts)
        return ((answer or []) + [0] * num_spec)[:num_spec], [1.0] * num_spec

    return dsparkd.FunctionDrafter(draft, geometry)


class Reciter(dsparkd.Drafter):
    """Has no taps. It knows the text in $ORACLE_TEXT, and goes on with it if the rows' tokens are that text's."""

    def __init__(self, _geometry):
        sizes = {"taps": (), "reads_tokens": True, "vocab_size": 10_000, "noise_token": 0, "num_spec": 3}
        self.spec, self._text = dsparkd.Spec(dsparkd.Geometry(**sizes)), json.loads(os.environ["ORACLE_TEXT"])

    def step(self, batch):
        for index, entry in enumerate(batch.entries):
            if batch.tokens_of(entry).tolist() == self._text[entry.first_pos : entry.anchor_pos]:
                batch.ids[index] = self._text[entry.anchor_pos + 1 :][:3]
