"""The inputs of random programs. A maker takes a shape and a `Draw`, and gives a tensor."""

import math
from dataclasses import dataclass

import torch

FLAVOURS = ("centred", "offset", "mixed scales", "zeros")


@dataclass
class Draw:
    """One call's data. `scalar` is the number that the program is given as `s`."""

    flavour: str
    generator: torch.Generator
    scalar: float = 0.5

    def normal(self, shape):
        return torch.randn(shape, dtype=torch.float64, generator=self.generator)

    def uniform(self, shape):
        return torch.rand(shape, dtype=torch.float64, generator=self.generator)


def values(shape, draw):
    x, rows = draw.normal(shape), [*shape[:-1], 1][: len(shape)]
    if draw.flavour == "offset":
        return x + 1000 * (draw.uniform([]) < 0.6)
    if draw.flavour == "mixed scales":
        return x * 10 ** (draw.uniform([]) * 4 - 2) * 10 ** (draw.uniform(rows) * 2 - 1)
    if draw.flavour == "zeros":
        return x * (draw.uniform(shape) < 0.8) * (draw.uniform(rows) < 0.8)
    return x


def moderate(shape, draw):
    """For queries and keys, since a softmax of huge scores keeps none of their digits."""
    return values(shape, draw) if draw.flavour == "zeros" else draw.normal(shape)


def points(shape, draw):
    """All lie in one cluster, so their differences are small."""
    return draw.normal(shape) + 1000 * (draw.flavour == "offset")


def times(shape, draw):
    return 10_000 + draw.normal(shape)


def shares(shape, draw):
    """Each column sums to one."""
    return draw.normal(shape).softmax(0)


def positive(shape, draw):
    return values(shape, draw).abs() + 0.5


def counts(shape, draw):
    return (draw.uniform(shape) * 3).floor()


def booleans(shape, draw):
    """Some rows end in a run of false, as padding does."""
    lengths = draw.uniform([*shape[:-1], 1]) * 1.5 * shape[-1]
    return (draw.uniform(shape) < 0.85) & (torch.arange(shape[-1]) < lengths)


def hiding(shape, draw):
    """A bias in which some entries are -inf."""
    return draw.normal(shape).masked_fill(~booleans(shape, draw), -math.inf)


def ignored(shape, draw):
    """NaN where the scalar, as `beta`, says that it is not read."""
    return values(shape, draw) if draw.scalar else torch.full(shape, math.nan, dtype=torch.float64)


def with_zero_rows(maker, *rows):
    """Rows count along the last dim but one."""

    def make(shape, draw):
        x = maker(shape, draw)
        x[..., list(rows), :] = 0
        return x

    return make


def integers(least, stop):
    return lambda shape, draw: torch.randint(least, stop, shape, generator=draw.generator)
