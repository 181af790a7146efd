"""Ways to compute a product: each knows its cost and writes its code."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import partial

import torch

from fxfuse.ir.index import Axis
from fxfuse.ir.terms import Element
from fxfuse.ir.values import Op
from fxfuse.kernels.contraction.op import accumulator_for, sliced_contraction
from fxfuse.kernels.contraction.steps import run_plan
from fxfuse.passes.algebra.product import Product
from fxfuse.passes.edit.emitter import Emitter, Labeled
from fxfuse.passes.rules.contraction.variants import Indexed, Lookup
from fxfuse.planner.cost import Cost
from fxfuse.planner.plan import Plan

_MOST_OPERANDS_TO_SPELL = 6


def _is_untracked(*tensors: torch.Tensor) -> bool:
    """For a write in place, autograd would make copies of the whole result."""
    return not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))


@dataclass(frozen=True)
class Contracted:
    """The network's operands are the factors, then the reciprocals of the divisors that are summed over."""

    axes: tuple[Axis, ...]
    cost: Cost
    product: Product
    inverted: tuple[Element, ...]
    plan: Plan
    axis_of: list[Axis]
    dtype: torch.dtype  # of the result, where it is sliced
    budget: int | None = None  # given if it runs in blocks
    blocks: int = 1

    @property
    def ops(self) -> tuple[Op, ...]:
        return self.product.ops

    @property
    def contractions(self) -> tuple[Contracted, ...]:
        return (self,)

    @property
    def products(self) -> tuple[Product, ...]:
        """Between them they read all that it reads."""
        return (self.product,)

    @property
    def is_view(self) -> bool:
        return not (self.plan.steps or self.product.is_scaled or self.product.divisors)

    def describe(self) -> str:
        network, steps = self.plan.network, self.plan.steps
        if len(network.operands) > _MOST_OPERANDS_TO_SPELL:
            text = f"{len(network.operands)} tensors in {len(steps)} steps"
        else:
            text = self.plan.formula()
        return text if self.budget is None else f"{text} in {self.blocks} block{'s' * (self.blocks > 1)}"

    def build(self, emit: Emitter) -> Labeled:
        network, product = self.plan.network, self.product
        views = [emit.view(factor) for factor in product.factors]
        views += [
            Labeled(x.to(network.dtype).tensor.reciprocal(), x.axes) for x in map(emit.view, self.inverted)
        ]
        operands = [
            x.aligned([self.axis_of[n] for n in labels]) for x, labels in zip(views, network.operands)
        ]
        scale = partial(product.scaled, emit) if product.is_scaled else None
        if self.budget is None:
            tensor = run_plan(self.plan, operands, scale)
        else:
            wide = accumulator_for(network.dtype)
            operands += [scale(max(operands, key=lambda x: x.ndim).new_ones([], dtype=wide))] if scale else []
            tensor = sliced_contraction(network, operands, self.dtype, self.budget)
        result = Labeled(tensor, tuple(self.axis_of[label] for label in network.output))
        tensor, is_own = result.aligned(self.axes), bool(self.plan.steps) and result.axes == self.axes
        for divisor in (x for x in product.divisors if x not in self.inverted):
            by = emit.view(divisor).aligned(self.axes)
            tensor = tensor.div_(by) if is_own and _is_untracked(tensor, by) else tensor / by
        return Labeled(tensor, self.axes)


@dataclass(frozen=True)
class Added:
    axes: tuple[Axis, ...]
    cost: Cost
    terms: tuple[Scheme, ...]  # the largest first
    dtype: torch.dtype  # of the terms, at the least
    rounded_to: torch.dtype | None  # if it is part of another sum

    is_view = False

    @property
    def ops(self) -> tuple[Op, ...]:
        """Those that it stands for. One term may open a tensor that another reads whole, and that stays."""
        ops = dict.fromkeys(op for term in self.terms for op in term.ops)
        needed = [x.value for product in self.products for x in product.reads]
        while needed:
            if (op := needed.pop().op) and op in ops:
                del ops[op]
                needed += op.reads
        return tuple(ops)

    @property
    def contractions(self) -> tuple[Contracted, ...]:
        return tuple(each for term in self.terms for each in term.contractions)

    @property
    def products(self) -> tuple[Product, ...]:
        return tuple(each for term in self.terms for each in term.products)

    def describe(self) -> str:
        return " + ".join(f"[{term.describe()}]" for term in self.terms)

    def build(self, emit: Emitter) -> Labeled:
        readers = Counter(x.value for product in self.products for x in product.reads)
        emit = emit.widened({value for value, count in readers.items() if count > 1}, self.dtype)
        total = self.terms[0].build(emit).aligned(self.axes)
        is_own = self.terms[0].axes == self.axes and not self.terms[0].is_view
        for term in self.terms[1:]:
            part = term.build(emit).aligned(self.axes)
            total = total.add_(part) if is_own and _is_untracked(total, part) else total + part
        is_wider = self.rounded_to and total.dtype.itemsize > self.rounded_to.itemsize
        return Labeled(total.to(self.rounded_to) if is_wider else total, self.axes)


@dataclass(frozen=True)
class _AroundAnother:
    axes: tuple[Axis, ...]
    cost: Cost
    inner: Scheme

    is_view = False

    @property
    def ops(self) -> tuple[Op, ...]:
        return self.inner.ops

    @property
    def contractions(self) -> tuple[Contracted, ...]:
        return self.inner.contractions

    @property
    def products(self) -> tuple[Product, ...]:
        return self.inner.products


@dataclass(frozen=True)
class LookedUp(_AroundAnother):
    lookup: Lookup
    dtype: torch.dtype  # in which the gradient adds up each row's uses
    masks_unused_rows: bool

    def describe(self) -> str:
        return f"{self.inner.describe()} for each row of the table, then the lookup"

    def build(self, emit: Emitter) -> Labeled:
        picks, for_inner = self.lookup.picks, emit
        if self.masks_unused_rows:
            for_inner = emit.amended(picks.without_unused_rows(emit, self.lookup.table))
        return picks.gathered(emit, self.inner.build(for_inner).to(self.dtype), self.axes)


@dataclass(frozen=True)
class WithStandIns(_AroundAnother):
    indexed: Indexed

    @property
    def products(self) -> tuple[Product, ...]:
        return *self.inner.products, *(Product(x.sources) for x in self.indexed.stand_ins)

    def describe(self) -> str:
        first = "a sum for each index" if self.indexed.stand_ins[0].summed else "a lookup"
        return first if self.inner.is_view else f"{first}, then {self.inner.describe()}"

    def build(self, emit: Emitter) -> Labeled:
        stand_ins, table = self.indexed.stand_ins, self.indexed.table
        emit = emit.given({each.factor.value: each.build(emit) for each in stand_ins})
        if table:
            emit = emit.amended(stand_ins[0].picks.without_unused_rows(emit, table))
        return self.inner.build(emit)


Scheme = Contracted | Added | LookedUp | WithStandIns
