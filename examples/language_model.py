"""A small language model's training step under eager PyTorch, `torch.compile` and `fxfuse.optimize`.

python examples/language_model.py
fxfuse explain examples/language_model.py:build --backward --target h100
"""

import torch
import torch.nn.functional as F
from rich.console import Console
from torch import Tensor, nn

import fxfuse
from fxfuse.device.meters import default_device, describe_machine
from fxfuse.measure.compare import compare, three_ways
from fxfuse.render.measurements import measurements_text


class LanguageModel(nn.Module):
    def __init__(self, words: int, width: int = 256, heads: int = 4) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
        self.qkv, self.norm, self.heads = nn.Linear(width, 3 * width), nn.LayerNorm(width), heads

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        logits = self.head(self.norm(x)).float()
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def build(batch: int = 8, words: int = 32000) -> tuple[nn.Module, tuple[Tensor, ...]]:
    return LanguageModel(words), (torch.randint(words, (batch, 512)),)


def main(batch: int = 8) -> None:
    device = default_device()
    torch.manual_seed(0)
    model, (tokens,) = build(batch)
    model, inputs = model.to(device), (tokens.to(device),)

    console = Console(soft_wrap=True)
    console.print(fxfuse.explain(model, inputs), end="\n\n")
    with console.status("measuring") as status:
        step = {"backward": True, "parameters": model.parameters(), "rounds": 2}
        measured = compare(three_ways(model), inputs, device=device, progress=status.update, **step)
    console.print(measurements_text(measured, describe_machine(device)))


if __name__ == "__main__":
    main()
