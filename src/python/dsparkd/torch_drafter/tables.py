"""Tables that the host and the device both have a copy of, so that all their fields cross in one transfer."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsparkd.torch_drafter.runner import Runner


class Table(NamedTuple):
    host: NDArray[np.void]
    # The same fields, by name.
    device: dict[str, Tensor]

    def first(self, count: int) -> dict[str, Tensor]:
        return {name: field[:count] for name, field in self.device.items()}


class Tables:
    """Each table is given as its number of records and their fields. A transfer does not wait for the device."""

    def __init__(self, runner: Runner, *layouts: tuple[int, list[Any]]) -> None:
        records = [(count, np.dtype(fields, align=True)) for count, fields in layouts]
        sizes = [count * record.itemsize for count, record in records]
        self._host = runner.host_buffer(sum(sizes))
        self._device = torch.zeros_like(self._host, device=runner.device)
        self.tables = [
            Table(host.numpy().view(record), _fields(device.view(count, -1), record))
            for (count, record), host, device in zip(
                records, self._host.split_with_sizes(sizes), self._device.split_with_sizes(sizes), strict=True
            )
        ]
        self._last_offset, self._last_record_bytes = sum(sizes[:-1]), records[-1][1].itemsize

    def upload(self, count: int) -> None:
        """All tables, but of the last only `count` records."""
        self._copy(self._device, self._host, count)

    def download(self, count: int) -> None:
        self._copy(self._host, self._device, count)

    def _copy(self, destination: Tensor, source: Tensor, count: int) -> None:
        end = self._last_offset + count * self._last_record_bytes
        destination[:end].copy_(source[:end], non_blocking=True)


def _fields(records: Tensor, record: np.dtype[np.void]) -> dict[str, Tensor]:
    views = {}
    for name, (field, offset, *_) in (record.fields or {}).items():
        values = records[:, offset : offset + field.itemsize].view(getattr(torch, field.base.name))
        views[name] = values.view(len(records), *field.shape)
    return views
