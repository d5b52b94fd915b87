"""From a checkpoint to a model, through the reader that the native drafter uses too, and back."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from dsparkd import _core, _hub
from dsparkd.spec import Spec, fields_json
from dsparkd.torch_drafter.config import Config
from dsparkd.torch_drafter.model import Model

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

    def load(self, device: torch.device, dtype: torch.dtype) -> Model:
        self._reader.borrow()
        with torch.device("meta"):
            model = Model(self.config)
        tensors = {name: self._read(name, meta.shape).to(device, dtype) for name, meta in model.named_parameters()}
        if model.draft_tokens is not None:
            tensors["draft_tokens"] = torch.tensor(self._reader.draft_tokens(), device=device)
        model.load_state_dict(tensors, assign=True)
        return model.requires_grad_(False)

    def _read(self, name: str, shape: torch.Size) -> Tensor:
        tensor = torch.empty(shape, dtype=STORED_DTYPES[self._reader.dtype(name)], device="cpu")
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
