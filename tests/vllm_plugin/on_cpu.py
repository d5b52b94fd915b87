"""How vLLM runs without a GPU. Import this before vLLM."""

import os

os.environ.update(
    # Without these, vLLM aims a socket at a public address to learn its own, and reports its usage.
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    # The CPU platform, with Triton's kernels interpreted, on one core and in this process.
    VLLM_TARGET_DEVICE="cpu",
    CUDA_VISIBLE_DEVICES="",
    TRITON_INTERPRET="1",
    OMP_NUM_THREADS="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINE_ARGUMENTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "block_size": 32,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 1 << 27,
    "compilation_config": {"custom_ops": ["none"]},
}


def allow_async_scheduling(monkeypatch):
    """The CPU platform turns it off."""
    from vllm.platforms.cpu import CpuPlatform

    def keep_it(config, check=CpuPlatform.check_and_update_config):
        wanted = config.scheduler_config.async_scheduling
        check(config)
        config.scheduler_config.async_scheduling = wanted

    monkeypatch.setattr(CpuPlatform, "check_and_update_config", staticmethod(keep_it))
