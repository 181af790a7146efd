"""Prepares the memory that an op writes to."""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys

from torch import Tensor

FRESHLY_MAPPED_BYTES = 32 * 2**20  # malloc recycles smaller blocks, whose pages are already in place


def with_huge_pages(empty: Tensor) -> Tensor:
    """Asks Linux for 2 MiB pages, as NumPy does: faulting in a small one takes longer than filling it."""
    if sys.platform == "linux" and empty.is_cpu and empty.nbytes >= FRESHLY_MAPPED_BYTES:
        skipped = -empty.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(empty.data_ptr() + skipped), ctypes.c_size_t(empty.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return empty


@functools.cache
def keep_freed_blocks() -> None:
    """Lets each turn of a loop reuse the pages of the last one, for up to 64 MiB.

    glibc keeps twice as much free memory as the largest block below 32 MiB that it has unmapped so far.
    """
    bytes(FRESHLY_MAPPED_BYTES - 2**16)  # mapped and unmapped, but never touched


def apart_from(written: Tensor, read: Tensor) -> Tensor:
    """`read`, or a copy of it if a write in place could change it."""
    return read.clone() if read.untyped_storage().data_ptr() == written.untyped_storage().data_ptr() else read
