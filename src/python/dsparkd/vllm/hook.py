"""The speculator, which vLLM calls in every step."""

from __future__ import annotations

import sys
import traceback
from typing import Any

import numpy as np
import torch
import vllm
from vllm.distributed.parallel_state import get_tp_group
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.model_executor.models.interfaces import supports_eagle3
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from dsparkd import ConfigError
from dsparkd.engine_core import EngineCore, Proposals
from dsparkd.plugin import log, start, transfer
from dsparkd.plugin.drafting import Drafting
from dsparkd.plugin.guard import Guard
from dsparkd.plugin.options import Options
from dsparkd.vllm.taps import TapLayout


class DsparkdSpeculator(BaseSpeculator):
    """Every tensor-parallel rank has one. The first talks to the worker, and broadcasts what it gets.

    It is no DraftModelSpeculator, so vLLM loads no draft weights and keeps no draft KV.
    """

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        config = vllm_config.speculative_config
        self._taps = TapLayout(config.speculator_options.known.spec.geometry, vllm_config.model_config)
        model_class, architecture = get_model_architecture(vllm_config.model_config)
        if self._taps.layer_ids and not supports_eagle3(model_class):
            raise ValueError(
                f"dsparkd: vLLM cannot give the hidden states of {architecture}; use a model with EAGLE-3 support"
            )
        self._config, self._device, self._requests = vllm_config, device, req_states
        self._group = get_tp_group()
        self._num_drafts = config.num_speculative_tokens
        self._guard = Guard()
        self._is_sampled = config.draft_sample_method == "probabilistic"
        self._logits: transfer.DraftLogits | None = None
        if self._is_sampled:
            shape = (req_states.max_num_reqs, self._num_drafts, req_states.vocab_size)
            self.draft_logits = DraftLogitsCache(*shape, dtype=torch.float32, fill=-torch.inf, device=device)
            self._logits = transfer.DraftLogits(self.draft_logits.values)
        self.drafting: Drafting | None = None
        # The KV cache group that the row cache follows, and one of its layers.
        self._kv_group: int | None = None
        self._kv_layer = ""

    def start(self, runner: Any) -> None:
        """Once the KV cache is laid out."""
        if self._group.rank_in_group != 0 or self.drafting is not None:
            return
        given, requests = self._config.speculative_config.speculator_options, self._requests
        options, groups = Options.parse(given), runner.kv_cache_config.kv_cache_groups
        if (
            self._config.cache_config.enable_prefix_caching
            or given.known.spec.geometry.max_slots < requests.max_num_reqs
        ):
            self._kv_group = _group_to_follow(self._config, groups)
        if self._kv_group is not None:
            self._kv_layer = groups[self._kv_group].layer_names[0]
        try:
            client = start.connect(
                options,
                given.known,
                max_requests=requests.max_num_reqs,
                max_model_len=requests.max_model_len,
                sampled=self._is_sampled,
            )
            core = EngineCore(
                client,
                max_requests=requests.max_num_reqs,
                max_drafts=self._num_drafts,
                vocab_size=requests.vocab_size,
                kv_block_size=0 if self._kv_group is None else groups[self._kv_group].block_size,
                **options.core_options(),
            )
        except ConfigError as error:
            raise ValueError(f"dsparkd: {error}") from None
        self.drafting = Drafting(core, self._guard, vllm.envs.VLLM_LOG_STATS_INTERVAL)

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """`propose` runs outside the target's graphs, and has none of its own."""

    def capture(self) -> None:
        pass

    def begin_step(self, scheduled: Any) -> None:
        if self.drafting is None or not self._guard.is_serving:
            return
        with self._guard:
            indices = self._requests.req_id_to_index
            for req_id in scheduled.finished_req_ids.union(scheduled.preempted_req_ids or ()) & indices.keys():
                self.drafting.core.remove_request(indices[req_id])
            for source, destination in scheduled.kv_cache_block_copies or ():
                self.drafting.core.copy_kv_block(source, destination)

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        self._guard.is_serving = self._guard.is_serving or not _is_warming_up()
        if self.drafting is not None and self._guard.is_serving:
            with self._guard:
                blocks = () if self._kv_group is None else new_req_data.block_ids[self._kv_group]
                self.drafting.core.add_request(req_index, len(new_req_data.prefill_token_ids), blocks)

    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: dict[str, torch.Tensor],
        last_hidden_states: torch.Tensor,
        aux_hidden_states: list[torch.Tensor],
        num_sampled: torch.Tensor,
        num_rejected: torch.Tensor,
        last_sampled: torch.Tensor,
        next_prefill_tokens: torch.Tensor,
        temperature: torch.Tensor,
        seeds: torch.Tensor,
        dp_sync_state: Any = None,
        dummy_run: bool = False,
        **_: Any,
    ) -> torch.Tensor:
        batch = input_batch
        if dummy_run:
            with self._guard:
                self._taps.select(aux_hidden_states, last_hidden_states, batch.num_tokens)
            return torch.zeros((batch.num_reqs, self._num_drafts), dtype=torch.int64, device=self._device)

        def gather() -> transfer.DeviceStep:
            tokens, requests, indices = slice(batch.num_tokens), slice(batch.num_reqs), batch.idx_mapping
            starts = batch.query_start_loc[: batch.num_reqs + 1]
            return transfer.DeviceStep(
                starts=starts,
                first_positions=batch.positions[starts[:-1]],
                rejected=num_rejected[requests],
                anchors=last_sampled.view(-1)[indices].where(num_sampled[requests] > 0, -1),
                samples=(temperature[indices] > 0) & self._is_sampled,
                seeds=seeds[indices],
                kv_places=slot_mappings[self._kv_layer][tokens] if self._kv_layer else starts[:0],
                tokens=batch.input_ids[tokens],
                taps=self._taps.select(aux_hidden_states, last_hidden_states, batch.num_tokens),
            )

        proposals = None
        if self.drafting is not None:
            requests = batch.idx_mapping_np.astype(np.int64)
            self.drafting.submit(requests, gather)
            proposals = self.drafting.collect(requests)
        proposals = self._group.broadcast_object(proposals)
        proposals = proposals or Proposals.none(batch.num_reqs, self._num_drafts, self._is_sampled)
        drafts = transfer.to_device(proposals, self._device)
        self._write_logits(batch.idx_mapping.long(), drafts, temperature)
        return drafts.ids

    def _write_logits(self, indices: torch.Tensor, drafts: transfer.DeviceDrafts, temperature: torch.Tensor) -> None:
        if self._logits is None:
            return
        with self._guard:
            self._logits.write(indices, drafts, temperature[indices])
            return
        # Stale logits would bend the text. Without any, vLLM takes each draft as certain, which is exact for all.
        self._logits = self.draft_logits = None

    def shutdown(self) -> None:
        if self.drafting is not None:
            self.drafting.close()
            self.drafting = None
        super().shutdown()


def _is_warming_up() -> bool:
    """vLLM's warm-up makes up requests that look real. A caller can choose their ids too, but not the call stack."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(name.startswith("vllm.") and "warmup" in name for name in modules)


def _group_to_follow(config: Any, groups: list[Any]) -> int | None:
    """One with full attention, since only those keep all of a request's blocks."""
    full = [index for index, group in enumerate(groups) if group.manager_cls is FullAttentionManager]
    if config.kv_transfer_config is not None or config.cache_config.kv_offloading_size:
        obstacle = "a KV connector loads blocks without their rows"
    elif config.parallel_config.decode_context_parallel_size > 1:
        obstacle = "decode context parallelism spreads a block over ranks"
    elif not full:
        obstacle = "this model has no layer with full attention"
    else:
        return full[0]
    log.warning("dsparkd: %s, so prefix hits get short windows", obstacle)
    return None
