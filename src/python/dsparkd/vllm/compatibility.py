"""Whether the plug-in can work with the installed vLLM, whose interface is experimental and moves between releases."""

from __future__ import annotations

import dataclasses
import inspect

import vllm

from dsparkd.plugin.releases import Releases
from dsparkd_vllm_entry import NEWEST_TESTED_VLLM, OLDEST_VLLM

BATCH_FIELDS = ("num_reqs", "num_tokens", "idx_mapping", "idx_mapping_np", "positions", "query_start_loc", "input_ids")
REQUEST_FIELDS = ("block_ids", "prefill_token_ids")
SCHEDULE_FIELDS = ("finished_req_ids", "preempted_req_ids", "kv_cache_block_copies", "scheduled_spec_decode_tokens")
SCHEDULER_METHODS = ("should_schedule", "_update_after_schedule", "has_request")
# The speculator's methods that our worker class calls, and vLLM does not.
OWN_METHODS = ("start", "begin_step", "draft_token_ids", "advice")


def check_vllm(allow_older: bool) -> None:
    Releases("vLLM", OLDEST_VLLM, NEWEST_TESTED_VLLM).check(vllm.__version__, allow_older, _interface_changes)


def _interface_changes() -> list[str]:
    """Those that names and signatures show. Others stop vLLM's warm-up, which runs the plug-in unguarded."""
    try:
        from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
        from vllm.v1.core.sched.scheduler import Scheduler
        from vllm.v1.worker.gpu.input_batch import InputBatch

        from dsparkd.vllm.hook import DsparkdSpeculator
    except ImportError as error:
        return [str(error)]

    base = DsparkdSpeculator.__mro__[1]
    changes = [f"a speculator needs {name}" for name in sorted(DsparkdSpeculator.__abstractmethods__)]
    for name, ours in vars(DsparkdSpeculator).items():
        if name.startswith("_") or name in OWN_METHODS or not inspect.isfunction(ours):
            continue
        if not hasattr(base, name):
            changes.append(f"{base.__name__} has no {name}")
        elif not _takes_the_calls_of(inspect.signature(ours), inspect.signature(getattr(base, name))):
            changes.append(f"{base.__name__}.{name} has other parameters")
    for record, used in (
        (InputBatch, BATCH_FIELDS),
        (NewRequestData, REQUEST_FIELDS),
        (SchedulerOutput, SCHEDULE_FIELDS),
    ):
        known = {field.name for field in dataclasses.fields(record)} if dataclasses.is_dataclass(record) else set()
        changes += [f"{record.__name__} has no {name}" for name in used if name not in known.union(dir(record))]
    return changes + [f"Scheduler has no {name}" for name in SCHEDULER_METHODS if not hasattr(Scheduler, name)]


def _takes_the_calls_of(ours: inspect.Signature, theirs: inspect.Signature) -> bool:
    """vLLM gives the required arguments by position, and the others by name."""

    def required(signature: inspect.Signature) -> list[str]:
        parameters = signature.parameters.values()
        return [each.name for each in parameters if each.default is each.empty and each.kind != each.VAR_KEYWORD]

    named = {name for name, each in ours.parameters.items() if each.kind != each.VAR_KEYWORD}
    takes_any_name = len(named) < len(ours.parameters)
    return (
        required(ours) == required(theirs)
        and named <= theirs.parameters.keys()
        and (takes_any_name or named == theirs.parameters.keys())
    )
