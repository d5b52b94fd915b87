"""Whether the plug-in can work with the installed SGLang."""

from __future__ import annotations

import importlib
import inspect
import pkgutil

import sglang

from dsparkd.plugin.releases import Releases
from dsparkd_sglang_entry import NEWEST_TESTED_SGLANG, OLDEST_SGLANG

# The methods that the plug-in calls or overrides, with the parameters that it names.
METHODS = {
    "speculative.base_spec_worker:BaseSpecWorker.init_cuda_graphs": (),
    "speculative.base_spec_worker:BaseSpecWorker.note_request_finished": (),
    "managers.tp_worker:TpModelWorker.forward_batch_generation": ("forward_batch", "is_verify", "capture_hidden_mode"),
    "model_executor.model_runner:ModelRunner._get_attention_backend": ("init_new_workspace",),
    "model_executor.forward_batch_info:ForwardBatch.mark_forward_metadata_ready": (),
    "speculative.dflash_info:DFlashVerifyInput.prepare_for_verify": (),
    "sampling.sampling_pipeline:SamplingPipeline.bind_verify": (),
    "sampling.sampling_pipeline:VerifyStep.adjust": ("host_tree", "barrier"),
    "sampling.sampling_pipeline:VerifyStep.commit": ("logits_output",),
}


def check_sglang(allow_older: bool) -> None:
    Releases("SGLang", OLDEST_SGLANG, NEWEST_TESTED_SGLANG).check(sglang.__version__, allow_older, _interface_changes)


def _interface_changes() -> list[str]:
    """Those that names and signatures show. Others stop the server's warm-up request."""
    try:
        worker = importlib.import_module("dsparkd.sglang.worker")
    except ImportError as error:
        return [str(error)]
    changes = [f"a worker needs {name}" for name in sorted(worker.DsparkdWorker.__abstractmethods__)]
    for path, names in METHODS.items():
        method = path.partition(":")[2]
        try:
            parameters = inspect.signature(pkgutil.resolve_name(f"sglang.srt.{path}")).parameters
            changes += [f"{method} takes no {name}" for name in names if name not in parameters]
        except (ImportError, AttributeError):
            changes.append(f"there is no {method}")
    return changes
