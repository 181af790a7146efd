"""The `longest` suite: the longest input whose forward pass fits in a given memory, before and after."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from benchmarks.case import EAGER, OURS, Case, Setting, named_sizes, stock_ways
from benchmarks.meter import Announce, is_out_of_memory, release_memory
from benchmarks.models import MODELS
from fxfuse.device.meters import peak_bytes

MEMORY = {"tiny": 4 * 2**20, "gpu": 8 * 2**30}  # a whole card would take minutes for each call
MOST_DOUBLINGS, HALVINGS = 10, 3
# A length is a multiple of the first number. The layers repeat after the second, and more hold no more.
STEPS = {"esmfold2_outer": (4, None), "longformer": (512, 1), "sam": (16, 2), "modernbert": (32, 3)}


def cases(setting: Setting) -> Iterator[Case]:
    if setting.size not in MEMORY:
        return
    ways = stock_ways(replace(setting, lower="eager"))  # Inductor would compile again for each length
    dtype = torch.bfloat16 if setting.on_gpu else torch.float32
    for name, (_, layers) in STEPS.items():
        builder = MODELS[name].builder
        sizes = named_sizes(builder, getattr(MODELS[name], setting.size)) | (
            {"layers": layers} if layers else {}
        )
        yield Case(
            "longest", name, False, builder, sizes, dtype, {each: ways[each] for each in (EAGER, OURS)}
        )


def search(fits: Callable[[int], bool], start: int, step: int) -> int | None:
    """The longest length found to fit: within an eighth of the true one, or `step`."""
    low, high = 0, start
    for _ in range(MOST_DOUBLINGS):
        if not fits(high):
            break
        low, high = high, 2 * high
    else:
        return low
    for _ in range(HALVINGS):
        middle = (low + high) // 2 // step * step
        if middle > low:
            low, high = (middle, high) if fits(middle) else (low, middle)
    return low or None


@contextlib.contextmanager
def _allocator_held_to(size: int, setting: Setting) -> Iterator[None]:
    """A length that is far too long then fails at once, and leaves the card to the other workers."""
    if not setting.on_gpu:
        yield
        return
    torch.cuda.set_per_process_memory_fraction(min(size / torch.cuda.mem_get_info()[1], 1.0))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def measure(case: Case, names: list[str], setting: Setting, announce: Announce) -> dict[str, Any]:
    memory = MEMORY[setting.size]

    @torch.no_grad()
    def fits(name: str, length: int) -> bool:
        announce(name)
        release_memory()
        try:
            subject = case.build(setting.device, length=length)
            contender = case.entrants[name].make(subject).eval()
            return peak_bytes(lambda: contender(*subject.args), torch.device(setting.device)) <= memory
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return False

    step, found = STEPS[case.name][0], {}
    with _allocator_held_to(2 * memory, setting):
        for name in names:
            found[name] = {"length": search(lambda length: fits(name, length), case.sizes["length"], step)}  # noqa: B023
    return {"memory_bytes": memory, "contenders": found}
