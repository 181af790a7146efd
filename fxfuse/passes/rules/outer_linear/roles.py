"""Tells which factor and which axis of a product plays which part in `outer_linear`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from fxfuse.ir.index import Axis
from fxfuse.ir.terms import Element
from fxfuse.passes.algebra.product import Product

# The op's operands by the roles of their dims. `between` comes before the bias, and `after` after it.
DIMS = {"a": "nimc", "b": "njme", "weight": "zce", "between": "nij", "bias": "z", "after": "nijz"}


@dataclass(frozen=True)
class Roles:
    """Each operand is a product that sums nothing. `n` is the batch."""

    groups: dict[str, tuple[Axis, ...]]
    operands: dict[str, Product]

    def axes(self, role: str) -> tuple[Axis, ...]:
        return tuple(leaf for axis in self.groups[role] for leaf in axis.leaves())

    @property
    def is_full(self) -> bool:
        """Whether each of the outer product's four dims has an axis. A chunk of one row lacks one."""
        return all(self.groups[role] for role in "ijce")

    def mirrored(self) -> Roles:
        groups = {role: self.groups[other] for role, other in zip("nijmcez", "njimecz")}
        return Roles(groups, {**self.operands, "a": self.operands["b"], "b": self.operands["a"]})

    def with_operands(self, **operands: Product) -> Roles:
        return replace(self, operands={**self.operands, **operands})


def roles_of(product: Product, weights: Sequence[Element]) -> Roles | None:
    """With the first of these factors that can be the weight."""
    return next(filter(None, (_with_weight(product, weight) for weight in weights)), None)


def _with_weight(product: Product, weight: Element) -> Roles | None:
    summed, own = set(product.summed), set(weight.axes)
    channels = summed & own
    others = [x for x in product.factors if not set(x.axes) <= own]
    others.sort(key=lambda x: (not channels & set(x.axes), not summed & set(x.axes), -len(x.axes)))
    if len(others) < 2:
        return None
    a, b = others[0].axes, others[1].axes
    groups = {
        "n": tuple(x for x in a if x in b and x not in summed),
        "i": tuple(x for x in a if x not in b and x not in summed),
        "j": tuple(x for x in b if x not in a and x not in summed),
        "m": tuple(x for x in a if x in b and x in summed - own),
        "c": tuple(x for x in weight.axes if x in channels and x in a and x not in b),
        "e": tuple(x for x in weight.axes if x in channels and x in b and x not in a),
        "z": tuple(x for x in weight.axes if x not in summed),
    }
    if summed != {*groups["m"], *groups["c"], *groups["e"]} or set(groups["z"]) & {*a, *b}:
        return None
    operands = {"a": Product((others[0],)), "b": Product((others[1],)), "weight": Product((weight,))}
    operands["between"] = Product(scale=product.scale, symbolic=product.symbolic)
    extra = list(product.factors)
    for main in (weight, *others[:2]):
        extra.remove(main)
    # A divisor is free in the op's epilogue, and a factor is cheapest on a small operand.
    parts = [(Product((x,)), x, ("a", "b", "weight", "between")) for x in extra]
    parts += [(Product(divisors=(x,)), x, ("between", "a", "b", "weight")) for x in product.divisors]
    for part, element, names in parts:
        name = next((name for name in names if spans(groups, name, element.axes)), None)
        if name is None:
            return None
        operands[name] = operands[name].times(part)
    return Roles(groups, operands)


def spans(groups: dict[str, tuple[Axis, ...]], name: str, axes: Collection[Axis]) -> bool:
    return set(axes) <= {axis for role in DIMS[name] for axis in groups[role]}
