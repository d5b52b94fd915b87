"""A checkpoint folder in DeepSpec's format: finding it, naming it, reading it and writing it."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dsparkd.spec import ConfigError
from dsparkd.torch_drafter.config import Config
from dsparkd.torch_drafter.model import Model

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Anything narrower is quantised, and means nothing without scales that this model does not apply.
STORED_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Checkpoint:
    """Opening one reads only its config. A hub repository's weights are fetched when they are first needed."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._is_local = Path(source).is_dir()
        if not self._is_local and not HUB_ID.fullmatch(source):
            raise ConfigError(f"{source} is neither a checkpoint folder nor a Hugging Face id such as OWNER/NAME")
        self._revision: str | None = None
        self._config_file = self._require(CONFIG)
        if not self._is_local:
            # The hub's cache names the folder after the commit. The weights must come from the same one.
            self._revision = self._config_file.parent.name
        with _blame(self._config_file):
            self.config = Config.from_json(_read_object(self._config_file))

    def identity(self) -> bytes:
        """The protocol's digest of the files that make up the model."""
        index, weights = self._weight_files()
        listing = hashlib.sha256()
        for path in sorted([self._config_file, *index, *weights], key=lambda path: path.name):
            with _blame(path):
                listing.update(f"{path.name} {_sha256(path)}\n".encode())
        return listing.digest()

    def load(self, device: torch.device, dtype: torch.dtype) -> Model:
        """The model, once the files have proved to hold exactly the tensors that the config calls for."""
        with torch.device("meta"):
            model = Model(self.config)
        missing = {name: tensor.shape for name, tensor in model.state_dict().items()}
        tensors: dict[str, Tensor] = {}
        for path in self._weight_files()[1]:
            with _blame(path), safe_open(path, framework="pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    if name in tensors:
                        raise ConfigError(f"tensor {name} is in another shard as well")
                    tensor = file.get_tensor(name)
                    _check_tensor(name, tensor, missing.pop(name, None))
                    # A copy, or the weights would stay mapped from a file that an upgrade may overwrite.
                    tensors[name] = tensor.to(device, dtype, copy=True)
        if missing:
            raise ConfigError(f"{self._source}: missing tensors: {', '.join(missing)}")
        model.load_state_dict(tensors, assign=True)
        return model.requires_grad_(False)

    def _weight_files(self) -> tuple[list[Path], list[Path]]:
        """The index, if one is used, and the files that hold tensors."""
        if single := self._find(WEIGHTS):
            return [], [single]
        index = self._find(INDEX)
        if index is None:
            raise ConfigError(f"{self._source} has neither {WEIGHTS} nor {INDEX}")
        with _blame(index):
            shards = _read_object(index).get("weight_map")
            if not isinstance(shards, dict) or not all(_is_base_name(name) for name in shards.values()):
                raise ConfigError("weight_map must map each tensor to a file in the same folder")
        return [index], [self._require(name) for name in sorted(set(shards.values()))]

    def _require(self, name: str) -> Path:
        path = self._find(name)
        if path is None:
            raise ConfigError(f"{self._source} has no {name}")
        return path

    def _find(self, name: str) -> Path | None:
        if not self._is_local:
            return _download(self._source, self._revision, name)
        path = Path(self._source, name)
        return path if path.is_file() else None


def save(model: Model, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).write_text(json.dumps(model.config.to_json(), indent=2, sort_keys=True) + "\n")
    tensors = {name: tensor.to("cpu", torch.bfloat16, copy=True) for name, tensor in model.state_dict().items()}
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})


@contextmanager
def _blame(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong with a file into a refusal that names it."""
    try:
        yield
    except (SafetensorError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"{path} is cut off or damaged ({error}); fetch it again") from error
    except (ConfigError, OSError) as error:
        raise ConfigError(f"{path}: {error}") from error


def _read_object(path: Path) -> dict[str, Any]:
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise ConfigError("must hold a JSON object")
    return content


def _is_base_name(name: object) -> bool:
    return isinstance(name, str) and name == Path(name).name


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _check_tensor(name: str, tensor: Tensor, shape: torch.Size | None) -> None:
    if shape is None:
        raise ConfigError(f"tensor {name} has no place in the model that {CONFIG} describes")
    if tensor.shape != shape:
        raise ConfigError(f"tensor {name} has shape {list(tensor.shape)}, but {CONFIG} calls for {list(shape)}")
    if tensor.dtype not in STORED_DTYPES:
        raise ConfigError(f"tensor {name} is {tensor.dtype}; use a checkpoint in bfloat16, float16 or float32")
    if not all(bound.isfinite() for bound in torch.aminmax(tensor)):
        raise ConfigError(f"tensor {name} holds NaN or infinity")


def _download(repository: str, revision: str | None, name: str) -> Path | None:
    # Imported late: a worker that serves a folder starts faster without it.
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:  # The hub's errors share no base class.
        raise ConfigError(f"{repository} is not a folder, and the hub did not deliver its {name}: {error}") from error
