"""The speculator, which vLLM and our worker class call in every step.

vLLM wants the drafts from `propose`, at the end of a step. They do not exist by then, so it gets placeholders. The real
ones are put in their place at the start of the step that verifies them, which is cut down to as many as there are.
"""

from __future__ import annotations

import copy
import sys
import traceback
from functools import partial
from typing import Any

import numpy as np
import torch
import vllm
from vllm.distributed.parallel_state import get_tp_group
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.model_executor.models.interfaces import supports_eagle3
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from dsparkd import ConfigError
from dsparkd.engine_core import EngineCore, Proposals
from dsparkd.plugin import start, transfer
from dsparkd.plugin.drafting import Drafting
from dsparkd.plugin.guard import Guard
from dsparkd.plugin.options import Options
from dsparkd.vllm import layout
from dsparkd.vllm.recompute import LostBlocks
from dsparkd.vllm.scheduler import Advice, is_seeded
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
        shape = (req_states.max_num_reqs, self._num_drafts)
        self._logits: transfer.DraftLogits | None = None
        if self._is_sampled:
            self.draft_logits = DraftLogitsCache(
                *shape, req_states.vocab_size, dtype=torch.float32, fill=-torch.inf, device=device
            )
            self._logits = transfer.DraftLogits(self.draft_logits.values)
        self.enable_adaptive_verification = config.enable_adaptive_verification
        # By request. vLLM reads them in the order of its batch, from `draft_token_confidence_probs`.
        self._chances = self.draft_token_confidence_probs = torch.ones(shape, device=device)

        self.drafting: Drafting | None = None
        self._runner: Any = None
        self._kv_group: layout.KvGroup | None = None
        # The requests that the last step proposed for, and the drafts that the step at hand verifies.
        self._proposed_for: list[str] = []
        self._verified: dict[str, list[int]] = {}

    def start(self, runner: Any) -> None:
        """Once the KV cache is laid out."""
        self._runner = runner
        if self._group.rank_in_group != 0 or self.drafting is not None:
            return
        config, requests = self._config, self._requests
        given = config.speculative_config.speculator_options
        options = Options.parse(given)
        if config.cache_config.enable_prefix_caching or given.known.spec.geometry.max_slots < requests.max_num_reqs:
            self._kv_group = layout.group_to_follow(config, runner.kv_cache_config.kv_cache_groups)
        try:
            limits = {"max_requests": requests.max_num_reqs, "max_model_len": requests.max_model_len}
            core = EngineCore(
                start.connect(options, given.known, **limits, sampled=self._is_sampled),
                max_requests=requests.max_num_reqs,
                max_drafts=self._num_drafts,
                vocab_size=requests.vocab_size,
                kv_block_size=self._kv_group.block_size if self._kv_group else 0,
                groups=options.groups if config.scheduler_config.async_scheduling else 1,
                graph_requests=layout.graph_requests(runner.cudagraph_manager, self._num_drafts),
                **options.core_options(),
            )
        except ConfigError as error:
            raise ValueError(f"dsparkd: {error}") from None
        host_copy, log_s = transfer.HostCopy(self._device), vllm.envs.VLLM_LOG_STATS_INTERVAL
        self.drafting = Drafting(core, host_copy, self._guard, options.drafts_file, log_s, given.metrics_folder)

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """`propose` runs outside the target's graphs, and has none of its own."""

    def capture(self) -> None:
        pass

    def begin_step(self, scheduled: Any) -> Any:
        """Gives the step as it is to run."""
        if not self._guard.is_serving:
            to_run = scheduled
        else:
            to_run = self._with_real_drafts(scheduled) if scheduled.scheduled_spec_decode_tokens else scheduled
            if self.drafting is not None:
                self._follow_requests(self.drafting, scheduled)
        if self.drafting is not None:
            self.drafting.begin_step()
        return to_run

    def _follow_requests(self, drafting: Drafting, scheduled: Any) -> None:
        indices = self._requests.req_id_to_index
        for req_id in scheduled.finished_req_ids.union(scheduled.preempted_req_ids or ()) & indices.keys():
            drafting.change(partial(drafting.core.remove_request, indices[req_id]))
        for source, destination in scheduled.kv_cache_block_copies or ():
            drafting.change(partial(drafting.core.copy_kv_block, source, destination))
        if not scheduled.num_scheduled_tokens:
            drafting.idle()

    def _collect(self, req_ids: list[str]) -> tuple[Any, Proposals | None]:
        """The requests' indices, and on the first rank their drafts."""
        indices = np.fromiter(map(self._requests.req_id_to_index.__getitem__, req_ids), np.int64, len(req_ids))
        return indices, self.drafting.collect(indices) if self.drafting is not None else None

    def _with_real_drafts(self, scheduled: Any) -> Any:
        """A copy, since the scheduler may hold the same object. It takes what is cut here for rejected drafts."""
        reserved = scheduled.scheduled_spec_decode_tokens
        new = {request.req_id for request in scheduled.scheduled_new_reqs}
        req_ids = [req_id for req_id in reserved if req_id not in new]
        indices, proposals = self._collect(req_ids)
        proposals = self._group.broadcast_object(proposals if proposals and proposals.counts.any() else None)
        self._verified = {}
        if proposals:
            self._put_in_place(indices, proposals)
            for req_id, count, ids in zip(req_ids, proposals.counts.tolist(), proposals.ids.tolist(), strict=True):
                if drafts := ids[: min(count, len(reserved[req_id]))]:
                    self._verified[req_id] = drafts
        cut = copy.copy(scheduled)
        cut.scheduled_spec_decode_tokens = self._verified
        cut.num_scheduled_tokens = tokens = dict(scheduled.num_scheduled_tokens)
        for req_id, placeholders in reserved.items():
            tokens[req_id] -= len(placeholders) - len(self._verified.get(req_id, ()))
        cut.total_num_scheduled_tokens = sum(tokens.values())
        return cut

    @torch.inference_mode()
    def _put_in_place(self, indices: Any, proposals: Proposals) -> None:
        drafts = transfer.to_device(indices, proposals, self._device)
        # vLLM's metrics count no draft where there is a -1.
        self._requests.draft_tokens[drafts.requests] = drafts.ids.where(drafts.is_verified, -1)
        if (adaptive := self._runner.adaptive_verification) is not None:
            self._chances[drafts.requests] = adaptive._confidence_probs[drafts.requests] = drafts.chances
        if self._logits is None:
            return
        with self._guard:
            self._logits.write(drafts, self._runner.sampler.sampling_states.temperature.gpu[drafts.requests])
            return
        # Stale logits would bend the text. Without any, vLLM takes each draft as certain, which is exact for all.
        self._logits = self.draft_logits = None

    def draft_token_ids(self) -> Any:
        """A scheduler that plans ahead asks for the step at hand, for its grammars. Any other asks for the next."""
        if self._config.scheduler_config.async_scheduling:
            return DraftTokenIds(list(self._verified), [list(drafts) for drafts in self._verified.values()])
        _, proposals = self._collect(self._proposed_for)
        if proposals is None:
            return None
        pairs = zip(proposals.ids.tolist(), proposals.counts.tolist(), strict=True)
        return DraftTokenIds(self._proposed_for, [ids[:count] for ids, count in pairs])

    def advice(self) -> Advice | None:
        if self.drafting is None or self.drafting.plan is None:
            return None
        core, lost = self.drafting.core, None
        with self._guard:
            if self._kv_group and (ids := core.take_lost_blocks()) != []:
                lost = LostBlocks(
                    self._kv_group.number, self._kv_group.block_size, core.client.spec.geometry.window, ids
                )
        return Advice(self.drafting.plan.groups, lost)

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        self._guard.is_serving = self._guard.is_serving or not _is_warming_up()
        if self.drafting is not None and self._guard.is_serving:
            blocks = new_req_data.block_ids[self._kv_group.number] if self._kv_group else ()
            arguments = req_index, len(new_req_data.prefill_token_ids), np.array(blocks, np.int64)
            seeded = is_seeded(new_req_data.sampling_params)
            add = partial(self.drafting.core.add_request, is_seeded=seeded, tokens=new_req_data.prefill_token_ids)
            self.drafting.change(partial(add, *arguments))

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
                kv_places=slot_mappings[self._kv_group.layer][tokens] if self._kv_group else starts[:0],
                tokens=batch.input_ids[tokens],
                taps=self._taps.select(aux_hidden_states, last_hidden_states, batch.num_tokens),
            )

        if dummy_run:
            with self._guard:
                self._taps.select(aux_hidden_states, last_hidden_states, batch.num_tokens)
        elif self.drafting is not None:
            self.drafting.end_step(batch.idx_mapping_np.astype(np.int64), gather)
        self._proposed_for = list(batch.req_ids)
        if self.enable_adaptive_verification:
            # vLLM sets its budget by those of earlier steps in any case.
            self.draft_token_confidence_probs = self._chances[batch.idx_mapping]
        return torch.zeros((batch.num_reqs, self._num_drafts), dtype=torch.int64, device=self._device)

    def shutdown(self) -> None:
        if self.drafting is not None:
            self.drafting.close()
        self.drafting = self._runner = None
        super().shutdown()


def _is_warming_up() -> bool:
    """vLLM's warm-up makes up requests that look real. A caller can choose their ids too, but not the call stack."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(name.startswith("vllm.") and "warmup" in name for name in modules)
