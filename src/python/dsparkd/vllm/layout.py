"""What the engine core must know of how vLLM has laid out its KV cache and its graphs."""

from __future__ import annotations

from typing import Any, NamedTuple

from vllm.config.compilation import CUDAGraphMode, decode_cudagraph_capture_max_tokens
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from dsparkd.plugin import log


class KvGroup(NamedTuple):
    """The KV cache group that the row cache follows, with one of its layers."""

    number: int
    layer: str
    block_size: int


def group_to_follow(config: Any, groups: list[Any]) -> KvGroup | None:
    """One with full attention, since only those keep all of a request's blocks."""
    full = [number for number, group in enumerate(groups) if group.manager_cls is FullAttentionManager]
    if config.kv_transfer_config is not None or config.cache_config.kv_offloading_size:
        obstacle = "a KV connector loads blocks without their rows"
    elif config.parallel_config.decode_context_parallel_size > 1:
        obstacle = "decode context parallelism spreads a block over ranks"
    elif not full:
        obstacle = "this model has no layer with full attention"
    else:
        return KvGroup(full[0], groups[full[0]].layer_names[0], groups[full[0]].block_size)
    log.warning("dsparkd: %s, so prefix hits get short windows", obstacle)
    return None


def graph_requests(manager: Any, max_drafts: int) -> list[int]:
    """For each number of drafts, the most requests that have a graph. Empty if graphs do not care about that number."""
    mode = manager.cudagraph_mode
    if not mode.separate_routine() or mode.decode_mode() != CUDAGraphMode.FULL or manager.varlen_decode:
        return []
    max_tokens = decode_cudagraph_capture_max_tokens(manager.compilation_config)
    return [min(manager.decode_max_reqs.get(width, 0), max_tokens // width) for width in range(1, max_drafts + 2)]
