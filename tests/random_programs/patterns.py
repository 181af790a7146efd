"""Each starts a program with something that a rewrite looks for, or with a near miss of it."""

from tests.random_programs import data
from tests.random_programs.steps import cleaned, matmul
from tests.random_programs.writer import N

GAP = f"(torch.arange({N})[:, None] - torch.arange({N}))"


def plain(w):
    return w.operand(*(w.length() if dim == 0 else w.size() for dim in range(w.random.randint(1, 4))))


def differences(w):
    depth = w.size()
    p = w.given(data.points, N, depth)
    q = w.pick([p, w.given(data.points, w.length(), depth)])

    def difference():
        spellings = ["{p}[:, None] - {q}", "{p}[:, None] + -{q}", "torch.sub({p}[:, None], {q}, alpha=1)"]
        spellings += ["({p} - {q}.mean(0))[:, None].expand(-1, len({q}), -1)"]
        return w.let(w.pick(spellings).format(p=p, q=q), 0.05)

    kind = w.random.randrange(4)
    if kind == 0:
        spelling = w.pick(
            ["({} * {}).sum(-1)", "einsum('ijd,ijd->ij', {}, {})", "einsum('ijd,ije->de', {}, {})"]
        )
        return w.let(spelling.format(difference(), difference()))
    if kind == 1:
        return matmul(w, w.let(f"torch.cat([{difference()}, {difference()} * 2], -1)"))
    if kind == 2:  # the residual of a good fit
        fit = w.let(f"{p} @ {w.given(data.shares, depth, N)}")
        return matmul(w, w.let(f"{w.given(data.points, N, N)} - {fit}"))
    return matmul(w, difference())


def divided_scores(w):
    depth = w.size()
    scores = w.let(f"{w.operand(N, depth)} @ {w.operand(N, depth)}.T")
    count = w.given(data.counts, *w.pick([(N, 1), (N, 1), (N,)]))
    spellings = ["{} / {}", "{} * (1 / {})", "{} * {}.rsqrt()", "{} / {}.clamp(min=1)", "{} / s"]
    if w.chance(0.25):
        return w.let(
            f"torch.addmm({w.given(data.ignored, N, depth)}, {scores}, {w.operand(N, depth)}, beta=s)"
        )
    scaled = w.let(w.pick(spellings).format(scores, count))
    return cleaned(w, w.let(f"{scaled} @ {w.operand(N, w.size())}", 0))


def lookup(w):
    """No index picks row 0, which is zero before it is normalised."""
    rows, depth = w.size() + 2, w.size() + 1
    table = w.given(data.with_zero_rows(data.positive, 0), rows, depth)
    table = w.let(w.pick(["{0} / {0}.norm(dim=-1, keepdim=True)", "{}.log()", "{} * 2"]).format(table), 0)
    table = w.let(f"{table}.detach()", 0) if w.chance(0.6) else table
    at = w.pick([w.given(data.integers(1, rows), N, N), f"{GAP}.clamp(1, {rows - 1})"])
    picked = w.let(w.pick(["{0}[{1}]", "F.embedding({1}, {0})"]).format(table, at))
    return w.let(
        w.pick(["einsum('id,ijd->ij', {}, {})", "({}[:, None] * {}).sum(-1)"]).format(
            w.operand(N, depth), picked
        )
    )


def outer_product(w):
    i, j, m, c, e, z = w.size(), w.length(), *(w.size() for _ in range(4))
    a, b, weight = w.operand(i, m, c), w.operand(j, m, e), w.operand(z, c * e)
    may_be_zero = w.chance(0.2)
    count = w.given(data.counts if may_be_zero else data.positive, i, j, 1)
    bias, step, parts = w.pick([None, w.operand(z)]), w.pick([i, i, 2]), []
    divides_before, divides_after = w.chance(0.4) or may_be_zero, w.chance(0.3)
    for rows in (f"[{at}:{at + step}]" for at in range(0, i, step)):
        x = w.pick(["einsum('imc,jme->ijce', {}, {})", "({}[:, None, :, :, None] * {}[:, :, None]).sum(2)"])
        x = w.let(w.let(x.format(a + rows, b)) + ".flatten(2)")
        x = w.let(f"{x} / {count}{rows}") if divides_before else x
        x = w.let(f"F.linear({x}, {weight}, {bias})")
        parts.append(w.let(f"{x} / ({count}{rows} + 2)") if divides_after else x)
    result = w.let(f"torch.cat([{', '.join(parts)}])", 0)
    return cleaned(w, result) if may_be_zero else result


def band(w):
    depth, left, right = w.size(), w.size() - 1, w.size() - 1
    x, y, width = w.operand(N, depth), w.operand(N, depth), left + right + 1
    spelling = w.random.randrange(4)
    if spelling < 2:
        mode = w.pick(["value=0", "value=-1", "mode='replicate'", "mode='circular'"])
        padded = w.let(f"F.pad({y}.T[None], ({left}, {right}), {mode})[0].T")
        windows = w.let(f"{padded}.unfold(0, {width}, 1)")
        if spelling:
            return w.let(f"einsum('iw,idw->id', {w.operand(N, width)}, {windows})")
        return w.let(f"einsum('id,idw->iw', {x}, {windows}[..., ::{w.pick([1, 2])}])")
    if spelling == 2:
        columns = [w.let(f"({x} * {y}.roll({-at}, 0)).sum(-1)", 0.05) for at in range(-left, right + 1)]
        return w.let(f"torch.stack([{', '.join(columns)}], {w.pick([0, 1])})")
    columns = f"(torch.arange({N})[:, None] + torch.arange({-left}, {right + 1}))"
    return w.let(f"{w.let(f'{x} @ {y}.T')}.gather(1, {columns}{w.pick([f'.clamp(0, {N} - 1)', f' % {N}'])})")


def band_of_weights(w):
    """The weights are finite wherever eager computes them, but need not be off the ends."""
    depth, left, right = w.size(), w.pick([0, 1, 3, 20]), w.pick([0, 2, 4, "b"])
    x, y = (w.given(data.moderate, N, depth) for _ in range(2))
    spellings = [
        "{x} @ {y}.T",
        "({x}.abs() @ {y}.abs().T + 1e-3).log()",
        "(({x} / 30) @ ({y} / 30).T * 400 - ({x} * {x}).sum(-1)[:, None] - ({y} * {y}).sum(-1)).exp()",
        "({x} @ {y}.T).sigmoid() / ({gap}.abs() + 1)",
    ]
    weights = w.let(w.pick(spellings).format(x=x, y=y, gap=GAP))
    maskings = ["{}.tril({right}).triu(-{left})", "{} * (({gap} <= {left}) & (-{gap} <= {right}))"]
    weights = w.let(w.pick(maskings).format(weights, left=left, right=right, gap=GAP))
    if w.chance(0.25):
        weights = cleaned(w, w.let(f"{weights} * (1 / {w.given(data.counts, N, 1)})", 0))
    return w.let(f"{weights} @ {w.operand(N, depth)}")


def band_of_slices(w):
    """No slice reaches the first key or the last, which are zero."""
    depth, offsets = w.size(), range(1, w.size() + 2)
    x, y = w.operand(N, depth), w.given(data.with_zero_rows(data.positive, 0, -1), 3 * N, depth)
    step = w.pick([".sqrt()", ".log()", ".reciprocal()", ""])
    if w.chance(0.5):
        return w.let(f"torch.stack([({x} * {y}[k : k + {N}]{step}).sum(-1) for k in {offsets}], -1)")
    weights = w.operand(N, len(offsets))
    return w.let(f"sum({weights}[:, k - 1, None] * {y}[k : k + {N}]{step} for k in {offsets})")


def _window(w, is_closed):
    reach = w.pick([0, 1, 2, 3, 5, 12, 20, 30, "b", "b"])
    spellings = ["{gap}.abs() <= {reach}", "({gap} >= 0) & ({gap} <= {reach})", "{gap} <= {reach}"]
    spellings += [
        "{gap} >= -{reach}",
        "{gap} > {reach}",
        "({gap} % 2 == 0) & ({gap} <= {reach})",
        "{gap} % 2 == 0",
    ]
    return f"({w.pick(spellings[:2] if is_closed else spellings).format(gap=GAP, reach=reach)})"


def window_attention(w):
    heads, depth, has_bias = w.pick([1, 2]), w.size(), w.chance(0.4)
    seen = _window(w, is_closed=has_bias and w.chance(0.9))
    q, k = (w.operand(2, heads, N, depth, maker=data.moderate) for _ in range(2))
    v = w.operand(2, heads, N, w.pick([depth, 3]))
    if w.chance(0.4):
        real = w.given(data.booleans, 2, 1, 1, N)
        seen = f"({seen} & {real})"
        if w.chance(0.3):  # as when zero padding is normalised
            k = w.let(f"({k} * {real}.mT / {real}.mT).detach()", 0)
    if w.chance(0.25):
        return w.let(f"F.scaled_dot_product_attention({q}, {k}, {v}, {seen}, scale={w.pick([None, 's'])})")
    scores = w.let(f"{q} @ {k}.mT * {w.pick([0.4, 's'])}")
    if has_bias and w.chance(0.7):
        scores = w.let(f"{scores} + {w.given(data.hiding, *w.pick([(2, 1, 1, N), (N, N)]))}")
    elif has_bias:
        times = w.given(data.times, N)
        scores = w.let(f"{scores} + ({times}[:, None] - {times}) * 0.3")
    fill = "-inf" if has_bias or w.chance(0.5) else f"torch.finfo({scores}.dtype).min"
    masking = w.pick(["{0}.masked_fill(~{1}, {2})", "torch.where({1}, {0}, {2})"])
    weights = w.let(w.let(masking.format(scores, seen, fill)) + ".softmax(-1)")
    if fill == "-inf" and w.chance(0.7):
        weights = w.let(
            w.pick(["{}.nan_to_num(0.0)", "{}.nan_to_num()", "{}.masked_fill(~{}, 0)"]).format(weights, seen)
        )
    return w.let(f"{weights} @ {v}")


def _bias(w, q, heads, depth):
    kind = w.random.randrange(6)
    if kind == 0:
        return w.given(w.pick([data.moderate, data.hiding]), *w.pick([(heads, N, N), (2, 1, 1, N), (N, N)]))
    if kind == 1:
        return f"{w.given(data.moderate, heads, 7)}[:, {GAP}.clamp(-3, 3) + 3]"
    if kind == 2:
        return f"{w.given(data.positive, heads, 1, 1)} * -{GAP}.abs()"
    if kind == 3:
        return f"einsum('bhid,ijd->bhij', {q}, {w.given(data.moderate, 5, depth)}[{GAP}.clamp(-2, 2)])"
    width = w.pick([N, 2 * N])
    scores = w.let(f"F.pad({q} @ {w.given(data.moderate, width, depth)}.T, (1, 0))", 0.05)
    return f"{scores}.view(2, {heads}, -1, {N})[:, :, 1:].view(2, {heads}, {N}, -1)[..., :{N}]"


def _visible(w):
    documents = w.let(f"{w.given(data.booleans, 2, 1, N)}.logical_not().cumsum(-1)", 0)
    parts = [_window(w, is_closed=False), w.given(data.booleans, 2, 1, 1, N), w.given(data.booleans, N, N)]
    parts += [
        f"({documents}[..., None] == {documents}[..., None, :])",
        f"({parts[0]} | (torch.arange({N}) < 1))",
    ]
    return w.let(" & ".join(w.random.sample(parts, w.pick([1, 1, 2]))), 0)


def any_attention(w):
    heads, depth = w.pick([1, 2]), w.size()
    q = w.operand(2, heads, N, depth, maker=data.moderate)
    k, v = (w.operand(2, w.pick([1, heads]), N, depth, maker=data.moderate) for _ in range(2))
    bias, seen = (w.let(_bias(w, q, heads, depth)) if w.chance(0.6) else None), w.chance(0.8) and _visible(w)
    fill = w.pick(["-inf", "-1e9", "-1e4", "-30", "-1e38"])
    if w.chance(0.25):
        mask = (
            f"torch.where({seen}, {bias or 0.0}, {fill}).to({q}.dtype)"
            if seen and (bias or w.chance(0.5))
            else seen or bias
        )
        return w.let(
            f"F.scaled_dot_product_attention({q}, {k}, {v}, {mask or None}, scale={w.pick([None, 's'])})"
        )
    scores = w.let(f"{q} @ {k}.mT * {w.pick([0.4, 's', w.given(data.positive, heads, 1, 1)])}", 0.05)
    scores = w.let(f"({scores} / 3).tanh() * 3", 0.05) if w.chance(0.2) else scores
    scores = w.let(f"{scores} + {bias}", 0.05) if bias else scores
    maskings = ["{0}.masked_fill(~{1}, {2})", "{0} + torch.where({1}, 0.0, {2}).to({0}.dtype)"]
    scores = w.let(w.pick(maskings).format(scores, seen, fill), 0.05) if seen else scores
    if has_sink := w.chance(0.25):
        sink = f"{w.given(data.moderate, heads, 1, 1)}.expand(2, -1, {N}, 1).to({scores}.dtype)"
        scores = w.let(f"torch.cat([{scores}, {sink}], -1)", 0.05)
    spellings = ["{0}.softmax(-1)"] * 3 + ["{0}.log_softmax(-1).exp()"]
    spellings += ["(e := ({0} - {0}.amax(-1, keepdim=True)).exp()) / e.sum(-1, keepdim=True)"]
    weights = w.let(f"({w.pick(spellings).format(scores)})" + "[..., :-1]" * has_sink, 0.05)
    weights = w.let(w.pick(["{}", "{}", "{}.nan_to_num(0.0)", "{} * s"]).format(weights), 0.05)
    return w.let(f"{weights} @ {v}")


def relative_positions(w):
    h, (x, kh, kx, depth) = w.length(), (w.size() for _ in range(4))
    q, k = (w.operand(2, size, depth, maker=data.moderate) for size in (h * x, kh * kx))
    v, grid = w.operand(2, kh * kx, depth), w.let(f"{q}.reshape(2, {h}, {x}, {depth})")
    rows = w.let(f"einsum('bhwc,hkc->bhwk', {grid}, {w.given(data.moderate, h, kh, depth)})")
    columns = w.let(f"einsum('bhwc,wkc->bhwk', {grid}, {w.given(data.moderate, x, kx, depth)})")
    if w.chance(0.3):
        columns = w.let(f"{columns} + {w.given(data.hiding, 2, 1, x, kx)}")
    if w.chance(0.3):
        bias = w.let(f"({rows}[..., None] + {columns}[..., None, :]).reshape(2, {h * x}, {kh * kx})")
        return w.let(f"F.scaled_dot_product_attention({q}, {k}, {v}, {bias})")
    scores = w.let(f"{q} @ {k}.mT")
    biased = w.let(f"{scores}.reshape(2, {h}, {x}, {kh}, {kx}) + {rows}[..., None] + {columns}[..., None, :]")
    biased = w.let(f"{biased}.reshape({scores}.shape)")
    return w.let(w.let(f"{biased}.softmax(-1)") + f" @ {v}") if w.chance(0.7) else biased


def segments(w):
    count = w.size() + 1
    if w.chance(0.6):
        packed, weights = w.operand(N, 3), w.operand(count, maker=data.positive)
        # Each row names its segment, so the lengths fit any number of rows.
        lengths = w.let(f"F.one_hot({w.given(data.integers(0, count), N)}, {count}).sum(0)", 0)
        spread = w.let(f"{weights}.repeat_interleave({lengths}, output_size={w.pick([N, None])})", 0)
        step = w.pick(["", "", ".sqrt()", ".reciprocal()"])
        return w.let(f"{packed} {w.pick('*/')} {spread}{step}[:, None]")
    lengths, weights = [w.size() - 1 for _ in range(count)], w.operand(count)
    packed = w.let(f"{w.operand(w.pick([N, sum(lengths) + 2]), 3)}.clone()")
    for place, length in enumerate(lengths):
        start = sum(lengths[:place]) + w.chance(0.1)
        w.run(f"{packed}[{start}:{start + length}] *= {weights}[{place}].detach()")
        w.disturbed(packed) if w.chance(0.05) else None
    return packed


def reduced_away(w):
    """A large tensor, any steps on it, and one or two reductions."""
    columns, depth = w.pick([7, 8, N]), w.pick([1, 2, 3])
    x, y = w.operand(*w.pick([(), (), (2,)]), N, depth), w.operand(columns, depth)
    makers = ["{} @ {}.T", "F.linear({}, {}).tanh()", "({}[..., None, :] - {}).square().sum(-1)"]
    large = w.let(w.pick(makers).format(x, y))
    for _ in range(w.random.randrange(3)):
        moves = [
            "{}.softmax(-1)",
            "{}.log_softmax(-2)",
            "{}.cumsum(-1)",
            "{}[..., 1:, :]",
            "{}.mT",
            "{}.tril(1)",
        ]
        moves += ["{}.flatten(0, -2)", "{0} * {0}.amax(-1, keepdim=True)", "{0} - {0}.mean()", "{}.sigmoid()"]
        large = w.let(w.pick(moves).format(large), 0.2)
    ends = []
    for _ in range(w.pick([1, 1, 2])):
        reductions = ["{}.sum({})", "{}.mean({})", "{}.amax({})", "{}.min({}).values", "{}.logsumexp({})"]
        reductions += ["{}.topk(1, {}).values", "{}.square().sum({}, keepdim=True)"]
        shape, end = w.shape(large), w.pick(reductions).format(large, w.pick([-1, -2]))
        if len(shape) == 2 and w.chance(0.3):
            labels = f"torch.arange(len({large})) % {large}.shape[1]"
            options = w.pick(["", "ignore_index=1", "reduction='none'", "label_smoothing=0.1"])
            end = f"F.cross_entropy({large}, {labels}, {options})"
        ends.append(w.let(end))
    w.outputs += ends[1:]
    return ends[0]


PATTERNS = [
    *[reduced_away] * 3,
    *[plain] * 5,
    *[window_attention] * 3,
    *[any_attention] * 2,
    *(differences, divided_scores, lookup, outer_product, band, band_of_weights, band_of_slices),
    *(relative_positions, segments),
]
