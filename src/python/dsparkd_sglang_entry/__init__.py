"""SGLang calls `register` in each of its processes, whether or not the algorithm is used.

It stands outside the `dsparkd` package, so that an engine that does not use the algorithm imports nothing of ours.
"""

import importlib
import sys
from typing import Any

# The scripts read these, and a test holds the manual to them.
OLDEST_SGLANG = "1.0.1"
NEWEST_TESTED_SGLANG = "1.0.1"

NAME = "DSPARKD"


def register() -> None:
    try:
        _register_algorithm()
    except (ImportError, AttributeError, TypeError) as error:
        # SGLang would log the exception, go on, and then say that it knows no such algorithm.
        if any(argument.rpartition("=")[2].upper() == NAME for argument in sys.argv):
            advice = f"install sglang=={NEWEST_TESTED_SGLANG}"
            sys.exit(f"dsparkd: this SGLang has no hook for speculative algorithms that fits ({error}); {advice}")


def _register_algorithm() -> None:
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
    from sglang.srt.speculative.spec_registry import CustomSpecAlgo

    class Algorithm(CustomSpecAlgo):  # type: ignore[misc]
        """It does not claim the DFlash family, for which SGLang would read a draft checkpoint and set KV aside."""

        def uses_block_verify(self) -> bool:
            return True

        def has_draft_kv(self) -> bool:
            return False

        def handle_server_args(self, server_args: Any) -> None:
            importlib.import_module("dsparkd.sglang.config").configure(server_args)

    def worker_class(_server_args: Any) -> Any:
        return importlib.import_module("dsparkd.sglang.worker").DsparkdWorker

    SpeculativeAlgorithm.register(NAME, supports_overlap=True, spec_class=Algorithm)(worker_class)
