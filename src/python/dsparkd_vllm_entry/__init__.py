"""vLLM calls `register` in each of its processes, whether or not the method is used.

It stands outside the `dsparkd` package, so that an engine that does not use the method imports nothing of ours.
"""

import importlib
import sys


def register() -> None:
    try:
        hook = importlib.import_module("vllm.v1.worker.gpu.spec_decode.speculator_config")
        hook.register_speculative_method("dsparkd", "dsparkd.vllm.hook.DsparkdConfig")
    except (ImportError, AttributeError):
        # vLLM would only say that it knows no such method.
        if any('"dsparkd"' in argument for argument in sys.argv):
            print("dsparkd: this vLLM has no hook for speculative methods; install vLLM 0.35", file=sys.stderr)
