"""Tensors as payloads: a small header and the raw elements. No pickle.

In order: u8(1); torch's name for the dtype, padded with zeros to 23 bytes; u64 of the number of
dimensions; u64 of each; zeros up to a multiple of 16 bytes; the elements, little-endian in C order.
"""

import math
import struct
import sys

import torch

from kvseal.core.errors import ConfigError
from kvseal.store.buffers import allocate

VERSION = 1
# The version, the dtype's name and the number of dimensions. Each dimension follows.
HEAD = struct.Struct(">B23sQ")
ALIGNMENT = 16
DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name)
    for name in (
        *("float64", "float32", "float16", "bfloat16"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
        *("int64", "int32", "int16", "int8", "uint8", "bool"),
    )
    if hasattr(torch, name)
}


def packed_size(tensor: torch.Tensor) -> int:
    if not isinstance(tensor, torch.Tensor):
        raise ConfigError(f"a tensor is needed, not {type(tensor).__name__}")
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise ConfigError(f"a tensor of {name} cannot be stored; use one of {', '.join(DTYPES)}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise ConfigError("only a dense tensor that holds data can be stored")
    if sys.byteorder != "little":
        raise ConfigError("tensors can be stored only on a little-endian machine")
    return _start(tensor.dim()) + tensor.nbytes


def pack(tensor: torch.Tensor) -> memoryview:
    """One copy gathers the elements, from any strides and any device."""
    payload = allocate(packed_size(tensor))
    name = str(tensor.dtype).removeprefix("torch.")
    head = HEAD.pack(VERSION, name.encode(), tensor.dim())
    head += struct.pack(f">{tensor.dim()}Q", *tensor.shape)
    payload[: len(head)] = head
    _elements(payload, tensor.dtype, tuple(tensor.shape)).copy_(tensor.detach())
    return payload


def unpack(payload: memoryview) -> torch.Tensor | None:
    """A tensor over the payload's own memory, or None if this release or this torch has none."""
    try:
        version, name, dimensions = HEAD.unpack_from(payload)
        dtype = DTYPES[name.rstrip(b"\0").decode()]
        shape = struct.unpack_from(f">{dimensions}Q", payload, HEAD.size)
    except (struct.error, KeyError, UnicodeError):
        return None
    if version != VERSION or len(payload) != _start(dimensions) + math.prod(shape) * dtype.itemsize:
        return None
    return _elements(payload, dtype, shape)


def _start(dimensions: int) -> int:
    return math.ceil((HEAD.size + 8 * dimensions) / ALIGNMENT) * ALIGNMENT


def _elements(payload: memoryview, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(payload, dtype=dtype, offset=_start(len(shape))).view(shape)
