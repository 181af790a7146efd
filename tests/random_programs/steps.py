"""Each adds one random op to a program, and gives the name of its result."""

import string

from tests.random_programs import data


def matmul(w, x):
    *batch, rows, depth = [1, 1, *w.shape(x)][-max(len(w.shape(x)), 2) :]
    if not w.shape(x):
        return x
    z, batch = w.length(), [size if w.chance(0.7) else 1 for size in batch[w.random.randint(0, len(batch)) :]]
    spellings = [
        lambda: f"{x} @ {w.operand(*batch, depth, z)}",
        lambda: f"{x} @ {w.operand(*batch, z, depth)}.mT",
        lambda: f"{x} @ {w.operand(depth)}",
        lambda: f"F.linear({x}, {w.operand(z, depth)}, {w.operand(z)})",
        lambda: f"F.linear({x}, {w.operand(z, depth)})",
        lambda: f"torch.inner({x}, {w.operand(z, depth)})",
        lambda: f"torch.tensordot({w.operand(z, w.shape(x)[0])}, {x}, 1)",
        lambda: f"F.bilinear({x}.contiguous(), {w.operand(*w.shape(x)[:-1], 2)}, {w.operand(z, depth, 2)})",
    ]
    if len(w.shape(x)) == 2:
        spellings += [
            lambda: f"torch.addmm({w.operand(z)}, {x}, {w.operand(depth, z)}, alpha=2, beta=-1)",
            lambda: f"torch.addmm({w.given(data.ignored, rows, z)}, {x}, {w.operand(depth, z)}, beta=s)",
            lambda: f"torch.addmm({w.operand(z)}, {x}, {w.operand(depth, z)}, alpha=s)",
            lambda: f"torch.linalg.multi_dot([{w.operand(z, rows)}, {x}, {w.operand(depth, 2)}])",
            lambda: f"torch.kron({x}.contiguous(), {w.operand(2, z)}.contiguous())",
            lambda: f"{x}.trace()",
        ]
    return w.let(w.pick(spellings)())


def general_einsum(w, x):
    sizes = dict(zip(string.ascii_lowercase, [*w.shape(x), w.size(), w.size()]))
    labels = ["".join(sizes)[:-2]]
    labels += [
        "".join(w.pick(list(sizes)) for _ in range(w.random.randint(0, 3))) for _ in range(w.pick([1, 2]))
    ]
    output = [label for label in dict.fromkeys("".join(labels)) if w.chance(0.6)]
    w.random.shuffle(output)
    operands = [x, *(w.operand(*map(sizes.get, own)) for own in labels[1:])]
    return w.let(f"einsum('{','.join(labels)}->{''.join(output)}', {', '.join(operands)})")


def arithmetic(w, x):
    spelling = w.pick(
        ["{x} * {y}", "{x} / ({y}.abs() + 1)", "{x} + {y}", "{y} - {x}", "{x} * 0.3", "{x} * s"]
    )
    return w.let(spelling.format(x=x, y=w.broadcast(x) if "{y}" in spelling else None))


def cleaned(w, x):
    """Each makes finite numbers of some that are not."""
    spellings = [
        "{}.nan_to_num(0.0, 2.0, -2.0)",
        "{}.nan_to_num(1.0, 0.0, 0.0)",
        "{0}.where({0}.isfinite(), 0)",
    ]
    return w.let(w.pick([*spellings, "{}.clamp(-3, 3)"]).format(x), 0)


def widened(w, x):
    return w.let(f"{x}[..., None] {w.pick('**+-')} {w.operand(*w.shape(x)[-1:], w.size())}")


def along_a_dim(w, x):
    shape = w.shape(x)
    if not shape:
        return x
    dim, other = (w.random.randrange(len(shape)) for _ in range(2))
    size = shape[dim]
    spellings = [
        lambda: f"{x}.{w.pick(['sum', 'mean'])}({dim}, keepdim={w.chance(0.3)})",
        lambda: f"{x}.sum({dim})",
        lambda: f"{x} - {x}.mean({dim}, keepdim=True)" if size > 1 else x,
        lambda: f"{x}.transpose({dim}, {other})",
        lambda: f"{x}.flatten({min(dim, other)}, {max(dim, other)})",
        lambda: f"{x}.unflatten({dim}, ({w.pick([n for n in range(1, size + 1) if size % n == 0])}, -1))",
        lambda: f"{x}.reshape({shape[::-1]})",
        lambda: f"{x}.movedim({dim}, 0)[{w.random.randrange(size)} :: {w.pick([1, 2])}]",
        lambda: f"{x}.select({dim}, {w.random.randrange(size)})",
        lambda: f"{x}.diagonal({w.pick([0, 0, size > 1]):d}, {other}, {dim})" if dim != other else x,
        lambda: f"{x}.unsqueeze({dim}).expand({[*shape[:dim], 3, *shape[dim:]]})",
        lambda: f"torch.cat([{x}, {w.broadcast(x)}.expand({shape})], {dim})",
        lambda: f"{x}.index_select({dim}, {w.given(data.integers(0, min(size, 6)), 7)})",
    ]
    return w.let(w.pick(spellings)())


STEPS = [matmul, matmul, general_einsum, arithmetic, widened, along_a_dim, along_a_dim]
