"""Checks on what a user's code returns, before NumPy would broadcast or convert it without a word."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def checked(name: str, values: object, shape: tuple[int, ...], dtype: type[np.generic]) -> NDArray[Any]:
    if not isinstance(values, np.ndarray):
        raise TypeError(f"{name} must be a NumPy array, not a {type(values).__name__}")
    if values.dtype != dtype:
        raise TypeError(f"{name} must be {dtype.__name__}, not {values.dtype}")
    if values.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {values.shape}")
    return values


def converted(name: str, values: Any, count: int, dtype: type[np.generic]) -> NDArray[Any]:
    """Any sequence of `count` numbers will do, if an integer stays the same integer."""
    array = np.asarray(values)
    if not np.can_cast(array.dtype, dtype, "same_kind"):
        raise TypeError(f"{name} must be numbers that fit {dtype.__name__}, not {array.dtype}")
    result = array.astype(dtype)
    if result.dtype.kind == "i" and not np.array_equal(result, array):
        raise ValueError(f"{name} do not fit {dtype.__name__}: {array}")
    return checked(name, result, (count,), dtype)
