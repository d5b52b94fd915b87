"""The projection's own time at the shape of DeepSeek's 4B drafter, on a GPU if there is one. Prints Markdown."""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "build" / "python"))
from dsparkd import Projection

HIDDEN, TAPS = 2560, 5


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    matrix = torch.randn(HIDDEN, HIDDEN * TAPS).bfloat16().view(torch.int16).numpy().view(np.uint16)
    projection = Projection(matrix, np.ones(HIDDEN, np.float32), 1e-6)
    for count in (20, 128):
        rows, times_ms = torch.randn(count, HIDDEN * TAPS, device=device).bfloat16(), []
        for _ in range(21):
            start = time.perf_counter()
            projection(rows).cpu()
            times_ms.append(1000 * (time.perf_counter() - start))
        print(f"- projecting {count} rows on {device}: {statistics.median(times_ms):.2f} ms")


if __name__ == "__main__":
    main()
