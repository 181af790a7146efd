"""The `steps` suite: whole calls of other people's models, with random weights and a padded batch.

The protein blocks have their published widths. At the "cpu" size the others are cut to one or two narrow
layers, so that a long input fits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import models, proteins
from benchmarks.case import Case, Setting, Subject, named_sizes, stock_ways
from benchmarks.models import HEAD_SIZE, FirstResult
from benchmarks.peers import Peers

FEW_WORDS = 1000


def _subject(net: Any, **inputs: Tensor) -> Subject:
    return Subject(FirstResult(net, *inputs), tuple(inputs.values()))


def _text(length: int, words: int = FEW_WORDS, batch: int = 2) -> dict[str, Tensor]:
    keep = torch.ones(batch, length, dtype=torch.long)
    keep[-1, -length // 5 :] = 0
    return {"input_ids": torch.randint(5, words, (batch, length)), "attention_mask": keep}


def _decoder(width: int, layers: int, words: int = FEW_WORDS) -> dict[str, Any]:
    shape = {"num_key_value_heads": max(width // HEAD_SIZE // 2, 1), "head_dim": HEAD_SIZE}
    tokens = {"vocab_size": words, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
    return (
        models.widths(width, layers) | shape | tokens | {"intermediate_size": 2 * width, "use_cache": False}
    )


def gemma3_loss(length: int, width: int, layers: int, words: int) -> Subject:
    from transformers import Gemma3ForCausalLM, Gemma3TextConfig

    net = Gemma3ForCausalLM(Gemma3TextConfig(**_decoder(width, layers, words), sliding_window=length // 4))
    text = _text(length, words)
    return _subject(net, **text, labels=text["input_ids"].where(text["attention_mask"] == 1, -100))


def mistral(length: int, width: int, layers: int, window: int, *, is_packed: bool = False) -> Subject:
    from transformers import MistralConfig, MistralModel

    net = MistralModel(MistralConfig(**_decoder(width, layers), sliding_window=window))
    net.gradient_checkpointing_enable()
    text = _text(length)
    if is_packed:
        places = torch.arange(length).repeat(2, 1) % (length // 4 - 7)
        text = {"input_ids": text["input_ids"], "position_ids": places}
    return _subject(net, **text)


def gpt_oss(length: int, width: int, layers: int, window: int) -> Subject:
    from transformers import GptOssConfig, GptOssModel

    experts = {"intermediate_size": width // 4, "num_local_experts": 2, "num_experts_per_tok": 1}
    config = GptOssConfig(**_decoder(width, layers) | experts, sliding_window=window)
    return _subject(GptOssModel(config), **_text(length))


def t5(length: int, width: int, layers: int) -> Subject:
    from transformers import T5Config, T5EncoderModel

    config = T5Config(
        vocab_size=FEW_WORDS,
        d_model=width,
        d_ff=2 * width,
        num_layers=layers,
        num_heads=width // HEAD_SIZE,
        dropout_rate=0.0,
    )
    return _subject(T5EncoderModel(config), **_text(length))


def wav2vec2_bert(length: int, width: int, layers: int) -> Subject:
    from transformers import Wav2Vec2BertConfig, Wav2Vec2BertModel

    config = Wav2Vec2BertConfig(
        **models.widths(width, layers),
        intermediate_size=2 * width,
        position_embeddings_type="relative",
        conformer_conv_dropout=0.0,
        layerdrop=0.0,
        apply_spec_augment=False,
    )
    frames, keep = torch.randn(2, length, 160), _text(length)["attention_mask"]
    return _subject(Wav2Vec2BertModel(config), input_features=frames, attention_mask=keep)


def bert(length: int, width: int, layers: int, batch: int) -> Subject:
    """Short inputs, where there is no huge temporary."""
    from transformers import BertConfig, BertModel

    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = BertConfig(
        **models.widths(width, layers), **no_dropout, intermediate_size=4 * width, vocab_size=FEW_WORDS
    )
    return _subject(BertModel(config, add_pooling_layer=False), **_text(length, batch=batch))


class Row(NamedTuple):
    builder: Callable[..., Subject]
    tiny: tuple[int, ...]
    cpu: tuple[int, ...]
    gpu: tuple[int, ...]
    passes: tuple[bool, ...] = (True,)
    peers: Callable[[bool], Peers] = lambda _: {}


_BOTH = False, True
_MISTRAL = (64, 64, 1, 8), (4096, 256, 2, 256), (16384, 2048, 4, 1024)
ROWS = {
    "evoformer": Row(proteins.evoformer, (12, 4), (192, 64), (384, 128), _BOTH, proteins.peers),
    "boltz_msa": Row(proteins.boltz_msa, (12, 4), (192, 256), (384, 1024), _BOTH, proteins.peers),
    "sam": Row(models.sam, (96, 64, 4, 2), (1024, 192, 14, 2), (1024, 768, 14, 3), _BOTH),
    "longformer": Row(
        models.longformer, (32, 64, 8, 1, 50), (4096, 256, 512, 1, 1000), (16384, 768, 512, 2, 1000), _BOTH
    ),
    "gemma3_loss": Row(gemma3_loss, (32, 64, 1, 200), (1024, 256, 2, 65536), (4096, 1152, 6, 262144)),
    "mistral_checkpointed": Row(mistral, *_MISTRAL),
    "mistral_packed": Row(partial(mistral, is_packed=True), *_MISTRAL),
    "gpt_oss": Row(gpt_oss, (32, 64, 2, 8), (2048, 256, 2, 128), (4096, 2048, 2, 128)),
    "t5": Row(t5, (32, 64, 1), (2048, 256, 2), (4096, 1024, 4)),
    "wav2vec2_bert": Row(wav2vec2_bert, (32, 64, 1), (2000, 256, 1), (3000, 1024, 2)),
    "bert": Row(bert, (16, 64, 1, 2), (128, 768, 2, 8), (128, 768, 12, 64)),
}  # fmt: skip


def cases(setting: Setting) -> Iterator[Case]:
    dtype = torch.bfloat16 if setting.on_gpu else torch.float32
    for name, row in ROWS.items():
        sizes = named_sizes(row.builder, getattr(row, setting.size))
        for training in row.passes:
            entrants = stock_ways(setting, training) | row.peers(training)
            yield Case("steps", name, training, row.builder, sizes, dtype, entrants, apart=setting.on_gpu)
