"""The speculator, which vLLM calls in every step."""

from __future__ import annotations

import time
from typing import Any

import numpy as np
import torch
import vllm
from vllm.distributed.parallel_state import get_tp_group
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.model_executor.models.interfaces import supports_eagle3
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from dsparkd import ConfigError, Spec
from dsparkd._rows import Staging
from dsparkd.spec import SUPPORT_SIZE, with_fields
from dsparkd.vllm import transfer
from dsparkd.vllm.drafting import Drafting, log
from dsparkd.vllm.figures import Figures
from dsparkd.vllm.guard import Guard
from dsparkd.vllm.options import Options
from dsparkd.vllm.row_cache import RowCache
from dsparkd.vllm.step import Proposal
from dsparkd.vllm.target import tap_order


class DsparkdSpeculator(BaseSpeculator):
    """Every tensor-parallel rank has one. The first talks to the worker, and broadcasts what it gets.

    It is no DraftModelSpeculator, so vLLM loads no draft weights and keeps no draft KV.
    """

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        config = vllm_config.speculative_config
        model_class, architecture = get_model_architecture(vllm_config.model_config)
        if not supports_eagle3(model_class):
            raise ValueError(
                f"dsparkd: vLLM cannot give the hidden states of {architecture}; use a model with EAGLE-3 support"
            )
        spec = config.speculator_options.spec
        self._config, self._device, self._requests = vllm_config, device, req_states
        self._options = Options.parse(config.speculator_options)
        self._group = get_tp_group()
        self._num_drafts = config.num_speculative_tokens
        self._tap_order = tap_order(spec.geometry.taps)
        self._hidden = spec.geometry.hidden
        self._staging = Staging()
        self._guard = Guard()
        self._support_size = SUPPORT_SIZE if config.draft_sample_method == "probabilistic" else 0
        self._logits: transfer.DraftLogits | None = None
        if self._support_size:
            shape = (req_states.max_num_reqs, self._num_drafts, req_states.vocab_size)
            self.draft_logits = DraftLogitsCache(*shape, dtype=torch.float32, fill=-torch.inf, device=device)
            self._logits = transfer.DraftLogits(self.draft_logits.values)

        self.drafting = self._connect(spec) if self._group.rank_in_group == 0 else None
        # A layer whose KV slots name the cached rows, and its KV cache group. The first real step shows them.
        self._kv_layer: tuple[str, int] | None = None
        self._new_requests: dict[int, Any] = {}
        self._handled_failures = 0
        self._log_at = time.monotonic() + vllm.envs.VLLM_LOG_STATS_INTERVAL

    def _connect(self, spec: Spec) -> Drafting:
        requests = self._requests
        limits = {
            "max_slots": min(spec.geometry.max_slots, requests.max_num_reqs),
            "max_model_len": min(spec.max_model_len, requests.max_model_len),
        }
        try:
            client = self._options.connect(with_fields(spec, limits), sampled=self._logits is not None)
        except ConfigError as error:
            raise ValueError(f"dsparkd: {error}") from None
        geometry, kind = client.spec.geometry, "projected" if client.projection() else "whole"
        log.info(
            "dsparkd: %d slots with a window of %d at %s, with %s rows",
            geometry.max_slots,
            geometry.window,
            client.status().detail,
            kind,
        )
        return Drafting(client, requests.max_num_reqs, self._num_drafts, requests.vocab_size)

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """`propose` runs outside the target's graphs, and has none of its own."""

    def capture(self) -> None:
        pass

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        self._guard.note_request()
        if self.drafting is not None and self._guard.is_serving:
            self._new_requests[req_index] = new_req_data

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        with self._guard:
            for req_id in finished_req_ids & self._requests.req_id_to_index.keys():
                if self.drafting is not None:
                    self.drafting.remove_request(self._requests.req_id_to_index[req_id])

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
        num_speculative_tokens: int | None = None,
        **_: Any,
    ) -> torch.Tensor:
        batch, shape = input_batch, (input_batch.num_reqs, self._num_drafts)
        if dummy_run:
            with self._guard:
                self._taps(aux_hidden_states, batch.num_tokens)
            return torch.zeros(shape, dtype=torch.int64, device=self._device)

        packed = None
        if self.drafting is None:
            width = transfer.packed_width(self._support_size)
            packed = torch.empty((*shape, width), dtype=torch.int32, device=self._device)
        else:
            with self._guard:
                if self._guard.is_serving:
                    self._update_requests(self.drafting, slot_mappings)
                tokens, requests, indices = slice(batch.num_tokens), slice(batch.num_reqs), batch.idx_mapping
                kv_slots = slot_mappings[self._kv_layer[0]] if self._kv_layer and self._kv_layer[0] else batch.positions
                numbers = [batch.positions[tokens], kv_slots[tokens], batch.query_start_loc[: batch.num_reqs + 1]]
                numbers += [num_rejected[requests], num_sampled[requests], last_sampled.view(-1)[indices]]
                numbers += [seeds[indices], temperature[indices] > 0]
                taps = self._taps(aux_hidden_states, batch.num_tokens)
                step = transfer.to_host(self._staging, taps, numbers, self.drafting.follow_projection())
                if self._guard.is_serving:
                    wanted = self._num_drafts if num_speculative_tokens is None else num_speculative_tokens
                    proposal = self.drafting.propose(batch.idx_mapping_np.astype(np.int64), step, wanted)
                else:
                    proposal = self.drafting.fillers(step)
                packed = transfer.pack(proposal, self._device)
                if time.monotonic() >= self._log_at:
                    self._log_figures(self.drafting)
        if packed is None:
            # The other ranks wait for drafts all the same, and any token will do.
            packed = transfer.pack(Proposal.certain(np.zeros(shape, np.int32), self._support_size), self._device)

        if self._group.world_size > 1:
            self._group.broadcast(packed, src=0)
        self._write_logits(batch, packed, temperature)
        return packed[..., 0].long()

    def _taps(self, states: list[torch.Tensor] | None, num_tokens: int) -> list[torch.Tensor]:
        """In the order of a row. A model that skipped a layer would have the others taken for the wrong ones."""
        states = [each[:num_tokens] for each in states or []]
        shapes, wanted = [tuple(each.shape) for each in states], len(set(self._tap_order))
        if shapes != [(num_tokens, self._hidden)] * wanted:
            raise ValueError(
                f"dsparkd: the drafter reads {wanted} layers of size {self._hidden}, but vLLM gives hidden states of "
                f"the shapes {shapes}; serve a drafter whose taps this model can give"
            )
        return [states[index] for index in self._tap_order]

    def _write_logits(self, batch: Any, packed: torch.Tensor, temperature: torch.Tensor) -> None:
        if self._logits is None:
            return
        with self._guard:
            self._logits.write(batch.idx_mapping, packed, temperature[batch.idx_mapping])
            return
        # Stale logits would bend the text. Without any, vLLM takes each draft as certain, which is exact for all.
        self._logits = self.draft_logits = None

    def _update_requests(self, drafting: Drafting, slot_mappings: dict[str, torch.Tensor]) -> None:
        if self._handled_failures < self._guard.failures:
            # A step's rows may be missing from the windows, and its writes to KV blocks from the row cache.
            self._handled_failures = self._guard.failures
            drafting.keep_only(())
            if drafting.row_cache is not None:
                drafting.row_cache = None  # For good, if no new one can be made.
                drafting.row_cache = self._make_row_cache(drafting)
        if self._kv_layer is None:
            self._kv_layer = self._find_kv_layer(slot_mappings)
            drafting.row_cache = self._make_row_cache(drafting) if self._kv_layer[0] else None
        # Preemption has no hook: the request just leaves vLLM's tables.
        drafting.keep_only(self._requests.index_to_req_id)
        for index, new in self._new_requests.items():
            blocks = new.block_ids[self._kv_layer[1]] if new.block_ids else []
            drafting.add_request(index, len(new.prefill_token_ids), new.num_computed_tokens, blocks)
        self._new_requests.clear()

    def _find_kv_layer(self, slot_mappings: dict[str, torch.Tensor]) -> tuple[str, int]:
        """One with full attention, since only those keep all of a request's blocks. The name is empty for none."""
        groups = list(dict.fromkeys(map(id, slot_mappings.values())))
        for name, layer in get_kv_cache_layer_configs(self._config).items():
            if layer.manager_cls is FullAttentionManager and name in slot_mappings:
                return name, groups.index(id(slot_mappings[name]))
        log.warning("dsparkd: this model has no layer with full attention, so prefix hits get short windows")
        return "", 0

    def _make_row_cache(self, drafting: Drafting) -> RowCache | None:
        config, requests = self._config, self._requests
        if config.kv_transfer_config is not None or config.cache_config.kv_offloading_size:
            log.warning("dsparkd: a KV connector loads blocks without their rows, so prefix hits get short windows")
            return None
        if config.parallel_config.decode_context_parallel_size > 1:
            log.warning(
                "dsparkd: decode context parallelism spreads a block over ranks, so prefix hits get short windows"
            )
            return None
        row_bytes, block_size = drafting.row_bytes, config.cache_config.block_size
        capacity_bytes = int(self._options.row_cache_mib * 2**20)
        needed = (
            config.cache_config.enable_prefix_caching or drafting.client.spec.geometry.max_slots < requests.max_num_reqs
        )
        if not needed or capacity_bytes < row_bytes * block_size:
            return None
        max_positions = requests.max_model_len + self._num_drafts
        return RowCache(capacity_bytes, row_bytes, block_size, requests.max_num_reqs, max_positions)

    def _log_figures(self, drafting: Drafting) -> None:
        self._log_at = time.monotonic() + vllm.envs.VLLM_LOG_STATS_INTERVAL
        if drafting.figures.outcomes.total():
            log.info("dsparkd: %s", drafting.figures.line(drafting.client.status()))
        drafting.figures = Figures()

    def shutdown(self) -> None:
        if self.drafting is not None:
            with self._guard, self.drafting.client:
                self._log_figures(self.drafting)
            self.drafting = None
        super().shutdown()
