"""Architectures of transformers and timm at tiny size, with random weights.

`ARCHITECTURES[name]()` gives a model and its keyword arguments.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Inputs = dict[str, Tensor]
Built = tuple[nn.Module, Inputs]

# Each config takes those of these that it has.
TINY = {
    "vocab_size": 50, "max_position_embeddings": 128, "use_cache": False, "sliding_window": 8,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "image_size": 32, "patch_size": 4,
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "embedding_size"], 32),
    **dict.fromkeys(["intermediate_size", "d_ff", "d_inner", "ffn_dim", "mlp_dim"], 48),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 48),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "n_layer"], 2),
    **dict.fromkeys(["encoder_layers", "decoder_layers", "num_decoder_layers"], 1),
    **dict.fromkeys(["num_attention_heads", "num_heads", "n_head", "num_key_value_heads"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["head_dim", "d_kv", "d_head"], 16),
}  # fmt: skip
EAGER = {"attn_implementation": "eager"}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
AUDIO = {
    "conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (3, 3),
    "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2,
}  # fmt: skip


def text() -> Inputs:
    mask = torch.ones(2, 32, dtype=torch.long)
    mask[1, -3:] = 0
    return {"input_ids": torch.randint(3, 50, (2, 32)), "attention_mask": mask}


def text_pair() -> Inputs:
    return text() | {"decoder_input_ids": torch.randint(3, 50, (2, 12))}


def normal(name: str, *shape: int) -> Callable[[], Inputs]:
    return lambda: {name: torch.randn(shape)}


image, waveform = normal("pixel_values", 2, 3, 32, 32), normal("input_values", 2, 120)

# A name is transformers' model type, then any variant after a colon.
TRANSFORMERS: dict[str, tuple[Callable[[], Inputs], dict[str, Any]]] = {
    "bert": (text, {}),
    "albert": (text, EAGER),
    "deberta-v2": (text, {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 8}),
    "xlnet": (text, {}),
    "roformer": (text, {}),
    "convbert": (text, {}),
    "mpnet": (text, {}),
    "fnet": (lambda: {"input_ids": text()["input_ids"]}, {}),
    "esm": (text, {"position_embedding_type": "rotary"}),
    "nystromformer": (text, {"num_landmarks": 32, "segment_means_seq_len": 32, "conv_kernel_size": 5}),
    "big_bird": (text, {"block_size": 2, "num_random_blocks": 1, "num_hidden_layers": 1}),
    "longformer": (text, {"attention_window": 8, "num_hidden_layers": 1}),
    "modernbert": (text, {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}),
    "gpt2": (text, {}),
    "gpt_neo": (text, {"attention_types": [[["global", "local"], 1]], "window_size": 8}),
    "gptj": (text, {"rotary_dim": 8}),
    "bloom": (text, {}),
    "falcon": (text, {}),
    "llama": (text, {"num_key_value_heads": 1}),
    "mistral": (text, {"num_key_value_heads": 1}),
    "mistral:eager": (text, EAGER),
    "gemma2": (text, EAGER),
    "gemma3_text": (text, {}),
    "mixtral": (text, EXPERTS),
    "gpt_oss": (text, EXPERTS),
    "mamba": (text, {"state_size": 4, "intermediate_size": 64, "num_hidden_layers": 1}),
    "mamba2": (text, {"num_heads": 4, "state_size": 5, "n_groups": 1, "chunk_size": 8}),
    "rwkv": (lambda: {"input_ids": torch.randint(3, 50, (2, 6))}, {}),
    "t5": (text_pair, {"num_layers": 1}),
    "longt5": (text_pair, {"num_layers": 1, "local_radius": 3}),
    "bart": (text_pair, {}),
    "pegasus_x": (text_pair, {"block_size": 8, "num_global_tokens": 2}),
    "vit": (image, EAGER),
    "beit": (image, {"use_relative_position_bias": True}),
    "swinv2": (image, {"embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 4}),
    "sam_vision_model": (image, {"output_channels": 8, "window_size": 4, "global_attn_indexes": [1]}),
    "vitdet": (image, {"use_relative_position_embeddings": True, "pretrain_image_size": 32}),
    "wav2vec2-conformer": (waveform, AUDIO | {"position_embeddings_type": "relative"}),
    "wavlm": (waveform, AUDIO),
    "wav2vec2-bert": (normal("input_features", 2, 24, 160), {"right_max_position_embeddings": 2}),
    "whisper": (
        lambda: {"input_features": torch.randn(2, 80, 32), "decoder_input_ids": torch.randint(3, 50, (2, 8))},
        {"max_source_positions": 16, "decoder_start_token_id": 1},
    ),
}  # fmt: skip

SHALLOW = {"img_size": 64, "embed_dim": 32, "depth": 2, "num_heads": 2}
TIMM: dict[str, dict[str, Any]] = {
    "test_resnet": {},
    "test_efficientnet": {},
    "test_convnext": {},
    "test_nfnet": {},
    "test_mambaout": {},
    "vit_tiny_patch16_224": SHALLOW,
    "vit_relpos_small_patch16_224": SHALLOW,
    "eva02_tiny_patch14_224": SHALLOW | {"patch_size": 16},
    "cait_xxs24_224": SHALLOW,
    "xcit_nano_12_p16_224": SHALLOW,
    "convit_tiny": SHALLOW | {"embed_dim": 8, "num_heads": 4, "local_up_to_layer": 1},
    "samvit_base_patch16": SHALLOW | {"patch_size": 8, "window_size": 4, "global_attn_indexes": [1]},
    "swin_tiny_patch4_window7_224": {
        "img_size": 64,
        "embed_dim": 16,
        "depths": (2, 1),
        "window_size": 4,
        "num_heads": (1, 2),
    },
    "mvitv2_tiny": {"img_size": 64},
    "test_maxvit": {"img_size": 64},
    "volo_d1_224": {"img_size": 64},
    "coat_lite_tiny": {"img_size": 64, "embed_dims": [16] * 4, "serial_depths": [1] * 4},
    "efficientvit_b0": {"depths": (1, 1, 1, 1, 1)},
    "lambda_resnet26t": {},
    "halonet26t": {},
}


def from_transformers(name: str, inputs: Callable[[], Inputs], settings: dict[str, Any]) -> Built:
    import transformers

    kind = transformers.CONFIG_MAPPING[name.partition(":")[0]]
    known = {field.name for field in dataclasses.fields(kind)}
    config = kind(**{key: value for key, value in TINY.items() if key in known} | settings)
    return _shaken(transformers.AutoModel.from_config(config)), inputs()


def from_timm(name: str, settings: dict[str, Any]) -> Built:
    import timm

    size = 256 if name == "halonet26t" else 64  # its blocks of 8 must divide the last feature map
    return _shaken(timm.create_model(name, num_classes=10, **settings)), {"x": torch.randn(2, 3, size, size)}


def _shaken(model: nn.Module) -> nn.Module:
    """Stock initialisation leaves many weights at zero, which would hide a wrong rewrite."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.numel() > 1 and parameter.std() < 0.01:
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
            elif parameter.ndim == 2 and parameter.std() < 0.05:
                parameter.mul_(5)
    return model.eval()


ARCHITECTURES: dict[str, Callable[[], Built]] = {
    **{f"transformers/{name}": partial(from_transformers, name, *how) for name, how in TRANSFORMERS.items()},
    **{f"timm/{name}": partial(from_timm, name, settings) for name, settings in TIMM.items()},
}
