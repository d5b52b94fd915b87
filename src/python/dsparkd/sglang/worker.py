"""What SGLang's scheduler calls for every step: a prefill, or the verification of the drafts that have arrived."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.layers.sampler import multinomial_with_seed
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.runtime_context import get_exec, get_memory, get_parallel, get_spec
from sglang.srt.sampling.host_verify_tree import HostVerifyTree
from sglang.srt.sampling.verify_accept import BlockAccept
from sglang.srt.sampling.verify_rows import VerifyRows
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.dflash_info import DFlashVerifyInput
from sglang.srt.speculative.dflash_utils import block_accept_tokens, build_speculative_verify_target_probs
from sglang.srt.speculative.draft_worker_common import make_draft_input_v2
from sglang.srt.utils import async_h2d
from torch import Tensor

from dsparkd import ConfigError
from dsparkd.engine_core import EngineCore, Proposals
from dsparkd.plugin import start, transfer
from dsparkd.plugin.drafting import Drafting
from dsparkd.plugin.guard import Guard
from dsparkd.sglang import acceptance, config
from dsparkd.sglang.requests import Requests, can_cache_rows
from dsparkd.sglang.taps import Taps
from dsparkd.sglang.widths import Widths

LOG_INTERVAL_S = 10


class Launched(NamedTuple):
    result: Any
    anchors: Tensor
    tokens: Tensor
    kv_places: Tensor
    # Gives a `DeviceStep`'s starts, first positions, rejected tokens and anchors.
    describe: Callable[[], tuple[Tensor, Tensor, Tensor, Tensor]]


class DsparkdWorker(BaseSpecWorker):  # type: ignore[misc]
    """Every tensor-parallel rank has one. The first talks to the worker, and broadcasts what it gets and decides.

    It has no draft worker, so SGLang loads no draft weights and keeps no draft KV.
    """

    def __init__(self, target_worker: Any, **_: Any) -> None:
        super().__init__()
        self._target_worker, self._draft_worker = target_worker, None
        self.model_runner = runner = target_worker.model_runner
        self._device, self._group = torch.device(runner.device), get_parallel().tp_group
        self._max_drafts = get_spec().speculative_num_draft_tokens - 1
        # Drawn drafts would make a seeded text depend on timing.
        is_seeded = get_exec().deterministic.enable_deterministic_inference
        self._is_sampled = get_spec().speculative_use_rejection_sampling and not is_seeded
        self._options = config.read_options()
        is_first = self._group.rank_in_group == 0
        known = config.find_suitable_spec(self._options, runner.model_config) if is_first else None
        self._known = self._group.broadcast_object(known)
        self._taps = Taps(self._known.spec.geometry, runner)
        self._guard = Guard()
        self.drafting: Drafting | None = None

    def init_cuda_graphs(self) -> None:
        """SGLang's last call of the start. The KV cache and the target's own graphs exist by then."""
        self._widths = Widths(self.model_runner, self._max_drafts, self._options.drafts)
        if self._group.rank_in_group != 0:
            return
        options, model, table = self._options, self.model_runner.model_config, self.req_to_token_pool.req_to_token
        may_lack_slots = self._known.spec.geometry.max_slots < len(table)
        caches_rows = (may_lack_slots or not get_memory().disable_radix_cache) and can_cache_rows(model)
        try:
            limits = {"max_requests": len(table), "max_model_len": model.context_len}
            core = EngineCore(
                start.connect(options, self._known, **limits, sampled=self._is_sampled),
                max_requests=len(table),
                max_drafts=self._max_drafts,
                vocab_size=model.vocab_size,
                kv_block_size=1 if caches_rows else 0,
                graph_requests=self._widths.graph_requests(len(table)),
                **options.core_options(),
            )
        except ConfigError as error:
            raise ValueError(f"dsparkd: {error}") from None
        host_copy = transfer.HostCopy(self._device)
        self.drafting = Drafting(core, host_copy, self._guard, options.drafts_file, LOG_INTERVAL_S)
        self._requests = Requests(self.drafting, table if caches_rows else None)

    def forward_batch_generation(self, batch: Any, on_publish: Any = None, pp_proxy_tensors: Any = None) -> Any:
        """`on_publish` comes with overlap scheduling, which plans the next step while this one runs."""
        numbers = batch.req_pool_indices_cpu.numpy().astype(np.int64)
        is_prefill = batch.forward_mode.is_extend()
        drafts = None if is_prefill else self._collect(numbers)
        # With overlap, a step can run after its requests have ended. Nothing reads the KV that it writes.
        drafting = None if all(request.finished() for request in batch.reqs) else self.drafting
        if drafting is not None:
            with self._guard:
                self._requests.before_launch(batch)
            drafting.begin_step()
        step = self._prefill(batch) if is_prefill else self._verify(batch, drafts)
        result, output = step.result, step.result.logits_output
        if on_publish:
            on_publish(result.new_seq_lens)
        if not self._guard.is_serving:
            # Only a step shows whether the model gives every tap. A server's first is its warm-up.
            self._taps.select(output, len(step.tokens))
            self._guard.is_serving = True
        if drafting is not None:
            self._requests.after_launch()
            drafting.end_step(numbers, lambda: self._gather(batch, step), may_wait=on_publish is None)
        # SGLang would copy them to the host.
        output.hidden_states = output.last_hidden_states = None
        result.next_draft_input = make_draft_input_v2(bonus_tokens=step.anchors, new_seq_lens=result.new_seq_lens)
        return result

    def note_request_finished(self, **_: Any) -> None:
        if self.drafting is not None:
            with self._guard:
                self._requests.after_finish()

    def _collect(self, numbers: NDArray[np.int64]) -> transfer.DeviceDrafts | None:
        """As wide as the step is to be. A request that has fewer drafts gets fillers."""
        proposals = self.drafting.collect(numbers) if self.drafting is not None else None
        proposals = self._group.broadcast_object(proposals if proposals and proposals.counts.any() else None)
        if proposals is None:
            return None
        counts, *by_draft = proposals
        drafts = self._widths.narrowest_for(counts.max())
        narrowed = Proposals(counts, *(each[:, :drafts] for each in by_draft))
        return transfer.to_device(numbers, narrowed, self._device)

    def _gather(self, batch: Any, step: Launched) -> transfer.DeviceStep:
        samples = (batch.sampling_info.top_ks > 1) & self._is_sampled
        return transfer.DeviceStep(
            *step.describe(),
            samples=samples,
            seeds=torch.randint_like(samples, 1 << 62, dtype=torch.int64) if self._is_sampled else samples,
            kv_places=step.kv_places,
            # An image's tokens are hashes.
            tokens=step.tokens.clamp(0, self.model_runner.model_config.vocab_size - 1),
            taps=self._taps.select(step.result.logits_output, len(step.tokens)),
        )

    def _agree(self, tensor: Tensor) -> Tensor:
        """Gives every rank the first one's values."""
        if self._group.world_size > 1:
            self._group.broadcast(tensor, src=0)
        return tensor

    def _prefill(self, batch: Any) -> Launched:
        tokens, kv_places = batch.input_ids, batch.out_cache_loc
        result = self.target_worker.forward_batch_generation(batch, capture_hidden_mode=self._taps.capture_mode)
        result.new_seq_lens = batch.seq_lens
        anchors = self._agree(result.next_token_ids)

        def describe() -> tuple[Tensor, Tensor, Tensor, Tensor]:
            chunks = zip(batch.req_pool_indices_cpu.tolist(), batch.prefix_lens, batch.extend_lens, strict=True)
            is_last_chunk = [first + count >= self._requests.prefill_tokens(number) for number, first, count in chunks]
            values = [0, *itertools.accumulate(batch.extend_lens), *batch.prefix_lens, *is_last_chunk]
            on_device = async_h2d(values, dtype=torch.int64, device=self._device)
            starts, firsts, has_anchor = on_device.split([len(anchors) + 1, len(anchors), len(anchors)])
            will_decode = has_anchor.bool() & (not batch.is_prefill_only)
            return starts, firsts, torch.zeros_like(firsts), anchors.where(will_decode, -1)

        return Launched(result, anchors, tokens, kv_places, describe)

    def _verify(self, batch: Any, drafts: transfer.DeviceDrafts | None) -> Launched:
        carried, lengths = batch.spec_info, batch.seq_lens
        if lengths.is_cuda:
            # The scheduler's stream made them.
            lengths.record_stream(torch.cuda.current_stream())
        block = carried.bonus_tokens.view(-1, 1)
        block = block if drafts is None else torch.cat([block, drafts.ids], dim=1)
        width = block.shape[1]
        positions = lengths[:, None] + torch.arange(width, device=self._device)
        kv_places = self.req_to_token_pool.req_to_token[batch.req_pool_indices[:, None], positions].flatten().long()
        pipeline = self.model_runner.sampling_pipeline.bind_verify(batch, VerifyRows.block(block, positions=positions))
        host_block = HostVerifyTree.from_block(block) if pipeline.needs_host_tree else None
        with self._widths.use(width - 1):
            target = self._run_target(batch, block, positions, kv_places)

        # Penalties, grammars and biases.
        logits, sampling = pipeline.adjust(target.logits_output, host_tree=host_block, barrier=None)
        stood, anchors = self._agree(torch.stack(self._accept(block, positions, drafts, logits, sampling, carried)))
        tokens, counts = block_accept_tokens(block, stood, anchors)
        accepted = BlockAccept(
            tokens=tokens,
            accept_lens=counts,
            num_correct_drafts=stood.int(),
            bonus_tokens=anchors,
            new_seq_lens=lengths + counts,
        )
        accepted = pipeline.commit(accepted, logits_output=target.logits_output)
        result = GenerationBatchResult(
            logits_output=target.logits_output,
            next_token_ids=accepted.tokens.flatten(),
            accept_lens=accepted.accept_lens,
            new_seq_lens=accepted.new_seq_lens,
            speculative_num_draft_tokens=width,
            can_run_cuda_graph=target.can_run_cuda_graph,
            routed_experts_output=target.routed_experts_output,
            indexer_topk_output=target.indexer_topk_output,
            kv_weight_version_record=target.kv_weight_version_record,
        )

        def describe() -> tuple[Tensor, Tensor, Tensor, Tensor]:
            starts = torch.arange(0, block.numel() + 1, width, device=self._device)
            return starts, lengths, width - accepted.accept_lens, accepted.bonus_tokens

        return Launched(result, accepted.bonus_tokens, block.flatten(), kv_places, describe)

    def _run_target(self, batch: Any, block: Tensor, positions: Tensor, kv_places: Tensor) -> Any:
        """The scheduler undoes these changes to the batch."""
        # Attention is planned on the host, from lengths that include the block or from a bound on them.
        known = batch.seq_lens_cpu
        batch.seq_lens_cpu = batch.spec_info.nxt_kv_lens_cpu if known is None else known + block.shape[1]
        batch.seq_lens_sum, batch.out_cache_loc = int(batch.seq_lens_cpu.sum()), kv_places
        verify_input = DFlashVerifyInput(block.flatten(), positions.flatten(), block.shape[1])
        forward_batch, _ = verify_input.prepare_for_verify(batch, self.target_worker)
        forward_batch.mark_forward_metadata_ready()
        return self.target_worker.forward_batch_generation(batch=None, forward_batch=forward_batch, is_verify=True)

    def _accept(
        self,
        block: Tensor,
        positions: Tensor,
        drafts: transfer.DeviceDrafts | None,
        logits: Tensor,
        sampling: Any,
        carried: Any,
    ) -> tuple[Tensor, Tensor]:
        if sampling.facts.all_greedy:
            return acceptance.by_picks(block, logits.argmax(-1).view_as(block))
        p = build_speculative_verify_target_probs(
            next_token_logits=logits,
            sampling_info=sampling,
            draft_token_num=block.shape[1],
            bs=len(block),
            max_top_k=carried.max_top_k,
            uniform_top_k_value=carried.uniform_top_k_value,
        )
        if sampling.sampling_seeds is not None:
            seeds = sampling.sampling_seeds.repeat_interleave(block.shape[1])
            picks = multinomial_with_seed(p.flatten(0, 1).log(), seeds, positions.flatten())
            return acceptance.by_picks(block, picks.view_as(block))
        if drafts is not None and self._is_sampled:
            return acceptance.by_rejection(block, p, drafts.support, drafts.q)
        certain = block[:, 1:, None]
        return acceptance.by_rejection(block, p, certain, torch.ones_like(certain, dtype=torch.float32))
