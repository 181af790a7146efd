"""An RNN-T loss on packed logits, whose backward scales its gradients in place with `segment_mul_`.

python examples/rnnt_loss.py

Utterance b has T frames and U labels, and takes T * (U + 1) rows of the packed logits, frame by frame.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fxfuse.ops import segment_mul_

BLANK = 0


def lattice_loss(log_probs: Tensor, labels: Tensor) -> Tensor:
    """The negative log of the sum over all alignments. `log_probs` is [T, U + 1, vocabulary]."""
    blank = log_probs[..., BLANK]
    label = log_probs[:, torch.arange(len(labels)), labels]
    emitted = torch.nn.functional.pad(label.cumsum(1), (1, 0))  # the first u labels, all at frame t
    alpha = emitted[0]
    for frame in range(1, len(log_probs)):
        alpha = emitted[frame] + (alpha + blank[frame - 1] - emitted[frame]).logcumsumexp(0)
    return -(alpha[-1] + blank[-1, -1])


class PackedRnntLoss(torch.autograd.Function):
    """One loss for each utterance. It computes the gradients in the forward pass."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: list[Tensor], frames: list[int]) -> Tensor:
        ctx.lengths = [count * (len(own) + 1) for count, own in zip(frames, labels)]
        gradients, losses = torch.empty_like(logits), []
        for rows, out, own in zip(logits.split(ctx.lengths), gradients.split(ctx.lengths), labels):
            with torch.enable_grad():
                leaf = rows.detach().requires_grad_()
                loss = lattice_loss(leaf.log_softmax(-1).unflatten(0, (-1, len(own) + 1)), own)
            out.copy_(torch.autograd.grad(loss, leaf)[0])
            losses.append(loss.detach())
        ctx.save_for_backward(gradients)
        return torch.stack(losses)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor, None, None]:
        # The gradients are the largest tensor of the job, so no second one is made. Autograd sees
        # the write, and refuses to run this backward twice.
        (gradients,) = ctx.saved_tensors
        return segment_mul_(gradients, grad_losses, lengths=ctx.lengths), None, None


def pack(padded: Tensor, labels: list[Tensor], frames: list[int]) -> Tensor:
    """From [batch, most frames, most labels + 1, vocabulary]."""
    return torch.cat(
        [x[:count, : len(own) + 1].flatten(0, 1) for x, own, count in zip(padded, labels, frames)]
    )


def padded_losses(padded: Tensor, labels: list[Tensor], frames: list[int]) -> Tensor:
    """The textbook recursion, cell by cell over the whole padded batch."""
    log_probs, targets = padded.log_softmax(-1), torch.nn.utils.rnn.pad_sequence(labels, batch_first=True)
    batch, blank = torch.arange(len(padded)), log_probs[..., BLANK]
    alpha: dict[tuple[int, int], Tensor] = {}
    for t in range(padded.shape[1]):
        for u in range(padded.shape[2]):
            ways = [alpha[t - 1, u] + blank[:, t - 1, u]] if t else []
            ways += [alpha[t, u - 1] + log_probs[batch, t, u - 1, targets[:, u - 1]]] if u else []
            alpha[t, u] = torch.stack(ways).logsumexp(0) if ways else padded.new_zeros(len(padded))
    ends = [(count - 1, len(own)) for count, own in zip(frames, labels)]
    return -torch.stack([alpha[end][b] + blank[b][end] for b, end in enumerate(ends)])


def main() -> None:
    torch.manual_seed(0)
    frames, vocabulary = [12, 5, 9, 3], 30
    labels = [torch.randint(1, vocabulary, (count,)) for count in (6, 2, 0, 4)]
    padded = torch.randn(len(frames), 12, 7, vocabulary, dtype=torch.float64, requires_grad=True)
    weights = torch.rand(len(frames), dtype=torch.float64)

    packed = pack(padded, labels, frames)
    results = PackedRnntLoss.apply(packed, labels, frames), padded_losses(padded, labels, frames)
    gradients = [torch.autograd.grad(losses @ weights, padded)[0] for losses in results]
    print(f"{len(packed)} packed rows in place of {padded[..., 0].numel()} padded ones")
    for name, (ours, theirs) in (("losses", results), ("gradients", gradients)):
        print(f"largest difference in the {name}: {(ours - theirs).abs().max():.1e}")


if __name__ == "__main__":
    main()
