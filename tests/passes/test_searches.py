"""A walk or a search takes few steps, however long the loop or the sequence. Past its cap it says so."""

import pytest
import torch

import fxfuse
from fxfuse.ir.index import Index
from fxfuse.passes.prove.sample import Sample
from tests.passes.harness import rewritten_like_eager

N = 24


@pytest.fixture
def indices_made(monkeypatch):
    """Every walk and proof makes indices, so their number measures the work."""
    made, make = [], Index.__init__
    monkeypatch.setattr(Index, "__init__", lambda *args: made.append(1) or make(*args))
    return made


def looped(turn, start, turns):
    for place in range(turns):
        start = turn(start, place)
    return start


def gap():
    return torch.arange(N)[:, None] - torch.arange(N)


def under(visible, q, k, v):
    return (q @ k.mT).masked_fill(~visible, -torch.inf).softmax(-1) @ v


LOOPS = {
    "rolls": lambda n, q, k, v, keep: under(looped(lambda x, _: x & x.roll(1, -1), keep, n), q, k, v),
    "doubling rolls": lambda n, q, k, v, keep: under(
        looped(lambda x, i: x | x.roll(3**i, -1), keep, n), q, k, v
    ),
    "transposes": lambda n, q, k, v, keep: under(
        looped(lambda x, _: (x | keep) & (x.T | ~keep), gap() < 3, n), q, k, v
    ),
    "choices": lambda n, q, k, v, keep: under(
        looped(lambda x, _: x.where(x.T, ~x), keep ^ keep[:, None].flip(0), n), q, k, v
    ),
    "sums of positions": lambda n, q, k, v, keep: under(looped(lambda x, _: x + x, gap(), n) < 9, q, k, v),
    "folds": lambda n, q, k, v, keep: under(looped(lambda x, _: (x - 2).abs(), gap(), n) < 9, q, k, v),
    "many folds": lambda n, q, k, v, keep: under(sum((gap() - i).abs() for i in range(n)) < 999, q, k, v),
    "numbers": lambda n, q, k, v, keep: (
        (q @ k.mT + looped(lambda x, _: x + x.flip(0), keep.float(), n)).softmax(-1) @ v
    ),
    "support": lambda n, q, k, v, keep: looped(lambda x, _: x.tril(2) + x.T, (q @ k.mT).triu(-1), n) @ v,
    "pointers": lambda n, q, k, v, keep: (
        (q @ k.mT).gather(1, looped(lambda x, _: x[x], keep.cumsum(0) - 1, n).expand(N, N)) * keep
    ),
    "shuffles": lambda n, q, k, v, keep: under(
        looped(lambda x, _: x.view(9, 64).T.reshape(N, N).roll(1, 0), gap() < 3, n), q, k, v
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_that_reads_a_value_twice(name, indices_made):
    def work(turns):
        indices_made.clear()
        inputs = *torch.randn(3, N, 4, dtype=torch.float64), torch.arange(N) < 20
        rewritten_like_eager(lambda *x: LOOPS[name](turns, *x), *inputs, gradients=False)
        return len(indices_made)

    assert work(30) < min(10 * work(12) + 1000, 300_000)


def test_a_search_that_stops_at_its_cap_says_so():
    inputs = *torch.randn(3, N, 4), torch.arange(N) < 20
    rewritten = rewritten_like_eager(lambda *x: LOOPS["folds"](20, *x), *inputs)
    assert "stopped at its limit" in rewritten.reasons("window_attention")


@pytest.mark.parametrize(
    "mask, summary",
    [
        (lambda x: x.tril(), None),
        (lambda x: x.tril(2).triu(-5), "8 diagonals"),
        (lambda x: x.tril(-50_000).triu(-70_000), "20001 diagonals"),
        (lambda x: x.tril(10**6).triu(-(10**6)), "stopped at its limit"),
    ],
)
def test_a_band_is_sought_at_few_keys(mask, summary, monkeypatch):
    sizes, sample = [], Sample.__init__
    monkeypatch.setattr(
        Sample,
        "__init__",
        lambda *x: sizes.extend(getattr(y, "size", 1) for y in x[2].values()) or sample(*x),
    )
    inputs = torch.empty(3, 10**7, 16, device="meta").unbind()
    report = fxfuse.explain(lambda q, k, v: mask(q @ k.mT) @ v, inputs, force=True)
    told = [x.summary for x in report.rewrites if x.kind == "band"] + [
        x.reason for x in report.declined if x.kind == "band"
    ]
    assert max(sizes) < 10**5 and (summary in told[0] if summary else not told)
