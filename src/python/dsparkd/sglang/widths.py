"""The numbers of drafts that a step can have.

SGLang verifies the same number for every request, and builds it into the attention backend and the graphs. So each
number has its own, as in SGLang's adaptive speculation.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sglang.srt.model_executor.runner import DecodeCudaGraphRunner
from sglang.srt.runtime_context import get_spec


class Widths:
    def __init__(self, runner: Any, most: int, fixed: int | None) -> None:
        """Once SGLang has set itself up for `most` drafts."""
        self._runner = runner
        self._setups = {most: (runner.attn_backend, runner.decode_cuda_graph_runner)}
        for drafts in sorted({0, fixed or most // 2} - {most}, reverse=True):
            with get_spec().override(speculative_num_draft_tokens=1 + drafts):
                self._setups[drafts] = self._set_up()

    def _set_up(self) -> tuple[Any, Any]:
        runner = self._runner
        # Building a backend leaves this flag on the runner.
        wants_new_workspace = runner.init_new_workspace
        backend = runner._get_attention_backend(init_new_workspace=True)
        runner.init_new_workspace = wants_new_workspace
        graphs = runner.decode_cuda_graph_runner
        if isinstance(graphs, DecodeCudaGraphRunner):
            graphs = type(graphs)(runner, attn_backend=backend)
        return backend, graphs

    def graph_requests(self, max_requests: int) -> list[int]:
        """Has the core keep to these widths in steps of any size."""
        return [max_requests if drafts in self._setups else 0 for drafts in range(max(self._setups) + 1)]

    def narrowest_for(self, drafts: int) -> int:
        return min(each for each in self._setups if each >= drafts)

    @contextmanager
    def use(self, drafts: int) -> Iterator[None]:
        runner = self._runner
        usual = runner.attn_backend, runner.decode_cuda_graph_runner
        runner.attn_backend, runner.decode_cuda_graph_runner = self._setups[drafts]
        try:
            with get_spec().override(speculative_num_draft_tokens=1 + drafts):
                yield
        finally:
            runner.attn_backend, runner.decode_cuda_graph_runner = usual
