"""Divisors that may be zero, and that a rewrite would move past a sum.

`(scores / 0) @ v` adds infinities of both signs, which gives NaN. `(scores @ v) / 0` gives an infinity.
Neither is finite, but `nan_to_num`, `clamp` or `tanh` would make different numbers of them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fxfuse.ir.findings import Decline
from fxfuse.ir.terms import Element
from fxfuse.ir.values import Op, Value
from fxfuse.passes.algebra.product import Product
from fxfuse.passes.algebra.sources import TOTALS
from fxfuse.passes.edit.emitter import Labeled
from fxfuse.passes.lift.assembly import JOINS
from fxfuse.passes.lift.origins import is_move, values_behind
from fxfuse.passes.lift.pointwise import DIVIDES, MULTIPLIES, SCALINGS, SUMS
from fxfuse.passes.site import Site, describe

_NORMS = ("norm", "linalg_vector_norm", "linalg_norm")
_NEVER_NEGATIVE = (*_NORMS, "abs", "square", "var", "exp", "relu", "sigmoid", "softplus")
_KEEP_THE_SIGN = (*TOTALS, "add", "mul", "sqrt")
_PASS_INFINITIES_ON = frozenset(
    (*TOTALS, *SUMS, *SCALINGS, *JOINS, "copy", "where", "masked_fill", "dropout", "pad")
)
_EXPECT_INFINITIES = ("nan_to_num", "isnan", "isinf", "isposinf", "isneginf", "isfinite")
_MAKE_NAN_OF_THEM = ("layer_norm", "group_norm", "rms_norm")


@dataclass(frozen=True)
class Poles:
    """Each is a value and the time at which it is read. `factors` are those such as `1 / count`."""

    divisors: frozenset[tuple[Value, int]]
    factors: frozenset[tuple[Value, int]]

    def as_nan(self, element: Element, view: Labeled) -> Labeled:
        """So that the result is NaN there, as a sum of infinities of both signs is."""
        key, tensor = (element.value, element.time), view.tensor
        if key not in self.divisors | self.factors:
            return view
        return view._replace(
            tensor=tensor.where(tensor != 0 if key in self.divisors else tensor.isfinite(), math.nan)
        )


def moved_poles(site: Site, products: Iterable[Product], ops: Collection[Op]) -> Poles:
    """Declines if later code may tell an infinity from NaN. `ops` are all that the products stand for."""
    divisors, factors, ops = set(), set(), set(ops)
    for product in products:
        divisors |= {x for x in product.divisors if may_be_zero(x.value, x.time)}
        factors |= {x for x in product.factors if _may_be_infinite(x.value, x.time)}
        for number, divides in product.symbolic:
            if divides and site.facts.is_zero(number.value):
                raise Decline("the product is divided by zero")
    summed = [
        frozenset((x.value, x.time) for x in some if _is_summed(site, x, ops)) for some in (divisors, factors)
    ]
    # A divisor after the last sum stays there, but a factor may move into it.
    has_poles, scales = summed[0] or factors, any(op.name in MULTIPLIES and op.reads[1:] for op in ops)
    for op in _telling_ops(site) if has_poles or scales else ():
        if has_poles:
            raise Decline(
                f"a divisor that may be zero would move past a sum, which {describe(op)} could show: "
                "clamp the divisor, or divide after the product"
            )
        if op.name in _EXPECT_INFINITIES:
            raise Decline(
                f"a factor that may be infinite would move past a sum, which {describe(op)} could show"
            )
    return Poles(*summed)


def may_be_zero(value: Value, time: int) -> bool:
    """False for `x.clamp(min=1)`, `x.abs() + 1e-6` and the like."""
    *_, (made, op) = values_behind([value], time, lambda _, op: _keeps_zeros(op) and len(op.reads) == 1)
    if op is None or op.result is not made or len(op.reads) != 1 or value.dtype.is_complex:
        return True
    if op.name in ("clamp", "clip", "clamp_min") and op.args.get("max") is None:
        least = op["min"]
    elif (
        op.name == "add"
        and _is_number(op["alpha"])
        and op["alpha"] > 0
        and _never_negative(op.first, op.time)
    ):
        least = op["other"]
    else:
        return True
    return not (_is_number(least) and all(torch.tensor(least).to(x.dtype) > 0 for x in (made, value)))


def _is_number(argument: Any) -> bool:
    return isinstance(argument, (int, float))


def _keeps_zeros(op: Op) -> bool:
    return is_move(op) or (op.name == "sqrt" and not op.written)


def _squares(op: Op) -> bool:
    is_power = op.name == "pow" and _is_number(op["exponent"]) and op["exponent"] == 2
    return is_power or (op.name == "mul" and op["other"] is op.first)


def _never_negative(value: Value, time: int) -> bool:
    def is_known(value: Value, op: Op | None) -> bool:
        return value.dtype == torch.bool or bool(
            op and (op.name in _NEVER_NEGATIVE or _squares(op)) and op.result is value
        )

    def passes(value: Value, op: Op) -> bool:
        numbers = [
            op.args[name]
            for name in ("other", "alpha", "beta")
            if not isinstance(op.args.get(name, value), Value)
        ]
        keeps_the_sign = op.name in _KEEP_THE_SIGN and all(_is_number(x) and x >= 0 for x in numbers)
        return not is_known(value, op) and (is_move(op) or keeps_the_sign)

    return all(is_known(x, op) or (op and passes(x, op)) for x, op in values_behind([value], time, passes))


def _may_be_infinite(value: Value, time: int) -> bool:
    def passes(_: Value, op: Op) -> bool:
        return is_move(op) or (op.name == "mul" and len(op.reads) == 1)

    *_, (_, op) = values_behind([value], time, passes)
    if op is None or len(op.reads) != 1:
        return False
    if not op.name:  # under autocast, `1 / count` is not looked into
        return (
            op.node.target is operator.truediv
            and not isinstance(op.node.args[0], Node)
            and may_be_zero(op.reads[0], op.time)
        )
    is_inverse = op.name in ("reciprocal", "rsqrt") or (
        op.name == "pow" and _is_number(op["exponent"]) and op["exponent"] < 0
    )
    return is_inverse and may_be_zero(op.first, op.time)


def _is_summed(site: Site, element: Element, ops: set[Op]) -> bool:
    """Whether the op that reads the element leads on to a sum among the ops."""
    op: Op | None = site.flow.ops[element.time]
    while op := op and next((x for x in op.result.storage.uses() if x in ops and x.time > op.time), None):
        if op.name in TOTALS:
            return True
    return False


def _telling_ops(site: Site) -> Iterator[Op]:
    """The later ops that may make a finite number of an infinity in the site's value, or of NaN."""
    pending, seen = [site.value.storage], {site.value.storage}
    start = site.flow.times[site.node].stop
    while pending:
        storage = pending.pop()
        for op in storage.uses():
            if op.time < start or not op.name or op.name in _MAKE_NAN_OF_THEM:
                continue
            is_divisor = (
                op.name in DIVIDES and isinstance(op["other"], Value) and op["other"].storage is storage
            )
            if is_divisor or not (is_move(op) or op.name in _PASS_INFINITIES_ON):
                yield op
            elif op.result.storage not in seen:
                seen.add(op.result.storage)
                pending.append(op.result.storage)
