"""Sums of products: einsum, matmul and all their kin."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from fxfuse.ir.equation import parse_equation
from fxfuse.ir.index import Index
from fxfuse.ir.terms import Reduce, Term
from fxfuse.ir.values import Value
from fxfuse.passes.lift.pointwise import scaled
from fxfuse.passes.lift.request import Request, lifts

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


def _total(request: Request, operands: Sequence[Value], labels: Sequence[Labels], output: Labels) -> Term:
    entries, loops = dict(zip(output, request.index, strict=True)), []
    for value, own in zip(operands, labels):
        for label, size in zip(own, value.shape, strict=True):
            if label not in entries and size != 1:
                entries[label] = Index.over(size)
                loops.append(entries[label])
    factors = [
        request.at(value, (Index() if size == 1 else entries[label] for label, size in zip(own, value.shape)))
        for value, own in zip(operands, labels)
    ]
    if len(factors) == 1:
        return Reduce(tuple(loops), factors[0], request.dtype) if loops else request.cast(factors[0])
    return Reduce(tuple(loops), request.pointwise("mul", *factors), request.dtype, is_matmul=True)


def _einsum(request: Request, equation: str, *operands: Value) -> Term:
    return _total(request, operands, *parse_equation(equation, [value.ndim for value in operands]))


def _plus(request: Request, term: Term, bias: Value | None) -> Term:
    return term if bias is None else request.pointwise("add", term, request.broadcast(bias))


@lifts("einsum")
def _general(request: Request) -> Term:
    return _einsum(request, request.op["equation"], *request.op["tensors"])


@lifts(*_EQUATIONS)
def _fixed(request: Request) -> Term | None:
    *addend, first, second = (
        x for name, x in request.op.args.items() if isinstance(x, Value) and name != "out"
    )
    if request.op.name == "vdot" and request.dtype.is_complex:
        return None
    alpha = request.op.args.get("alpha", 1)
    if request.facts.is_zero(alpha):  # BLAS then reads neither matrix
        return None
    term = scaled(request, _einsum(request, _EQUATIONS[request.op.name], first, second), alpha)
    if not addend:
        return term
    # Even a NaN in the addend is then ignored, but it gets a gradient.
    if request.facts.is_zero(request.op["beta"]):
        return None if request.op.mode.grad and addend[0].fake.requires_grad else term
    return request.pointwise("add", term, scaled(request, request.broadcast(addend[0]), request.op["beta"]))


@lifts("matmul", "linalg_matmul")
def _matmul(request: Request) -> Term:
    first, second = request.op["self"], request.op["other"]
    rows, columns = "i" * (first.ndim > 1), "j" * (second.ndim > 1)
    return _einsum(request, f"...{rows}k,...k{columns}->...{rows}{columns}", first, second)


@lifts("linear")
def _linear(request: Request) -> Term | None:
    weight = request.op["weight"]
    if weight.ndim > 2:
        return None
    equation = "...k,jk->...j" if weight.ndim == 2 else "...k,k->..."
    return _plus(request, _einsum(request, equation, request.source, weight), request.op["bias"])


@lifts("bilinear")
def _bilinear(request: Request) -> Term:
    operands = (request.op[name] for name in ("input1", "weight", "input2"))
    return _plus(request, _einsum(request, "...i,zij,...j->...z", *operands), request.op["bias"])


@lifts("tensordot", "inner")
def _tensordot(request: Request) -> Term:
    first, second = request.op["self"], request.op["other"]
    last = [-1] if first.ndim and second.ndim else []
    left, right = list(range(first.ndim)), list(range(first.ndim, first.ndim + second.ndim))
    for mine, other in zip(request.op.args.get("dims_self", last), request.op.args.get("dims_other", last)):
        right[other] = left[mine]
    output = [label for label in (*left, *right) if (label in left) != (label in right)]
    return _total(request, (first, second), (left, right), output)


@lifts(*_CHAINS)
def _chain(request: Request) -> Term:
    matrices = request.op.first
    labels = [(place, place + 1) for place in range(len(matrices))]
    ends = {0: matrices[0], len(matrices): matrices[-1]}
    absent = [label for label, value in ends.items() if value.ndim == 1]
    kept = [[label for label in pair if label not in absent] for pair in labels]
    return _total(request, matrices, kept, [label for label in ends if label not in absent])


@lifts("kron")
def _kron(request: Request) -> Term:
    first, second = request.op["self"], request.op["other"]
    inner = (1,) * (len(request.index) - second.ndim) + second.shape
    parts = [entry.divmod(size) for entry, size in zip(request.index, inner)]
    factors = (
        request.broadcast(value, [part[side] for part in parts]) for side, value in enumerate((first, second))
    )
    return Reduce((), request.pointwise("mul", *factors), request.dtype, is_matmul=True)


@lifts("linalg_vecdot")
def _vecdot(request: Request) -> Term | None:
    operands = request.op["x"], request.op["y"]
    rank = max(value.ndim for value in operands)
    if request.dtype.is_complex or not rank:
        return None
    output = [dim for dim in range(rank) if dim != request.dim(rank=rank)]
    return _total(request, operands, [range(rank - value.ndim, rank) for value in operands], output)


@lifts("trace")
def _trace(request: Request) -> Term | None:
    rows, columns = request.source.shape
    loop = Index.over(rows if request.facts.not_negative(columns - rows) else columns)
    return Reduce((loop,), request.at(request.source, (loop, loop)), request.dtype)
