"""Orders worth costing. An order lists pairs of tensors; each result takes the next free number."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import opt_einsum
from opt_einsum import paths

from fxfuse.planner.network import Network

Order = tuple[tuple[int, int], ...]
_MOST_TO_LIST, _MOST_TO_SEARCH = 4, 8  # operands


def candidate_orders(network: Network) -> list[Order]:
    count = len(network.operands)
    if count <= _MOST_TO_LIST:
        return list(_all_orders(tuple(range(count)), count))
    searches: list[Callable[..., Any]] = [paths.greedy]
    if count <= _MOST_TO_SEARCH:
        searches += [paths.DynamicProgramming(goal, search_outer=True) for goal in ("flops", "write", "size")]
    sweeps = [_in_pairs([tuple(range(count))[::direction]], count) for direction in (1, -1)]
    return list(dict.fromkeys([*sweeps, *(_searched(network, search) for search in searches)]))


def _all_orders(tensors: tuple[int, ...], free: int) -> Iterator[Order]:
    if len(tensors) == 1:
        yield ()
    for pair in itertools.combinations(tensors, 2):
        rest = (*(tensor for tensor in tensors if tensor not in pair), free)
        yield from ((pair, *order) for order in _all_orders(rest, free + 1))


def _searched(network: Network, search: Callable[..., Any]) -> Order:
    sizes = {opt_einsum.get_symbol(label): size for label, size in enumerate(network.sizes)}
    *inputs, output = (frozenset(map(opt_einsum.get_symbol, x)) for x in (*network.operands, network.output))
    return _in_pairs(paths.linear_to_ssa(search(inputs, output, sizes)), len(inputs))


def _in_pairs(groups: Any, count: int) -> Order:
    """opt_einsum's steps may have one tensor, or more than two."""
    numbers, pairs = list(range(count)), list[tuple[int, int]]()
    for first, *rest in groups:
        number = numbers[first]
        for other in rest:
            pairs.append((number, numbers[other]))
            number = count + len(pairs) - 1
        numbers.append(number)
    return tuple(pairs)
