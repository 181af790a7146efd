import torch
import torch.nn.functional as F
from torch import nn

import fxfuse
from fxfuse.device.meters import peak_bytes
from fxfuse.errors import MemoryLimitError

CPU = torch.device("cpu")


class Gated(nn.Module):
    def __init__(self, width, dropout=0.0):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(width), dropout
        self.gate, self.up, self.down = (nn.Linear(width, width) for _ in range(3))

    def forward(self, x):
        normed = self.norm(x)
        return x + F.dropout(self.down(self.gate(normed).sigmoid() * self.up(normed)), self.dropout)


class Stack(nn.Module):
    def __init__(self, depth=4, width=32, dropout=0.0, between=lambda: None):
        super().__init__()
        self.layers, self.between = nn.ModuleList(Gated(width, dropout) for _ in range(depth)), between

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            self.between()
        return x


def step(run, model, *inputs):
    torch.manual_seed(1)
    result = run(*inputs)
    wanted = [x for x in (*inputs, *model.parameters()) if x.requires_grad]
    return result.detach(), torch.autograd.grad((result * torch.arange(result.shape[-1]).cos()).sum(), wanted)


def peak_of(run, model, *inputs):
    step(run, model, *inputs)
    return peak_bytes(lambda: step(run, model, *inputs), CPU)


def least_limit(model, *inputs, **options):
    try:
        fxfuse.optimize(model, memory_limit=1, **options)(*inputs)
    except MemoryLimitError as error:
        return error.least_bytes
    raise AssertionError("a limit of one byte was met")
