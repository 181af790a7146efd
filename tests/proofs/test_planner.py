"""The planner against every order, and its plans against one einsum."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fxfuse.kernels.contraction.op import as_run, sliced_contraction, slicing_machine
from fxfuse.kernels.contraction.steps import run_plan
from fxfuse.planner.machine import machine_for
from fxfuse.planner.network import Network
from fxfuse.planner.plan import plan_for, ranked_plans
from fxfuse.planner.slicing import least_budget, slicing_for

CPU = torch.device("cpu")
MACHINES = [("cpu", True), ("cpu", False), ("sm_90", True)]


def networks(number, operands, sizes):
    for dice in map(random.Random, range(number)):
        own = [tuple(dice.sample(range(6), dice.randint(1, 3))) for _ in range(operands)]
        present = sorted({label for labels in own for label in labels})
        output = tuple(dice.sample(present, dice.randint(0, min(3, len(present)))))
        yield Network(tuple(own), output, tuple(dice.choices(sizes, k=6)), torch.float64)


def every_order(tensors, free):
    if len(tensors) == 1:
        return [()]
    pairs = itertools.combinations(sorted(tensors), 2)
    return [(pair, *rest) for pair in pairs for rest in every_order(tensors - set(pair) | {free}, free + 1)]


def example(network):
    tensors = [
        torch.randn([network.sizes[n] for n in labels], dtype=torch.float64) for labels in network.operands
    ]
    return tensors, torch.einsum(
        *itertools.chain(*zip(tensors, map(list, network.operands))), list(network.output)
    )


@pytest.mark.parametrize("target, fuses", MACHINES)
def test_every_order_gives_the_same_result(target, fuses):
    for network in networks(40, 4, [2, 3, 5]):
        tensors, want = example(network)
        for order in every_order(set(range(4)), 4):
            plan = plan_for(network, order, machine_for(CPU, target, fuses))
            torch.testing.assert_close(run_plan(plan, tensors), want)


def test_a_plan_counts_the_flops_of_its_matmuls():
    plans = (ranked_plans(x, machine_for(CPU, "cpu", False))[0] for x in networks(600, 3, [2, 3, 5]))
    of_matmuls = [plan for plan in plans if all(step.groups for step in plan.steps)]
    for plan in of_matmuls:
        with FlopCounterMode(display=False) as counter:
            tensors = [
                torch.ones([plan.network.sizes[n] for n in labels]) for labels in plan.network.operands
            ]
            run_plan(plan, tensors)
        assert plan.cost.flops == counter.get_total_flops()
    assert len(of_matmuls) > 10


@pytest.mark.parametrize("target, fuses", MACHINES)
@pytest.mark.parametrize("operands", [3, 4])
def test_of_few_operands_the_cheapest_order_is_chosen(operands, target, fuses):
    """Within 5%, less memory wins."""
    machine, orders = machine_for(CPU, target, fuses), every_order(set(range(operands)), operands)
    for network in networks(30, operands, [4, 32, 256]):
        least = min(plan_for(network, order, machine).cost.seconds for order in orders)
        assert ranked_plans(network, machine)[0].cost.seconds <= 1.05 * least


def test_of_more_operands_an_order_of_the_fewest_flops_is_costed():
    """The search counts a multiply with no sum as two operations, and a plan counts it as one."""
    machine, orders = machine_for(CPU, "cpu", False), every_order(set(range(5)), 5)
    for network in networks(30, 5, [4, 32, 256]):
        least = min(plan_for(network, order, machine).cost.flops for order in orders)
        assert min(plan.cost.flops for plan in ranked_plans(network, machine)) <= 2 * least


def test_the_least_budget_is_met_and_gives_the_same_result():
    machine, sliced = slicing_machine(CPU), 0
    for network in networks(30, 3, [3, 4, 5]):
        tensors, want = example(network)
        budget = least_budget(as_run(network), machine)
        slicing = slicing_for(as_run(network), machine, budget)
        sliced += slicing.blocks > 1
        assert slicing.cost.scratch_bytes <= budget
        torch.testing.assert_close(sliced_contraction(network, tensors, torch.float64, budget), want)
    assert sliced > 20


def test_a_trained_weight_is_not_spread_over_a_long_axis_to_save_page_faults():
    tokens, width, hidden = range(3)
    operands = (tokens, width), (hidden, width), (tokens, hidden)
    network = Network(operands, (tokens, hidden), (2**17, 64, 256), torch.float32, frozenset(range(3)))
    machine = replace(machine_for(CPU, "cpu"), fault_bandwidth=0.3e9)
    assert set(ranked_plans(network, machine)[0].order[0]) == {0, 1}


@pytest.mark.parametrize("trains", [False, True])
def test_a_gradient_does_not_reach_a_batched_product_with_its_batch_innermost(trains):
    z, u, v, i, w = range(5)
    operands, trained = ((z, u, i), (z, v, i), (u, v, w)), frozenset(range(3 * trains))
    network = Network(operands, (w, z), (4096, 16, 16, 5, 16), torch.float32, trained)
    last = plan_for(network, ((0, 1), (3, 2)), machine_for(CPU, "cpu", False)).steps[-1]
    assert last.groups.rows == ((z,) if trains else (w,))


@pytest.mark.parametrize(
    ("operands", "output", "sizes", "budget"),
    [
        (((0, 1, 2), (0, 3, 2), (0, 3, 4), ()), (0, 1, 4), (2, 90, 8, 90, 8), 908),
        (((2, 0), (4, 1, 0), (3, 0, 4)), (1, 2), (8, 90, 32, 8, 90), 2000),
    ],
)
def test_a_budget_that_a_release_met_is_still_met(operands, output, sizes, budget):
    network = Network(operands, output, sizes, torch.float32)
    assert slicing_for(network, slicing_machine(CPU), budget).cost.scratch_bytes <= budget
