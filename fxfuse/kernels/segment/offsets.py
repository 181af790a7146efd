"""Turns lengths or offsets into offsets that are known to partition an axis."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fxfuse.device.meters import is_capturing
from fxfuse.internals.assertions import assert_on_device
from fxfuse.kernels.registry import custom_op

ONE_PROGRAM_SEGMENTS = 4096  # up to here, one launch both sums and checks the lengths


class PartitionError(ValueError, RuntimeError):
    """Also a RuntimeError, which is what a rewritten model raised for the same lengths in eager."""


def copy_to_numpy(x: Tensor) -> np.ndarray:
    """A storage that NumPy has viewed can never be resized again, which FSDP does to parameters."""
    return x.to("cpu", copy=True).numpy()


def checked_offsets(
    bounds: Tensor, are_lengths: bool, size: int, device: torch.device, triton: bool
) -> Tensor:
    """Contiguous int64 offsets on `device`, which rise from 0 to `size`."""
    if device.type == "cpu":
        return torch.from_numpy(_checked_on_host(copy_to_numpy(bounds), are_lengths, size))
    return checked_on_device(bounds.to(device), are_lengths, size, triton)


@custom_op("segment_offsets")
def _host_offsets(bounds: Tensor, are_lengths: bool, size: int) -> Tensor:
    return checked_offsets(bounds, are_lengths, size, bounds.device, triton=False).clone()


@_host_offsets.register_fake
def _empty_offsets(bounds: Tensor, are_lengths: bool, size: int) -> Tensor:
    return bounds.new_empty(bounds.shape[0] + int(are_lengths), dtype=torch.int64)


def uploaded_offsets(bounds: Tensor, are_lengths: bool, size: int, device: torch.device) -> Tensor:
    """From lengths or offsets on the host, where a fault in them can still be raised.

    Inductor must see the copy to keep it out of a CUDA graph, so it is made here and not inside an op.
    """
    offsets = _host_offsets(bounds, are_lengths, size)
    if torch.compiler.is_compiling() or not is_capturing(device):
        return offsets.to(device)
    # A graph would read the host's memory again at each replay, but keeps its launches' arguments.
    return torch.stack(
        [torch.full((), offset, dtype=torch.int64, device=device) for offset in offsets.tolist()]
    )


def checked_on_device(bounds: Tensor, are_lengths: bool, size: int, triton: bool) -> Tensor:
    count = len(bounds) if are_lengths else len(bounds) - 1
    if triton and 0 < count <= ONE_PROGRAM_SEGMENTS:
        from fxfuse.kernels.segment import triton_path

        offsets, valid = triton_path.offsets_and_validity(
            bounds, are_lengths, count, size, ONE_PROGRAM_SEGMENTS
        )
    else:
        offsets = F.pad(bounds.cumsum(0), (1, 0)) if are_lengths else bounds.long().contiguous()
        in_order = (offsets[:-1] <= offsets[1:]).all()  # a sum that overflows falls too
        valid = in_order & (offsets[0] == 0) & (offsets[-1] == size)
    assert_on_device(valid, "segment_mul: the segments must be in order and cover the packed axis exactly")
    return offsets


def _checked_on_host(bounds: np.ndarray, are_lengths: bool, size: int) -> np.ndarray:
    if are_lengths:
        offsets = np.zeros(len(bounds) + 1, np.int64)
        np.cumsum(bounds, dtype=np.int64, out=offsets[1:])
    else:
        offsets = bounds.astype(np.int64)
    if offsets[0] != 0 or offsets[-1] != size or (offsets[:-1] > offsets[1:]).any():
        fault = _fault_in_lengths if are_lengths else _fault_in_offsets
        raise PartitionError(f"segment_mul: {fault(bounds.tolist(), size)}")
    return offsets


def _fault_in_lengths(lengths: list[int], size: int) -> str:
    for index, length in enumerate(lengths):
        if length < 0:
            return f"lengths must not be negative, but lengths[{index}] is {length}"
    return f"lengths sum to {sum(lengths)}, but the packed axis has size {size}"


def _fault_in_offsets(offsets: list[int], size: int) -> str:
    for index, (start, stop) in enumerate(zip(offsets, offsets[1:])):
        if start > stop:
            return f"offsets are out of order: offsets[{index}] is {start} and offsets[{index + 1}] is {stop}"
    return f"offsets must run from 0 to the packed axis's size {size}, not from {offsets[0]} to {offsets[-1]}"
