"""What is rewritten by default: the trade of time for memory, and the peak."""

import pytest
import torch
import torch.nn.functional as F
from torch import einsum

import fxfuse
from fxfuse.device.meters import peak_bytes
from fxfuse.planner.choice import Trade
from fxfuse.planner.cost import Cost
from fxfuse.planner.machine import fixed_machine
from fxfuse.planner.network import Network
from fxfuse.planner.plan import ranked_plans
from fxfuse.units import MIB

CPU = fixed_machine("cpu")


def meta(*shapes, dtype=torch.float32, trains=False):
    return [torch.empty(shape, dtype=dtype, device="meta", requires_grad=trains) for shape in shapes]


def cost(seconds, held, saved=0):
    return Cost(seconds, scratch_bytes=held * MIB, saved_bytes=saved * MIB)


@pytest.mark.parametrize(
    ("before", "after", "pays"),
    [
        (cost(1, 0), cost(0.7, 30), {"memory", "time"}),
        (cost(1, 100), cost(1, 40), {"memory", "time"}),
        (cost(1, 128), cost(1.5, 64), {"memory"}),
        (cost(1, 100, saved=64), cost(1.4, 90), {"memory"}),
        (cost(1, 128), cost(1.6, 0), set()),
        (cost(1, 63), cost(1.1, 0), set()),
        (cost(1, 1000), cost(1.1, 600), set()),
        (cost(1, 100), cost(0.1, 200), set()),
        (cost(1, 100), cost(0.1, 100, saved=20), set()),
    ],
)
def test_what_pays(before, after, pays):
    assert {prefer for prefer in ("memory", "time") if Trade(before, after, CPU).pays(prefer)} == pays


def outer_layer(a, b, weight):
    return F.linear(einsum("imc,jme->ijce", a, b).flatten(-2), weight)


@pytest.mark.parametrize("target", ["cpu", "sm_80", "sm_90"])
@pytest.mark.parametrize(("residues", "sequences"), [(256, 128), (384, 512), (768, 5120)])
def test_the_outer_product_goes_in_training(residues, sequences, target):
    dtype = torch.float32 if target == "cpu" else torch.bfloat16
    tensors = meta(*[(residues, sequences, 32)] * 2, (128, 1024), dtype=dtype, trains=True)
    assert [x.kind for x in fxfuse.explain(outer_layer, tensors, target=target).rewrites] == ["outer_linear"]


def test_the_report_gives_the_price_or_the_option_that_would_pay_it():
    tensors = meta(*[(256, 2048, 32)] * 2, (128, 1024), trains=True)
    (rewrite,) = fxfuse.explain(outer_layer, tensors).rewrites
    assert "MiB at a price in time: an estimated" in rewrite.notes[0]
    report = fxfuse.explain(outer_layer, tensors, prefer="time")
    assert not report.rewrites
    assert "it would free" in report.declined[0].reason and 'prefer="memory"' in report.declined[0].reason


def test_what_the_turns_of_a_loop_save_adds_up():
    def in_chunks(a, b, weight):
        return torch.cat([outer_layer(rows, b, weight).relu() for rows in a.split(16)])

    b, weight = meta((256, 512, 32), (128, 1024), trains=True)
    for turns, rewrites in ((8, 8), (1, 0)):
        report = fxfuse.explain(in_chunks, (*meta((16 * turns, 512, 32), trains=True), b, weight))
        assert [x.kind for x in report.rewrites] == ["outer_linear"] * rewrites


@pytest.mark.parametrize("repeats", [False, True])
@torch.no_grad()
def test_a_layer_over_a_shared_table_leaves_the_scores_where_they_lie(repeats):
    def position_scores(q, table, weight):
        keys = F.linear(table.repeat(8, 1, 1) if repeats else table, weight).unflatten(-1, (8, 64))
        return (q.transpose(1, 2) @ keys.permute(0, 2, 3, 1)).exp()

    report = fxfuse.explain(
        position_scores, meta((8, 1000, 8, 64), (1, 1999, 512), (512, 512)), target="sm_90"
    )
    assert all(x.bytes_after <= x.bytes_before < 200 * MIB for x in report.rewrites)
    assert not repeats or any("MiB more" in x.reason and "force=True" in x.reason for x in report.declined)


@pytest.mark.parametrize("trains", [False, True])
def test_a_tensor_that_scales_a_shared_product_does_not_raise_the_peak(trains):
    def pyramid(a, b):
        levels = [(a.mT @ b).view(1024, 1, 32, 32) / torch.tensor(64.0).sqrt()]
        return [*levels, F.avg_pool2d(levels[0], 2), F.avg_pool2d(levels[0], 4)]

    def step(model):
        levels = model(*tensors)
        return trains and torch.autograd.grad(levels, tensors, [x.detach() for x in levels])

    tensors = [torch.randn(1, 64, 1024, requires_grad=trains) for _ in range(2)]
    fast = fxfuse.optimize(pyramid, lower="eager", force=True, disable="stream")
    step(fast)
    eager, ours = (
        peak_bytes(lambda model=model: step(model), torch.device("cpu")) for model in (pyramid, fast)
    )
    assert ours <= eager / (1 if trains else 1.4)


def by_einsum(x, weights, at):
    return einsum("ti,tio->to", x, weights[at])


def by_bmm(x, weights, at):
    return torch.bmm(x[:, None], weights[at]).squeeze(1)


def by_sum(x, weights, at):
    return (x[..., None] * weights[at]).sum(1)


def experts(layer, trains):
    def gated(x, gate, up, down, at):
        return layer(F.silu(layer(x, gate, at)) * layer(x, up, at), down, at)

    floats = meta((512, 256), (8, 256, 256), (8, 256, 256), (8, 256, 256), trains=trains)
    return fxfuse.explain(gated, (*floats, *meta((512,), dtype=torch.long)))


@pytest.mark.parametrize("layer", [by_einsum, by_bmm, by_sum])
def test_a_gather_that_inductor_fuses_is_left_alone(layer):
    assert not experts(layer, trains=False).rewrites


def test_a_fused_gather_is_costed_by_its_indices_and_not_its_rows():
    tensors = (*meta((512, 256), (2, 256, 256)), *meta((512,), dtype=torch.long))
    (rewrite,) = fxfuse.explain(by_sum, tensors, force=True, disable="stream").rewrites
    assert rewrite.flops_before == 2 * 512 * 256 * 256 + 512


def test_in_training_each_gathered_weight_is_looked_up_on_its_own():
    rewrites = experts(by_einsum, trains=True).rewrites
    assert [x.implementation.count("lookup") for x in rewrites] == [1, 1, 1]
    assert all(x.flops_after <= 9 * x.flops_before for x in rewrites)


def test_a_loop_that_gives_no_whole_vectors_is_costed_as_slow():
    def seconds(weights, result):
        network = Network(((0, 1), weights), result, (4096, 64, 64), torch.float32)
        return ranked_plans(network, CPU)[0].cost.seconds

    narrow = Network(((0, 1), (0, 1, 2)), (0, 2), (4096 * 16, 64, 4), torch.float32)
    assert ranked_plans(narrow, CPU)[0].cost.seconds > 3 * seconds((0, 1, 2), (0, 2))


@pytest.mark.parametrize(("batch", "kinds"), [(1, []), (4, ["rel_pos"])])
def test_a_sum_is_not_costed_as_a_product_in_training(batch, kinds):
    def biased(scores, rows, columns):
        return (scores.unflatten(-1, (48, 48)) + rows[..., None] + columns[..., None, :]).flatten(-2)

    tensors = meta((2, batch, 1024, 48 * 48), *[(2, batch, 1024, 48)] * 2, trains=True)
    assert [x.kind for x in fxfuse.explain(biased, tensors, target="cpu").rewrites] == kinds
