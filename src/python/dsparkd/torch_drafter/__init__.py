"""A checkpoint of any family as a drafter, in PyTorch. This is `--drafter torch:SOURCE`."""

from dsparkd.torch_drafter.loading import load, read_spec

__all__ = ["load", "read_spec"]
