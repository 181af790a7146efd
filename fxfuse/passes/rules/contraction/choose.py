"""Plans each form of a product and keeps the fastest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from fxfuse.errors import MemoryBudgetError
from fxfuse.ir.index import Axis
from fxfuse.ir.terms import Number
from fxfuse.ir.values import Op
from fxfuse.kernels.contraction.op import accumulator_for, as_run, gradient_as_run, slicing_machine
from fxfuse.passes.algebra.as_written import cost_as_written, fuses_onward, network_of
from fxfuse.passes.algebra.expander import Expander
from fxfuse.passes.algebra.product import Product
from fxfuse.passes.algebra.readers import spared
from fxfuse.passes.rules.contraction.schemes import Added, Contracted, LookedUp, Scheme, WithStandIns
from fxfuse.passes.rules.contraction.variants import Indexed, Lookup, Spread, Variants
from fxfuse.planner.choice import Trade, are_close
from fxfuse.planner.cost import Cost, holding, loop_cost
from fxfuse.planner.design import require_budget
from fxfuse.planner.plan import ranked_plans
from fxfuse.planner.slicing import least_budget, slicing_for

Axes = tuple[Axis, ...]
_MOST_RIVALS = 4


class Chooser:
    """`output` is always in the order in which the result should lie in memory."""

    def __init__(self, expander: Expander) -> None:
        self.expander, self.site = expander, expander.site
        site = self.site
        self.fuses_onward = fuses_onward(site, site.value, site.flow.times[site.node].stop)
        # `force` serves tiny tests, which should see the plan that large sizes get.
        self.machine = (
            replace(site.machine, launch_seconds=0.0, tile=0) if site.options.force else site.machine
        )

    def best(self, variants: Variants, output: Axes, part_in: torch.dtype | None = None) -> Scheme:
        """For a part of the result, `part_in` is the narrowest dtype in which it may be computed."""
        budget, site = self.site.options.memory_budget, self.site
        try:
            other = self._other(variants.other, output, part_in) if variants.other else None
        except MemoryBudgetError:
            other = None
        if other and budget is not None and other.cost.scratch_bytes > budget:
            other = None
        gone = spared(site, other.ops) if other else []
        if other and site.options.force and set(gone) >= set(other.ops):
            return other
        if other and self._raises_the_peak(other.cost, gone):
            other = None
        plain = self._contracted(variants.product, output, part_in)
        if other is None:
            return plain
        more = cost_as_written(site, set(gone) - set(plain.ops))
        return other if other.cost.seconds < plain.cost.seconds + more.seconds else plain

    def _other(
        self, form: Variants | Spread | Lookup | Indexed, output: Axes, part_in: torch.dtype | None
    ) -> Scheme:
        if isinstance(form, Spread):
            return self.added(form, output, part_in)
        if isinstance(form, Lookup):
            return self._looked_up(form, output, part_in)
        if isinstance(form, Variants):
            return self.best(form, output, part_in)
        inner = self.best(form.inner, output, part_in)
        cost = sum((x.cost for x in form.stand_ins), Cost()) + inner.cost
        if inner.is_view:  # the stand-in is the result
            cost = replace(
                cost, temporary_bytes=0, scratch_bytes=cost.scratch_bytes - self._bytes(inner.axes)
            )
        return WithStandIns(inner.axes, cost, inner, form)

    def rivals(self, scheme: Scheme) -> list[Scheme]:
        """Other orders that may be faster than they seem."""
        if (
            not (self.site.times_close_calls and isinstance(scheme, Contracted))
            or self.site.options.memory_budget
        ):
            return []
        own, ops = scheme.plan, spared(self.site, scheme.ops)
        plans = [
            x for x in ranked_plans(own.network, self.machine) if x is not own and are_close(x.cost, own.cost)
        ]
        lean = [x for x in plans if not self._raises_the_peak(x.cost, ops)]
        return [replace(scheme, plan=x, cost=x.cost) for x in lean[:_MOST_RIVALS]]

    def added(self, spread: Spread, output: Axes, part_in: torch.dtype | None = None) -> Added:
        outer = part_in or self.expander.dtype
        dtype = torch.promote_types(spread.dtype, outer)
        terms = [self.best(each, output, dtype) for each in spread.terms]
        terms.sort(key=lambda term: (-self.site.count(term.axes), term.is_view))
        axes = tuple(axis for axis in output if any(axis in term.axes for term in terms))
        cost = (
            terms[0].cost if terms[0].axes == axes and dtype == outer else self._with_result(terms[0], dtype)
        )
        for term in terms[1:]:
            cost += self._with_result(term, dtype)
        read = sum(self._bytes(term.axes, dtype) for term in terms)
        if not self.machine.fuses:
            for _ in terms[1:]:
                cost += loop_cost(self.machine, read // len(terms[1:]), self._bytes(axes, dtype))
            if dtype != outer:
                wide = self._bytes(axes, dtype)
                cost += loop_cost(self.machine, wide, self._bytes(axes, outer)) + holding(wide)
        elif not (self.fuses_onward or part_in):
            cost += loop_cost(self.machine, read, self._bytes(axes, outer))
        return Added(axes, cost, tuple(terms), dtype, part_in and accumulator_for(part_in))

    def _raises_the_peak(self, cost: Cost, ops: Sequence[Op]) -> bool:
        """Most plans hold so little that the original need not be costed."""
        may_raise = Trade(Cost(), cost, self.machine).raises_the_peak
        return may_raise and Trade(cost_as_written(self.site, ops), cost, self.machine).raises_the_peak

    def _bytes(self, axes: Axes, dtype: torch.dtype | None = None) -> int:
        return self.site.count(axes) * (dtype or self.expander.dtype).itemsize

    def _with_result(self, scheme: Scheme, dtype: torch.dtype) -> Cost:
        is_stored = not (scheme.is_view or (self.machine.fuses and isinstance(scheme, Added)))
        cost, held = scheme.cost, self._bytes(scheme.axes, dtype) * is_stored
        return replace(
            cost, temporary_bytes=cost.temporary_bytes + held, scratch_bytes=cost.scratch_bytes + held
        )

    def _looked_up(self, lookup: Lookup, output: Axes, part_in: torch.dtype | None) -> LookedUp:
        row, rows, trains = lookup.picks.row_axes, lookup.picks.rows, self.site.needs_grad(self.site.value)
        at = max(place for place, axis in enumerate(output) if axis in rows.axes) + 1
        least = part_in or self.expander.dtype
        inner = self.best(lookup.inner, (*output[:at], *row, *output[at:]), least)
        axes = tuple(axis for axis in output if axis in inner.axes or axis in rows.axes)
        size = self._bytes(axes, least)
        gather = loop_cost(self.machine, size, 0 if self.fuses_onward else size).with_gradients(2 * trains)
        dtype = accumulator_for(least) if self.site.mode.grad else least
        masks = any(
            self.site.may_train(x.value)
            for product in inner.products
            for x in product.reads
            if x.value is not lookup.table.value
        )
        return LookedUp(axes, self._with_result(inner, least) + gather, inner, lookup, dtype, masks)

    def _contracted(self, product: Product, output: Axes, part_in: torch.dtype | None) -> Contracted:
        inverted = tuple(x for x in product.divisors if set(x.axes) & set(product.summed))
        operands = (*product.factors, *inverted)
        present = {axis for x in operands for axis in x.axes}
        for axis in (axis for axis in product.summed if axis not in present):
            count = Product(scale=axis.size) if isinstance(axis.size, int) else None
            product = product.times(count or Product(symbolic=((Number(axis.size), False),)))
        work, is_whole = self.expander.work_dtype(product), part_in is None
        work = torch.promote_types(work, part_in or work)
        is_one_step = is_whole and len(operands) == 2 and not (product.is_scaled or product.divisors)
        if work == torch.float16 and not is_one_step and (product.summed or product.is_scaled):
            work = torch.float32  # another order may overflow
        network, axis_of = network_of(self.site, operands, output, work)
        network = replace(network, is_scaled=product.is_scaled, fuses_onward=self.fuses_onward)
        plans = ranked_plans(network, self.machine)
        # A budget slices the fastest plan instead.
        lean = (
            x
            for x in plans
            if self.site.options.memory_budget or not self._raises_the_peak(x.cost, product.ops)
        )
        plan = next(lean, plans[0])
        axes = tuple(a for a in output if a in present or any(a in x.axes for x in product.divisors))
        cost, trains = plan.cost, self.site.needs_grad(self.site.value)
        if len(inverted) < len(product.divisors) and not self.fuses_onward:
            cost += loop_cost(self.machine, self._bytes(axes), self._bytes(axes)).with_gradients(trains)
            cost += holding(self._bytes(axes) * (trains and not self.machine.fuses))
        dtype = self.expander.dtype if is_whole and not product.divisors else work
        scheme = Contracted(axes, cost, product, inverted, plan, axis_of, dtype)
        budget = self.site.options.memory_budget
        if budget is None or not plan.steps:
            return scheme
        may_grow = self.site.sweep.is_guarded and not all(isinstance(axis.size, int) for axis in axis_of)
        converted = network.bytes(network.output) * (work != self.expander.dtype)
        fits = cost.scratch_bytes + converted <= budget and not (may_grow and cost.scratch_bytes)
        return scheme if fits else self._sliced(scheme, budget)

    def _sliced(self, scheme: Contracted, budget: int) -> Contracted:
        network = scheme.plan.network
        machine = slicing_machine(self.site.value.fake.device, self.site.options.target)
        network = replace(network, operands=(*network.operands, *[()] * network.is_scaled))
        networks = [as_run(network), *(gradient_as_run(network, place) for place in sorted(network.trained))]
        require_budget(budget, max(least_budget(each, machine) for each in networks), "this contraction")
        forward, *backward = (slicing_for(each, machine, budget) for each in networks)
        cost = sum((replace(each.cost, flops=0, temporary_bytes=0) for each in backward), forward.cost)
        plan = replace(forward.plan, network=network)
        return replace(scheme, cost=cost, plan=plan, budget=budget, blocks=forward.blocks)
