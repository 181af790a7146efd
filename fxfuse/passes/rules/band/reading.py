"""Reads a tensor as cases, each a constant or a product of two operands."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch

from fxfuse.ir.conditions import Conditions
from fxfuse.ir.index import Index, axes_in, bind
from fxfuse.ir.sizes import product
from fxfuse.ir.terms import Gathered, Pointwise, Reduce, Term, is_sum, with_elements
from fxfuse.ir.values import Op
from fxfuse.kernels.dtypes import holds
from fxfuse.passes.algebra.paths import Path, paths_of
from fxfuse.passes.algebra.steps import Steps, cast_to, folded
from fxfuse.passes.lift.origins import producer
from fxfuse.passes.lift.reader import Reader
from fxfuse.passes.prove.prover import never

# The value off the band. None stands for the pointwise steps applied to 0, as in `exp(0) = 1`, where they
# read a tensor or a symbol and so give it only at run time.
Fill = float | None


@dataclass(frozen=True)
class Case:
    """Where the conditions hold, the tensor is a sum of products of two factors, each given by its paths."""

    conditions: Conditions
    factors: tuple[list[Path], list[Path]]


@dataclass
class Reading:
    """A tensor case by case, such as one case for each piece of a `cat`.

    Every product is summed over `loops` in `dtype`, and then goes through the same pointwise `steps`.
    """

    reader: Reader
    products: list[Case] = field(default_factory=list)
    constants: list[tuple[Conditions, Fill]] = field(default_factory=list)
    loops: tuple[Index, ...] = ()
    dtype: torch.dtype = torch.float32
    steps: Steps = ()
    totals: list[Op] = field(default_factory=list)
    gather: Gathered | None = None  # one whose indices are data, which the report then mentions

    def add_totals(self, term: Term) -> bool:
        """Whether each case of the term is a constant or a sum of products, all alike."""
        return all(self._add_case(path) or self._is_never_taken(path) for path in paths_of(self.reader, term))

    def _add_case(self, path: Path) -> bool:
        total = path.end
        if not is_sum(total):
            if (number := path.constant(self.reader)) is not None:
                self.constants.append((path.conditions, number))
            return number is not None
        loops = tuple(loop for loop in total.loops if loop.axes)
        if not self.totals:
            self.loops = loops
        if list(map(_size, loops)) != list(map(_size, self.loops)):
            return False
        stop = path.trail[-1]
        self.totals += filter(None, [producer(stop.element.value, stop.element.time)])
        outer = path.until(stop).steps
        inner = path.steps[: len(path.steps) - len(outer)]
        shared = bind(loops, self.loops) if loops is not self.loops else {}
        body = with_elements(total.body, lambda x: x.substitute(shared)) if shared else total.body
        return self.add_summand(replace(total, body=body), path.conditions, inner, outer)

    def add_summand(self, total: Reduce, given: Conditions, inner: Steps = (), outer: Steps = ()) -> bool:
        """`inner` are the summing op's own steps, such as a mean's division, which precede its rounding."""
        for path in [Path(total.body)] if total.is_matmul else paths_of(self.reader, total.body):
            body, conditions = path.end, given + path.conditions
            if path.constant(self.reader) == 0:
                self.constants.append((conditions, folded(0, inner + outer)))
                continue
            factors = body.operands if isinstance(body, Pointwise) and body.name == "mul" else ()
            if not (isinstance(body, Pointwise) and len(factors) == 2 and _is_linear(path.steps, body.dtype)):
                if self._is_never_taken(replace(path, conditions=conditions)):
                    continue
                return False
            dtype, scalings = torch.promote_types(body.dtype, total.dtype), path.steps + inner
            if scalings and dtype == torch.float16:  # the sum may overflow before it is scaled
                dtype = torch.float32
            steps = tuple(replace(step, dtype=dtype) for step in scalings if step.name != "cast")
            steps += (cast_to(total.dtype),) * (dtype != total.dtype) + outer
            if self.products and (dtype, steps) != (self.dtype, self.steps):
                return False
            self.dtype, self.steps = dtype, steps
            first, second = (paths_of(self.reader, factor) for factor in factors)
            self.products.append(Case(conditions, (first, second)))
        return True

    def _is_never_taken(self, path: Path) -> bool:
        if isinstance(path.end, Gathered):
            self.gather = path.end
        return never(self.reader.facts, *reversed(path.conditions))


def _size(loop: Index) -> object:
    return product(axis.size for axis in axes_in([loop]))


def _is_linear(steps: Steps, dtype: torch.dtype) -> bool:
    return all(step.is_linear and holds(step.dtype, dtype) for step in steps)
