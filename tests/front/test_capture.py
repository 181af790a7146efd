"""What `optimize` keeps in one graph, or symbolic, where `torch.compile` does not."""

import numpy
import opt_einsum
import pytest
import torch
from torch.testing import assert_close

import fxfuse
from tests.front.models import source_line


def scale_segments(packed, weights, lengths):
    return packed * weights.repeat_interleave(lengths)


@pytest.mark.parametrize("contract", [torch.einsum, opt_einsum.contract], ids=["torch", "opt_einsum"])
def test_a_contraction_of_three_operands_stays_symbolic_in_one_graph(contract, compiled_graphs):
    def chain(x, a, b):
        return contract("bi,ij,jk->bk", x.sin(), a, b).cos()

    fast = fxfuse.optimize(chain, lower="eager")
    for batch in range(5, 17):
        inputs = torch.randn(batch, 3), torch.randn(3, 4), torch.randn(4, 2)
        assert_close(fast(*inputs), chain(*inputs))
    assert len(compiled_graphs) == 2


@pytest.mark.filterwarnings("ignore:Dynamo")
def test_opt_einsum_still_gives_numpy_arrays_for_numpy_arrays():
    fast = fxfuse.optimize(lambda x: opt_einsum.contract("ij,jk->ik", x, x), lower="eager")
    assert isinstance(fast(numpy.eye(2)), numpy.ndarray)


def test_new_segment_lengths_do_not_break_the_graph_and_new_totals_recompile_once(compiled_graphs):
    fast = fxfuse.optimize(scale_segments, lower="eager")
    for lengths, graphs in (([3, 0, 4], 1), ([1, 5, 1], 1), ([9, 0, 0], 2), ([2, 4, 6], 2)):
        inputs = torch.randn(sum(lengths)), torch.randn(3), torch.tensor(lengths)
        assert_close(fast(*inputs), scale_segments(*inputs))
        assert len(compiled_graphs) == graphs


def test_only_the_repeat_whose_size_stays_unknown_breaks_the_graph():
    def stretch_then_convolve(packed, weights, lengths):
        scaled = scale_segments(packed, weights, lengths)
        stretched = weights.repeat_interleave(lengths + 1)  # Inductor cannot convolve a size it does not know
        return torch.conv1d(stretched[None], scaled[None, None])

    inputs = torch.randn(7), torch.randn(2), torch.tensor([3, 4])
    breaks = fxfuse.explain(stretch_then_convolve, inputs).graph_breaks
    (repeat,) = (source_line(each) for each in breaks if "repeat_interleave" in each.reason)
    assert repeat.startswith("stretched")
    assert_close(
        fxfuse.optimize(stretch_then_convolve, lower="eager")(*inputs), stretch_then_convolve(*inputs)
    )


def test_torch_compile_is_left_as_it_was():
    inputs = torch.randn(7), torch.randn(2), torch.tensor([3, 4])
    fxfuse.optimize(scale_segments, lower="eager")(*inputs)
    graphs = []
    torch.compile(scale_segments, backend=lambda gm, _: graphs.append(gm.code) or gm)(*inputs)
    assert graphs and not any("repeat_interleave" in code for code in graphs)
