"""vLLM calls `register` in each of its processes, whether or not the method is used.

It stands outside the `dsparkd` package, so that an engine that does not use the method imports nothing of ours.
"""

import importlib
import sys

# The scripts read these, and a test holds the manual and the image to them.
OLDEST_VLLM = "0.35.0"
NEWEST_TESTED_VLLM = "0.36.0"


def register() -> None:
    try:
        hook = importlib.import_module("vllm.v1.worker.gpu.spec_decode.speculator_config")
        hook.register_speculative_method("dsparkd", "dsparkd.vllm.config.DsparkdConfig")
    except (ImportError, AttributeError):
        # vLLM would only say that it knows no such method.
        if any('"dsparkd"' in argument for argument in sys.argv):
            advice = f"install vllm=={NEWEST_TESTED_VLLM}"
            print(f"dsparkd: this vLLM has no hook for speculative methods; {advice}", file=sys.stderr)
