"""Sums of products: einsum, matmul and all their kin."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch

from fxfuse.ir.equation import parse_equation
from fxfuse.ir.index import Index
from fxfuse.ir.sizes import product
from fxfuse.ir.terms import Number, Term, Total
from fxfuse.ir.values import Value
from fxfuse.passes.lift.arithmetic import scaled
from fxfuse.passes.lift.step import Step, lifts

Labels = Sequence[Hashable]

_EQUATIONS = {
    "mm": "ik,kj->ij", "bmm": "bik,bkj->bij", "mv": "ik,k->i", "dot": "k,k->", "vdot": "k,k->",
    "outer": "i,j->ij", "ger": "i,j->ij", "addmm": "ik,kj->ij", "baddbmm": "bik,bkj->bij",
    "addbmm": "bik,bkj->ij", "addmv": "ik,k->i", "addr": "i,j->ij",
}  # fmt: skip
_CHAINS = ("linalg_multi_dot", "chain_matmul")
MATMULS = (
    *_EQUATIONS, *_CHAINS, "einsum", "matmul", "linalg_matmul", "linear", "bilinear", "tensordot", "inner",
    "kron",
)  # fmt: skip
REDUCTIONS = ("sum", "mean", "trace", "linalg_vecdot")


def _total(step: Step, operands: Sequence[Value], labels: Sequence[Labels], output: Labels) -> Term:
    entries, loops = dict(zip(output, step.index, strict=True)), []
    for value, own in zip(operands, labels):
        for label, size in zip(own, value.shape, strict=True):
            if label not in entries and size != 1:
                entries[label] = Index.over(size)
                loops.append(entries[label])
    factors = [
        step.at(value, (Index() if size == 1 else entries[label] for label, size in zip(own, value.shape)))
        for value, own in zip(operands, labels)
    ]
    if len(factors) == 1:
        return Total(tuple(loops), factors[0], step.dtype) if loops else step.cast(factors[0])
    return Total(tuple(loops), step.pointwise("mul", *factors), step.dtype, is_matmul=True)


def _einsum(step: Step, equation: str, *operands: Value) -> Term:
    return _total(step, operands, *parse_equation(equation, [value.ndim for value in operands]))


def _plus(step: Step, term: Term, bias: Value | None) -> Term:
    return term if bias is None else step.pointwise("add", term, step.broadcast(bias))


@lifts("einsum")
def _general(step: Step) -> Term:
    return _einsum(step, step.op["equation"], *step.op["tensors"])


@lifts(*_EQUATIONS)
def _fixed(step: Step) -> Term | None:
    *addend, first, second = (x for name, x in step.op.args.items() if isinstance(x, Value) and name != "out")
    if step.op.name == "vdot" and step.dtype.is_complex:
        return None
    alpha = step.op.args.get("alpha", 1)
    if step.facts.is_zero(alpha):  # BLAS then reads neither matrix
        return None
    term = scaled(step, _einsum(step, _EQUATIONS[step.op.name], first, second), alpha)
    if not addend:
        return term
    if step.facts.is_zero(step.op["beta"]):  # even a NaN in the addend is ignored, but it gets a gradient
        return None if step.op.mode.grad and addend[0].fake.requires_grad else term
    return step.pointwise("add", term, scaled(step, step.broadcast(addend[0]), step.op["beta"]))


@lifts("matmul", "linalg_matmul")
def _matmul(step: Step) -> Term:
    first, second = step.op["self"], step.op["other"]
    rows, columns = "i" * (first.ndim > 1), "j" * (second.ndim > 1)
    return _einsum(step, f"...{rows}k,...k{columns}->...{rows}{columns}", first, second)


@lifts("linear")
def _linear(step: Step) -> Term | None:
    weight = step.op["weight"]
    if weight.ndim > 2:
        return None
    equation = "...k,jk->...j" if weight.ndim == 2 else "...k,k->..."
    return _plus(step, _einsum(step, equation, step.source, weight), step.op["bias"])


@lifts("bilinear")
def _bilinear(step: Step) -> Term:
    operands = (step.op[name] for name in ("input1", "weight", "input2"))
    return _plus(step, _einsum(step, "...i,zij,...j->...z", *operands), step.op["bias"])


@lifts("tensordot", "inner")
def _tensordot(step: Step) -> Term:
    first, second = step.op["self"], step.op["other"]
    last = [-1] if first.ndim and second.ndim else []
    left, right = list(range(first.ndim)), list(range(first.ndim, first.ndim + second.ndim))
    for mine, other in zip(step.op.args.get("dims_self", last), step.op.args.get("dims_other", last)):
        right[other] = left[mine]
    output = [label for label in (*left, *right) if (label in left) != (label in right)]
    return _total(step, (first, second), (left, right), output)


@lifts(*_CHAINS)
def _chain(step: Step) -> Term:
    matrices = step.op.first
    labels = [(place, place + 1) for place in range(len(matrices))]
    ends = {0: matrices[0], len(matrices): matrices[-1]}
    absent = [label for label, value in ends.items() if value.ndim == 1]
    kept = [[label for label in pair if label not in absent] for pair in labels]
    return _total(step, matrices, kept, [label for label in ends if label not in absent])


@lifts("kron")
def _kron(step: Step) -> Term:
    first, second = step.op["self"], step.op["other"]
    inner = (1,) * (len(step.index) - second.ndim) + second.shape
    parts = [entry.divmod(size) for entry, size in zip(step.index, inner)]
    factors = (
        step.broadcast(value, [part[side] for part in parts]) for side, value in enumerate((first, second))
    )
    return Total((), step.pointwise("mul", *factors), step.dtype, is_matmul=True)


@lifts("linalg_vecdot")
def _vecdot(step: Step) -> Term | None:
    operands = step.op["x"], step.op["y"]
    rank = max(value.ndim for value in operands)
    if step.dtype.is_complex or not rank:
        return None
    output = [dim for dim in range(rank) if dim != step.dim(rank=rank)]
    return _total(step, operands, [range(rank - value.ndim, rank) for value in operands], output)


@lifts("trace")
def _trace(step: Step) -> Term | None:
    rows, columns = step.source.shape
    loop = Index.over(rows if step.facts.not_negative(columns - rows) else columns)
    return Total((loop,), step.at(step.source, (loop, loop)), step.dtype)


@lifts("sum", "mean")
def _reduce(step: Step) -> Term | None:
    source = step.source
    if not source.ndim or torch.promote_types(source.dtype, step.dtype) != step.dtype:
        return None  # a narrower `dtype=` rounds each element before the sum
    dims = sorted({dim % source.ndim for dim in step.op.args.get("dim") or range(source.ndim)})
    loops = {dim: Index.over(source.shape[dim]) for dim in dims}
    keeps = step.result.ndim == source.ndim
    rest = iter(entry for dim, entry in enumerate(step.index) if not (keeps and dim in loops))
    body = step.at(source, (loops[dim] if dim in loops else next(rest) for dim in range(source.ndim)))
    total = Total(tuple(loops.values()), body, step.dtype)
    if step.op.name == "sum":
        return total
    return step.pointwise("div", total, Number(product(source.shape[dim] for dim in dims)))
