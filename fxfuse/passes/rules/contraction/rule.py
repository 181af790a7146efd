"""Merges the products that lead to a value, and plans them anew."""

from __future__ import annotations

from dataclasses import replace
from itertools import dropwhile

import torch

from fxfuse.errors import MemoryBudgetError
from fxfuse.ir.findings import Decline
from fxfuse.ir.terms import Element
from fxfuse.ir.values import Op
from fxfuse.passes.algebra.as_written import (
    copies_a_broadcast,
    cost_as_written,
    is_unplanned_einsum,
    memory_order_of,
)
from fxfuse.passes.algebra.expander import PRODUCTS, Expander
from fxfuse.passes.algebra.poles import moved_poles
from fxfuse.passes.algebra.product import Product
from fxfuse.passes.algebra.readers import spared
from fxfuse.passes.algebra.sources import (
    TOTALS,
    Source,
    is_far_larger_than_its_parts,
    scales_a_total,
    source_of_value,
    sources_of,
)
from fxfuse.passes.edit.emitter import Emitter, Labeled
from fxfuse.passes.lift.assembly import GATHERS
from fxfuse.passes.lift.pointwise import CASTS
from fxfuse.passes.lift.products import MATMULS
from fxfuse.passes.lift.views import BROADCASTS, PERMUTES, RESHAPES, SLICES
from fxfuse.passes.rules.contraction.choose import Chooser
from fxfuse.passes.rules.contraction.index_maps import may_be_index_map
from fxfuse.passes.rules.contraction.schemes import Scheme
from fxfuse.passes.rules.contraction.variants import OPENABLE, Spread, Variants, products_in, variants_of
from fxfuse.passes.site import Proposal, Site
from fxfuse.planner.blocks import block_bytes
from fxfuse.planner.choice import Trade
from fxfuse.planner.cost import Cost

_ROOTS = PRODUCTS | {*SLICES, "diag"}
_MOST_FACTORS_TO_RETRY = 8


def contraction(site: Site) -> Proposal | None:
    if not _is_candidate(site) or not site.can_replace():
        return None
    root, expander = site.root(), Expander(site)
    terms = _terms(expander, root)
    if not terms or (not terms[0].other and _is_lone(terms[0].product)):
        return None
    chooser, output = Chooser(expander), memory_order_of(site, root)
    try:
        scheme = (
            chooser.added(Spread(terms, root.dtype), output) if terms[1:] else chooser.best(terms[0], output)
        )
    except MemoryBudgetError:
        if cost_as_written(site, terms[0].product.ops).scratch_bytes > (site.options.memory_budget or 0):
            raise
        return None
    is_as_written = scheme.products[0] is terms[0].product
    if is_as_written and _is_lone(terms[0].product):
        return None
    ops, is_idle = spared(site, scheme.ops), is_as_written and scheme.is_view
    before, after = cost_as_written(site, ops), scheme.cost
    # torch.compile would have given such an einsum a good order, which this must not fall behind.
    trade = Trade(before, after, site.machine)
    is_owed = any(is_unplanned_einsum(site, op) for op in ops) and after.seconds < before.seconds
    total = max((op for op in ops if op.name in TOTALS), key=lambda op: op.time, default=None)
    if not is_owed and _is_better_streamed(site, ops, before, after):
        site.sweep.considered.update(ops)
        return None
    # What stays for other readers goes too if they do the same, so any gain in time is enough.
    leads_on = len(ops) < len(set(scheme.ops)) and after.seconds < before.seconds
    whole = Trade(cost_as_written(site, scheme.ops), after, site.machine) if leads_on else None
    pays = (whole and whole.pays(site.options.prefer)) or site.gains(before, after)
    if is_idle or not (is_owed or pays):
        _pass_over(site, terms[0].product, before, after)
        if trade.is_worth_telling and not is_idle:
            raise Decline(trade.why_declined(), total)
        return None
    poles = moved_poles(site, scheme.products, scheme.ops)

    def proposed(scheme: Scheme) -> Proposal:
        def build(emit: Emitter) -> Labeled:
            tensor, axes = scheme.build(emit.amended(poles.as_nan))
            return Labeled(tensor.clone() if scheme.is_view else tensor, axes).to(root.dtype)  # as `eye @ x`

        plans = tuple(each.plan for each in scheme.contractions)
        return Proposal(
            root, build, _summary(scheme.ops), scheme.describe(), before, scheme.cost, total, plans=plans
        )

    return replace(proposed(scheme), rivals=tuple(map(proposed, chooser.rivals(scheme))))


def _is_candidate(site: Site) -> bool:
    dtype = site.value.dtype
    is_exact = dtype == torch.int64 and site.value.fake.is_cpu  # a GPU has no integer matmul
    if not (dtype.is_complex or is_exact or (dtype.is_floating_point and dtype.itemsize > 1)):
        return False
    if not any(op.name in _ROOTS or _copies_eagerly(site, op) for op in site.ops):
        return False
    source = source_of_value(site, site.value, site.flow.times[site.node].stop, None)
    if source.op is None or not scales_a_total(site, source) or any(op.name in CASTS for op in source.moves):
        return False
    is_plain_call = source.name in TOTALS and len(source.op.reads) <= 2 + (source.name == "linear")
    is_sliced = any(op.name in (*SLICES, "diag") for op in source.moves)
    if not is_plain_call or is_sliced or copies_a_broadcast(source.op):
        return True
    return any(_may_merge(site, each) for each in sources_of(site, source.op))


def _copies_eagerly(site: Site, op: Op) -> bool:
    """A plan that ends at such a copy lays its result out once, and not twice."""
    return op.name in RESHAPES and not op.is_view and not site.machine.fuses


def _may_merge(site: Site, source: Source) -> bool:
    if may_be_index_map(source):
        return True
    if source.other_reader:
        return source.name in (*PRODUCTS, *GATHERS) and is_far_larger_than_its_parts(site, source)
    return source.name in (*PRODUCTS, *OPENABLE) or any(op.name in BROADCASTS for op in source.moves)


def _terms(expander: Expander, root: Element) -> tuple[Variants, ...]:
    """The product, and then the bias if the last op adds one."""
    if first := expander.step(root):
        products = [expander.expanded(first)]
    elif found := expander.opened(root, MATMULS):
        products = [replace(x, ops=found[1] + x.ops) for x in products_in(expander, found[0])]
    else:
        return ()
    if not any(op.name in TOTALS for product in products[:1] for op in product.ops):
        return ()
    if not all(product.factors and product.is_usable for product in products):
        return ()
    variants = variants_of(expander, products[0])
    if first and variants.nests_lookups:  # as in layers of experts, which are cheaper one by one
        variants = variants_of(expander, expander.expanded(first, through_sums=False))
    return variants, *map(Variants, products[1:])


def _is_lone(product: Product) -> bool:
    """Whether it is one call on two plain tensors, or a sum of one."""
    ops = dropwhile(lambda op: op.name in (*RESHAPES, *PERMUTES), product.ops)
    stages = {op for op in ops if not op.is_view and op.name not in CASTS}
    is_cut = any(op.name in (*SLICES, "diag") for op in product.ops)
    is_one_call = len(stages) == 1 and len(product.factors) == 2 and not is_cut
    return (is_one_call and not copies_a_broadcast(*stages)) or len(product.factors) == 1


def _is_better_streamed(site: Site, ops: list[Op], before: Cost, after: Cost) -> bool:
    """Matmuls in as good an order that keep a huge temporary. A block of them is fastest as written."""
    if site.options.force or site.options.memory_budget or "stream" in site.options.disable:
        return False
    huge = max(block_bytes(site.machine.on_gpu), before.temporary_bytes / 2)
    are_matmuls = all(op.name in MATMULS for op in ops if op.name in TOTALS)
    return are_matmuls and after.temporary_bytes >= huge and after.flops >= before.flops


def _pass_over(site: Site, product: Product, before: Cost, after: Cost) -> None:
    """A part of the product is tried again only where it may hold a gain that the whole drowned."""
    if site.ops[-1].name in RESHAPES:
        return
    if after.seconds >= before.seconds or len(product.factors) > _MOST_FACTORS_TO_RETRY:
        site.sweep.considered.update(product.ops)


def _summary(ops: tuple[Op, ...]) -> str:
    names = [op.name for op in sorted(set(ops), key=lambda op: op.time) if not op.is_view]
    counted = [
        name if names.count(name) == 1 else f"{names.count(name)} x {name}" for name in dict.fromkeys(names)
    ]
    return f"{', '.join(counted)} as one contraction"
