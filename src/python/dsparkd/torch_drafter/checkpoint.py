"""From a checkpoint to a model, through the reader that the native drafter uses too, and back."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from dsparkd import _core, _hub
from dsparkd.spec import ConfigError, Spec, fields_json
from dsparkd.torch_drafter.autoregressive import Eagle3, MtpHead
from dsparkd.torch_drafter.config import Config
from dsparkd.torch_drafter.experts import Mixture
from dsparkd.torch_drafter.matrices import Coding, Matrices
from dsparkd.torch_drafter.model import Model
from dsparkd.torch_drafter.multi_stream import MultiStreamModel
from dsparkd.torch_drafter.network import Network

NETWORKS: dict[str, Callable[[Config], Network]] = {
    "block": Model,
    "eagle3": Eagle3,
    "mtp": MtpHead,
    "multi_stream": MultiStreamModel,
}
# Any other is read as bytes.
STORED_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Checkpoint:
    """Opening one reads only its config. A hub repository's weights are fetched when they are first needed."""

    def __init__(self, source: str, target: str | None = None, taps: Sequence[int] | None = None) -> None:
        self._reader = _core.Checkpoint(os.fspath(source), os.fspath(target or ""), _hub.download, taps)

    @property
    def config(self) -> Config:
        """The tensors and the target can add to it, so it is final only after `identity` or `load`."""
        return Config.from_reader(self._reader.model_json())

    def spec(self, given: Mapping[str, Any]) -> Spec:
        """With the given fields, and without the files' identity."""
        return Spec.from_json(json.loads(self._reader.spec_json(fields_json(given))))

    def fitted_spec(self, given: Mapping[str, Any], free_bytes: int, position_bytes: int) -> Spec:
        """The same, with the sizes that are not given chosen for a cache in so much memory."""
        return Spec.from_json(json.loads(self._reader.fitted_spec_json(fields_json(given), free_bytes, position_bytes)))

    def identity(self) -> bytes:
        """The protocol's digest of the files and borrowed tables that make up the model."""
        self._reader.borrow()
        return bytes.fromhex(self._reader.identity())

    def load(self, device: torch.device, dtype: torch.dtype) -> Network:
        self._reader.borrow()
        config = self.config
        with torch.device("meta"):
            model = NETWORKS[config.family](config)
        tensors = {name: self._weight(name, device, dtype) for name, _ in model.named_parameters()}
        stored_buffers = (name for name, _ in model.named_buffers() if name != "draft_tokens")
        tensors |= {name: self._weight(name, device, torch.float32) for name in stored_buffers}
        if model.draft_tokens is not None:
            tensors["draft_tokens"] = torch.tensor(self._reader.draft_tokens(), device=device)
        model.load_state_dict(tensors, assign=True)
        model.requires_grad_(False)
        for name, module in model.named_modules():
            if isinstance(module, nn.RMSNorm):
                module.weight.data += config.norm_offset
            if isinstance(module, Mixture):
                experts = [f"{name}.experts.{index}" for index in range(config.experts.total)]
                module.gate_proj, module.up_proj, module.down_proj = (
                    self._matrices([f"{expert}.{part}_proj" for expert in experts], device, dtype)
                    for part in ("gate", "up", "down")
                )
        return model

    def _weight(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Every step reads these whole, so they are unpacked once."""
        if self._reader.dtype(name) in STORED_DTYPES:
            return self._read(name).to(device, dtype)
        return self._matrices([name.removesuffix(".weight")], device, dtype).unpack(0, dtype)

    def _matrices(self, modules: list[str], device: torch.device, dtype: torch.dtype) -> Matrices:
        kind = self._reader.dtype(f"{modules[0]}.weight")
        values = self._stack([f"{module}.weight" for module in modules], device, dtype)
        if kind in STORED_DTYPES:
            return Matrices(values)
        scales = self._stack([f"{module}.scale" for module in modules], device, torch.float32)
        return Matrices(values, Coding.fp4(scales) if kind == "I8" else Coding.fp8(scales, self.config.scale_block))

    def _stack(self, names: list[str], device: torch.device, dtype: torch.dtype) -> Tensor:
        """Bytes stay bytes, and numbers become `dtype`. Only one tensor at a time is held twice."""
        kind, *others = sorted({self._reader.dtype(name) for name in names})
        if others:
            raise ConfigError(
                f"{names[0]} and its like mix {kind} and {others[0]}; store a layer's experts in one type"
            )
        shape = (len(names), *self._reader.shape(names[0]))
        stack = torch.empty(shape, dtype=dtype if kind in STORED_DTYPES else torch.uint8, device=device)
        for place, name in zip(stack, names, strict=True):
            place.copy_(self._read(name))
        return stack

    def _read(self, name: str) -> Tensor:
        dtype = STORED_DTYPES.get(self._reader.dtype(name), torch.uint8)
        tensor = torch.empty(self._reader.shape(name), dtype=dtype, device="cpu")
        self._reader.read(name, tensor.view(torch.uint8).numpy())
        return tensor


def save(model: Model, folder: Path) -> None:
    """In DeepSpec's format."""
    config = json.dumps(model.config.to_json(), indent=2, sort_keys=True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(config + "\n")
    tensors = {name: tensor.to("cpu", torch.bfloat16, copy=True) for name, tensor in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    # safetensors makes a file that only its owner can read, and a worker runs as a user of its own.
    shutil.copymode(folder / "config.json", folder / "model.safetensors")
