"""In the place of SGLang's compiled kernels. Every name can be imported, but only those below can be called."""

from functools import partial

import numpy as np
import torch


def assign_req_to_token_pool_cpu(rows, req_to_token, begins, ends, places, _row_length):
    shares = places[: (ends - begins).sum()].split((ends - begins).tolist())
    for row, begin, share in zip(rows, begins, shares, strict=True):
        req_to_token[row, begin : begin + len(share)] = share


def copy_all_layer_kv_cache_cpu(_pointers, _strides, destinations, sources):
    if (destinations != sources).any():
        _lack("copy_all_layer_kv_cache_cpu for more than the warm-up")


@torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
def _hash(seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Not that hash, but one of the same inputs."""
    keys = zip(seeds.tolist(), positions.tolist(), strict=True)
    return torch.from_numpy(np.stack([np.random.SeedSequence(key).generate_state(len(columns)) for key in keys]))


def _lack(kernel, *_, **__):
    raise NotImplementedError(f"the CPU shim has no {kernel}")


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return partial(_lack, name)
