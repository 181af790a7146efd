"""A hypothesis strategy for random tensor programs, as source text and fp64 inputs."""

import math
import string
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

SCOPE = {"torch": torch, "F": torch.nn.functional, "einsum": torch.einsum, "inf": math.inf}
MOST_ELEMENTS, MOST_DIMS = 20_000, 6


@dataclass(repr=False)
class Program:
    source: str
    inputs: list
    options: dict

    def function(self):
        scope = dict(SCOPE)
        exec(self.source, scope)
        return scope["program"]

    def __repr__(self):
        return f"\n{self.source}\n# {[list(x.shape) for x in self.inputs]} {self.options}"


class Writer:
    """Runs each line as it writes it, so that later lines know their shapes."""

    def __init__(self, random):
        self.random, self.pick, self.size = random, random.choice, lambda: random.choice((2, 3, 4, 5, 1, 6))
        self.scope, self.inputs, self.lines, self.values, self.outputs = dict(SCOPE), {}, [], [], []
        self.generator = torch.Generator().manual_seed(0)

    def shape(self, name):
        return list(self.scope[name].shape)

    def chance(self, probability):
        return self.random.randrange(100) >= 100 * (1 - probability)

    def given(self, tensor):
        name = f"x{len(self.inputs)}"
        self.inputs[name], self.scope[name] = tensor, tensor.clone()
        return name

    def operand(self, *shape):
        """An earlier value of that shape or a new input, perhaps as a copy that may be written."""
        earlier = [name for name in self.values if self.shape(name) == list(shape)]
        if earlier and self.chance(0.15):
            return self.pick(earlier)
        name = self.given(torch.randn(shape, dtype=torch.float64, generator=self.generator))
        return self.let(f"{name}.clone()", 0) if self.chance(0.3) else name

    def broadcast(self, name):
        return self.operand(*(size if self.chance(0.5) else 1 for size in self.shape(name)))

    def run(self, line):
        exec(line, self.scope)
        self.lines.append(line)

    def let(self, expression, disturbance=0.15):
        name = f"v{len(self.values)}"
        self.run(f"{name} = {expression}")
        self.values.append(name)
        return self.disturbed(name) if self.chance(disturbance) else name

    def disturbed(self, x):
        """The same shape, after something that a rewrite must see through or stop at."""
        kind, other = self.random.randrange(4), self.pick(self.values)
        if kind == 0:
            self.outputs.append(self.pick([x, other]))
        elif kind == 1:
            write = self.pick(["{}.mul_(0.5)", "{}.add_(1)", "{}[..., :1] = 2", "{}[:1].neg_()", "{} /= 3"])
            target = self.pick([x, other])
            if self.shape(target) and 0 not in self.scope[target].stride():
                self.run(write.format(target))
        elif kind == 2 and self.chance(0.2):
            self.run(f"with torch.no_grad(): {x} = {x} * 2")
        else:
            spellings = ["{}.clone()", "{}.contiguous()", "{}.double()", "-{}", "{} / 4", "{}.detach()"]
            spellings += ["{}.tanh()", "{}.to(torch.complex128).real", "{0}.flatten().view({0}.shape)"]
            return self.let(self.pick(spellings).format(x), 0)
        return x


def matmul(w, x):
    *batch, rows, depth = [1, 1, *w.shape(x)][-max(len(w.shape(x)), 2) :]
    if not w.shape(x):
        return x
    z, batch = w.size(), [size if w.chance(0.7) else 1 for size in batch[w.random.randint(0, len(batch)) :]]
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
    y = w.broadcast(x)
    return w.let(w.pick([f"{x} * {y}", f"{x} / ({y}.abs() + 1)", f"{x} + {y}", f"{y} - {x}", f"{x} * 0.3"]))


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
        lambda: f"{x}.transpose({dim}, {other})",
        lambda: f"{x}.flatten({min(dim, other)}, {max(dim, other)})",
        lambda: f"{x}.unflatten({dim}, ({w.pick([n for n in range(1, size + 1) if size % n == 0])}, -1))",
        lambda: f"{x}.reshape({shape[::-1]})",
        lambda: f"{x}.movedim({dim}, 0)[{w.random.randrange(size)} :: {w.pick([1, 2])}]",
        lambda: f"{x}.select({dim}, {w.random.randrange(size)})",
        lambda: f"{x}.diagonal({w.pick([0, 0, size > 1]):d}, {other}, {dim})" if dim != other else x,
        lambda: f"{x}.unsqueeze({dim}).expand({[*shape[:dim], 3, *shape[dim:]]})",
        lambda: f"torch.cat([{x}, {w.broadcast(x)}.expand({shape})], {dim})",
        lambda: f"{x}.index_select({dim}, {w.given(torch.arange(7) * 5 % size)})",
    ]
    return w.let(w.pick(spellings)())


def outer_product(w):
    i, j, m, c, e, z = (w.size() for _ in range(6))
    a, b, weight, count = w.operand(i, m, c), w.operand(j, m, e), w.operand(z, c * e), w.operand(i, j, 1)
    bias, step, parts = w.pick([None, w.operand(z)]), w.pick([i, i, 2]), []
    divides_before, divides_after = w.chance(0.4), w.chance(0.3)
    for rows in (f"[{at}:{at + step}]" for at in range(0, i, step)):
        x = w.pick(["einsum('imc,jme->ijce', {}, {})", "({}[:, None, :, :, None] * {}[:, :, None]).sum(2)"])
        x = w.let(w.let(x.format(a + rows, b)) + ".flatten(2)")
        x = w.let(f"{x} / ({count}{rows}.abs() + 1)") if divides_before else x
        x = w.let(f"F.linear({x}, {weight}, {bias})")
        parts.append(w.let(f"{x} / ({count}{rows}.abs() + 2)") if divides_after else x)
    return w.let(f"torch.cat([{', '.join(parts)}])")


def band(w):
    n, depth, left, right = w.size() + 4, w.size(), w.size() - 1, w.size() - 1
    x, y, width = w.operand(n, depth), w.operand(n, depth), left + right + 1
    spelling = w.random.randrange(5)
    if spelling < 2:
        mode = (
            w.pick(["value=0", "value=-1", "mode='replicate'", "mode='circular'"])
            if width <= n
            else "value=0"
        )
        padded = w.let(f"F.pad({y}.T[None], ({left}, {right}), {mode})[0].T")
        windows = w.let(f"{padded}.unfold(0, {width}, 1)")
        if spelling:
            return w.let(f"einsum('iw,idw->id', {w.operand(n, width)}, {windows})")
        return w.let(f"einsum('id,idw->iw', {x}, {windows}[..., ::{w.pick([1, 2])}])")
    if spelling == 2:
        columns = [w.let(f"({x} * {y}.roll({-at}, 0)).sum(-1)", 0.05) for at in range(-left, right + 1)]
        return w.let(f"torch.stack([{', '.join(columns)}], {w.pick([0, 1])})")
    scores = w.let(f"{x} @ {y}.T")
    if spelling == 3:
        return w.let(w.let(f"{scores}.tril({right}).triu({-left})") + f" @ {w.operand(n, depth)}")
    columns = f"(torch.arange({n})[:, None] + torch.arange({-left}, {right + 1}))"
    return w.let(f"{scores}.gather(1, {columns}{w.pick([f'.clamp(0, {n - 1})', f' % {n}'])})")


def window_attention(w):
    heads, n, depth, reach = w.size(), w.size() + 4, w.size(), w.size() - 1
    q, k, v = (w.operand(2, heads, n, depth) for _ in range(3))
    gap = f"(torch.arange({n})[:, None] - torch.arange({n}))"
    seen = w.pick([f"({gap}.abs() <= {reach})", f"(({gap} >= 0) & ({gap} <= {reach}))", f"({gap} % 2 == 0)"])
    is_padded = w.chance(0.4)
    if is_padded:
        seen = f"({seen} & {w.given(torch.rand(2, 1, 1, n, generator=w.generator) < 0.7)})"
    if w.chance(0.3):
        return w.let(f"F.scaled_dot_product_attention({q}, {k}, {v}, {seen})")
    scores, fill = w.let(f"{q} @ {k}.mT * 0.4"), "torch.finfo(torch.float64).min" if is_padded else "-inf"
    masking = w.pick(["{0}.masked_fill(~{1}, {2})", "torch.where({1}, {0}, {2})"])
    return w.let(w.let(w.let(masking.format(scores, seen, fill)) + ".softmax(-1)") + f" @ {v}")


def relative_positions(w):
    h, x, kh, kx, depth = (w.size() for _ in range(5))
    q, k, v = w.operand(2, h * x, depth), w.operand(2, kh * kx, depth), w.operand(2, kh * kx, depth)
    grid, scores = w.let(f"{q}.reshape(2, {h}, {x}, {depth})"), w.let(f"{q} @ {k}.mT")
    rows = w.let(f"einsum('bhwc,hkc->bhwk', {grid}, {w.operand(h, kh, depth)})")
    columns = w.let(f"einsum('bhwc,wkc->bhwk', {grid}, {w.operand(x, kx, depth)})")
    biased = w.let(f"{scores}.reshape(2, {h}, {x}, {kh}, {kx}) + {rows}[..., None] + {columns}[..., None, :]")
    biased = w.let(f"{biased}.reshape({scores}.shape)")
    return w.let(w.let(f"{biased}.softmax(-1)") + f" @ {v}") if w.chance(0.7) else biased


def segments(w):
    lengths = [w.size() - 1 for _ in range(w.size())] + [2]
    packed, weights = w.operand(sum(lengths), 3), w.operand(len(lengths))
    if w.chance(0.5):
        given = w.given(torch.tensor(lengths))
        spread = w.let(f"{weights}.repeat_interleave({given}, output_size={sum(lengths)})")
        return w.let(f"{packed} {w.pick('*/')} {spread}[:, None]")
    packed = w.let(f"{packed}.clone()")
    for place, length in enumerate(lengths):
        start = sum(lengths[:place]) + w.chance(0.1)
        w.run(f"{packed}[{start}:{start + length}] *= {weights}[{place}].detach()")
        w.disturbed(packed) if w.chance(0.05) else None
    return packed


def plain(w):
    return w.operand(*(w.size() for _ in range(w.random.randint(1, 4))))


STARTS = [plain] * 5 + [outer_product, band, window_attention, relative_positions, segments]
STEPS = [matmul, matmul, general_einsum, arithmetic, widened, along_a_dim, along_a_dim]


def write(random):
    w = Writer(random)
    start = w.pick(STARTS)
    x = start(w)
    for _ in range(random.randint(2, 7) if start is plain else random.randint(0, 2)):
        if 0 < w.scope[x].numel() < MOST_ELEMENTS and w.scope[x].ndim < MOST_DIMS:
            x = w.pick(STEPS)(w, x)
    body = "".join(f"    {line}\n" for line in [*w.lines, f"return {', '.join([x, *w.outputs])}"])
    options = {"dynamic": w.chance(0.04), "lower": w.pick(["inductor", "eager"])}  # only the plans differ
    options |= {"memory_budget": 2000} if start is plain and w.chance(0.15) else {}
    return Program(f"def program({', '.join(w.inputs)}):\n{body}", list(w.inputs.values()), options)


programs = st.randoms(use_true_random=True).map(write)
