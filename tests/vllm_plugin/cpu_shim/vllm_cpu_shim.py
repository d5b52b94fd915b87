"""For tests only. vLLM's official wheel has no CPU kernels; these are the few that its CPU platform needs."""

import os

import torch


def store_keys_and_values(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    used = slot_mapping >= 0
    block_size = key_cache.shape[2]
    blocks, offsets = slot_mapping[used] // block_size, slot_mapping[used] % block_size
    for cache, fresh in ((key_cache, key), (value_cache, value)):
        cache[blocks, :, offsets] = fresh[: len(used)][used]


def attend(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, causal, sliding_window, block_table, **rest
):
    assert not rest["softcap"] and all(rest[name] is None for name in ("alibi_slopes", "s_aux", "dynamic_causal"))
    starts = query_start_loc.tolist()
    for request, length in enumerate(seq_lens.tolist()):
        start, end = starts[request : request + 2]
        if start == end:
            continue
        blocks = block_table[request, : -(-length // key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length] for cache in (key_cache, value_cache)
        )
        behind = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        visible = behind >= 0 if causal else torch.ones_like(behind, dtype=torch.bool)
        if sliding_window > 0:
            visible &= behind.abs() < sliding_window
        mixed = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1)[None], keys, values, attn_mask=visible, scale=scale, enable_gqa=True
        )
        output[start:end] = mixed[0].transpose(0, 1)


def rms_norm(out, values, weight, epsilon):
    """This and `rotate` serve only vLLM's own DSpark drafter, which the benchmark compares ours with."""
    if weight.ndim == 2:  # One for each layer.
        weight = weight.view(len(weight), *[1] * (values.ndim - 2), -1)
    out.copy_(values.float() * (values.float().square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight)


def rotate(positions, query, key, head_size, cos_sin_cache, is_neox):
    assert is_neox and key is None and cos_sin_cache.shape[-1] == head_size
    cos, sin = cos_sin_cache[positions][:, None].chunk(2, -1)
    low, high = query.view(len(positions), -1, head_size).chunk(2, -1)
    low[:], high[:] = low * cos - high * sin, high * cos + low * sin


def register():
    if os.environ.get("VLLM_TARGET_DEVICE") != "cpu" or hasattr(torch.ops._C, "init_cpu_memory_env"):
        return
    from vllm import _cpu_ops
    from vllm.triton_utils import tl, tldevice

    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.rms_norm, torch.ops._C.rotary_embedding = rms_norm, rotate
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = store_keys_and_values
    _cpu_ops.cpu_attention_with_kv_cache = attend
    # Triton's interpreter has no libdevice, and verifying sampled drafts needs this one function of it.
    tldevice.log1p = lambda x: tl.log(1.0 + x)
