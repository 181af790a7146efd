"""Counts, bytes, FLOPs and seconds as people read them."""

from __future__ import annotations

from collections.abc import Sequence

MIB = 2**20


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def in_bytes(count: float) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


def in_flops(count: float) -> str:
    return _scaled(count, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"))


def in_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, ("us", "ms", "s"))


def _scaled(count: float, base: int, units: Sequence[str]) -> str:
    if count >= base and len(units) > 1:
        return _scaled(count / base, base, units[1:])
    return f"{count:.3g} {units[0]}" if count < 100 else f"{count:.0f} {units[0]}"
