"""The `models` suite: transformers' own code with random weights, on one unpadded input.

At the "gpu" size the models are as published. At the "cpu" size they have the published widths, but fewer
layers, a small vocabulary and mostly shorter inputs.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.case import COMPILED, EAGER, Case, Entrant, Setting, Subject, named_sizes, stock_ways
from fxfuse.measure.step import Contender

HEAD_SIZE = 64


class FirstResult(nn.Module):
    """Gives the inputs to `net` under these names, and returns its first result."""

    def __init__(self, net: Any, *names: str) -> None:
        super().__init__()
        self.net, self.names = net, names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.net(**dict(zip(self.names, inputs)))[0]


def widths(width: int, layers: int) -> dict[str, int]:
    return {"hidden_size": width, "num_attention_heads": width // HEAD_SIZE, "num_hidden_layers": layers}


def esmfold2_outer(length: int, depth: int) -> Subject:
    from transformers.models.esmfold2.modeling_esmfold2 import EsmFold2Config, EsmFold2OuterProductMean

    net = EsmFold2OuterProductMean(EsmFold2Config())
    net.norm.float()  # as transformers keeps it when it loads the model in bf16
    return Subject(net, (torch.randn(1, length, depth, net.hidden_size), torch.rand(1, length, depth) > 0.1))


def _longformer_config(length: int, width: int, window: int, layers: int, dropout: float, **more: int) -> Any:
    from transformers import LongformerConfig

    return LongformerConfig(
        **widths(width, layers),
        intermediate_size=4 * width,
        attention_window=[window] * layers,
        max_position_embeddings=length + 2,
        attention_probs_dropout_prob=dropout,
        hidden_dropout_prob=dropout,
        **more,
    )


def longformer_layer(length: int, width: int, window: int) -> Subject:
    from transformers.models.longformer.modeling_longformer import LongformerLayer

    layer = LongformerLayer(_longformer_config(length, width, window, layers=1, dropout=0.0))
    mask = torch.zeros(1, length)
    inputs = torch.randn(1, length, width), mask.bool(), mask
    return Subject(_LocalLayer(layer), inputs)


class _LocalLayer(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, states: Tensor, is_padding: Tensor, mask: Tensor) -> Tensor:
        return self.layer(states, mask.detach(), is_padding, is_global_attn=False)[0]


def longformer(
    length: int,
    width: int,
    window: int,
    layers: int,
    words: int,
    *,
    is_global: bool = False,
    dropout: float = 0.0,
) -> Subject:
    from transformers import LongformerModel

    config = _longformer_config(length, width, window, layers, dropout, vocab_size=words)
    inputs = {"input_ids": torch.randint(5, words, (1, length))}
    if is_global:
        inputs["global_attention_mask"] = (torch.arange(length) == 0).long()[None]
    net = FirstResult(LongformerModel(config, add_pooling_layer=False), *inputs)
    return Subject(net, tuple(inputs.values()), is_random=dropout > 0)


def sam(length: int, width: int, window: int, layers: int) -> Subject:
    """`length` is the image's side in pixels. Every third layer is global, and so is the last."""
    from transformers import SamVisionConfig, SamVisionModel

    config = SamVisionConfig(
        **widths(width, layers),
        mlp_dim=4 * width,
        image_size=length,
        window_size=window,
        global_attn_indexes=list(range(layers - 1, -1, -3))[::-1],
        initializer_range=0.02,
    )
    net = SamVisionModel(config)
    for name, table in net.named_parameters():
        if "rel_pos" in name:  # they start at zero, which would hide a wrong bias
            nn.init.normal_(table, std=0.02)
    return Subject(FirstResult(net, "pixel_values"), (torch.randn(1, 3, length, length),))


def modernbert(length: int, width: int, window: int, layers: int, words: int) -> Subject:
    from transformers import ModernBertConfig, ModernBertModel

    config = ModernBertConfig(
        **widths(width, layers),
        **{f"{name}_token_id": index for index, name in enumerate(("pad", "bos", "eos", "cls", "sep"))},
        intermediate_size=3 * width // 2,
        local_attention=window,
        max_position_embeddings=length,
        vocab_size=words,
    )
    return Subject(FirstResult(ModernBertModel(config), "input_ids"), (torch.randint(5, words, (1, length)),))


class Model(NamedTuple):
    """`modes` are the attention implementations that the peers try besides the default."""

    kinds: tuple[str, ...]
    builder: Callable[..., Subject]
    tiny: tuple[int, ...]
    cpu: tuple[int, ...]
    gpu: tuple[int, ...]
    modes: tuple[str, ...] = ()
    passes: tuple[bool, ...] = (False, True)


_BANDS = "band", "window_attention", "attention"
_LONGFORMER = (32, 64, 8, 1, 50), (2048, 768, 512, 1, 1000), (4096, 768, 512, 12, 50265)
MODELS: Mapping[str, Model] = {
    "esmfold2_outer": Model(("outer_linear",), esmfold2_outer, (12, 9), (192, 128), (768, 512)),
    "sam": Model(("rel_pos",), sam, (96, 64, 4, 2), (512, 768, 14, 2), (1024, 768, 14, 12), ("eager",)),
    "modernbert": Model(
        ("window_attention",), modernbert,
        (32, 64, 8, 2, 50), (2048, 768, 128, 3, 1000), (8192, 768, 128, 22, 50368),
        ("eager", "flex_attention"),
    ),
    "longformer_layer": Model(_BANDS, longformer_layer, (32, 64, 8), (4096, 768, 512), (4096, 768, 512)),
    "longformer": Model(_BANDS, longformer, *_LONGFORMER),
    "longformer_global": Model(_BANDS, partial(longformer, is_global=True), *_LONGFORMER),
    "longformer_dropout": Model(_BANDS, partial(longformer, dropout=0.1), *_LONGFORMER, passes=(True,)),
}  # fmt: skip


def _in_mode(entrant: Entrant, mode: str) -> Entrant:
    def make(subject: Subject) -> Contender:
        wrapper: Any = subject.model
        config = copy.deepcopy(wrapper.net.config)
        config._attn_implementation = mode
        with torch.device(subject.args[0].device):
            twin = type(wrapper.net)(config)
        twin.load_state_dict(wrapper.net.state_dict(keep_vars=True), assign=True)  # the same parameters
        return entrant.make(replace(subject, model=FirstResult(twin, *wrapper.names).train(wrapper.training)))

    return entrant._replace(make=make)


def _entrants(model: Model, setting: Setting) -> dict[str, Entrant]:
    entrants = stock_ways(setting)
    for mode in model.modes:
        if mode == "eager":
            entrants[f"{EAGER}, eager attention"] = _in_mode(entrants[EAGER], mode)
        if mode == "eager" or setting.on_gpu:  # FlexAttention has no backward on a CPU
            entrants[f"{COMPILED}, {mode.removesuffix('_attention')} attention"] = _in_mode(
                entrants[COMPILED], mode
            )
    return entrants


def cases(setting: Setting) -> Iterator[Case]:
    dtype = torch.bfloat16 if setting.on_gpu else torch.float32
    for name, model in MODELS.items():
        sizes = named_sizes(model.builder, getattr(model, setting.size))
        entrants = _entrants(model, setting)
        for training in model.passes:
            yield Case("models", name, training, model.builder, sizes, dtype, entrants, setting.on_gpu)
