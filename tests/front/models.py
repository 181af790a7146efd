import linecache

import torch
from torch import nn


class Outer(nn.Module):
    def __init__(self, channels=4, out=3):
        super().__init__()
        self.out = nn.Linear(channels * channels, out)

    def forward(self, a, b):
        outer = torch.einsum("...bac,...dae->...bdce", a, b)
        return self.out(outer.flatten(-2))


def outer_inputs(length=5, depth=6, channels=4, **where):
    return tuple(torch.randn(length, depth, channels, **where) for _ in range(2))


def source_line(found):
    return linecache.getline(found.file, found.line).strip()


def from_dynamo(model, *inputs, dynamic=False):
    """The graph, and the inputs that it is called with."""
    found = []

    def backend(gm, example_inputs):
        found.append(gm)
        return lambda *given: (found.append(given), gm(*given))[1]

    torch.compile(model, backend=backend, dynamic=dynamic, fullgraph=True)(*inputs)
    return found
