"""The inputs and labels that a model of transformers needs, beside those that `--input` gives."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from fxfuse.cli.inputs import TensorType

TOKENS = 4096  # in a batch
USUAL_LENGTH = 512  # of an encoder that has no limit
TARGET_LENGTH = 128  # of the text that goes with an image or a sound
BATCH = 8  # of images or sounds, and the most of texts
SAMPLES = 160_000  # ten seconds at 16 kHz
FRAMES = 1000
_LABEL_FOR_EACH_EXAMPLE = ("SEQUENCE", "IMAGE", "AUDIO", "VIDEO")
Inputs = dict[str, Any]


def complete_inputs(model: Any, given: Sequence[tuple[str | None, Any]], backward: bool) -> Inputs:
    """All by keyword, with a `TensorType` for each tensor."""
    parameters = inspect.signature(model.forward).parameters
    inputs = _by_keyword(given, [name for name, x in parameters.items() if x.kind is x.POSITIONAL_OR_KEYWORD])
    main = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    if main not in parameters:
        main = next(iter(parameters))
    main = "inputs_embeds" if "inputs_embeds" in inputs and main not in inputs else main
    if main not in inputs:
        inputs = {main: _main_input(model, main, inputs)} | inputs
    if not isinstance(inputs[main], TensorType) or len(inputs[main].shape) < 2:
        raise ValueError(f'{main} must be a tensor with a batch axis first, such as "int64[1,512]"')
    shape, config = inputs[main].shape, model.config
    is_text = main in ("input_ids", "inputs_embeds")
    wanted: Inputs = {}
    if {"input_ids", "pixel_values"} <= parameters.keys() and not model.can_generate():  # it pairs the two
        wanted["input_ids"] = _ids(shape[0], _longest(config.get_text_config(), TARGET_LENGTH))
        wanted["pixel_values"] = _images(model, shape[0])
    if config.is_encoder_decoder and "decoder_input_ids" in parameters:
        length = shape[1] if is_text else _longest(config.get_text_config(decoder=True), TARGET_LENGTH)
        wanted["decoder_input_ids"] = inputs.get("labels") or _ids(shape[0], length)
    elif "input_ids" in parameters and not is_text and model.can_generate():
        wanted["input_ids"] = _ids(shape[0], _longest(config.get_text_config(), TARGET_LENGTH))
    inputs |= {name: x for name, x in wanted.items() if name not in inputs}
    if backward:
        wanted = _labels(model, inputs, shape) | {"use_cache": False}
        inputs |= {name: x for name, x in wanted.items() if name in parameters and name not in inputs}
    return inputs


def _by_keyword(given: Sequence[tuple[str | None, Any]], positional: list[str]) -> Inputs:
    inputs, names = {}, iter(positional)
    for keyword, value in given:
        name = keyword or next(names, None)
        if name is None or name in inputs:
            raise ValueError(f"--input gives {name} twice" if name else "--input gives too many arguments")
        inputs[name] = value
    return inputs


def _main_input(model: Any, name: str, given: Inputs) -> TensorType:
    config = getattr(model.config, "encoder", model.config)
    like = given.get("attention_mask")
    if name == "input_ids":
        is_decoder = model.can_generate() and not model.config.is_encoder_decoder
        text = model.config.get_text_config()
        length = _longest(text, TOKENS if is_decoder or _limit(text) else USUAL_LENGTH)
        batch = min(max(TOKENS // length, 1), BATCH)
        return _ids(*like.shape) if isinstance(like, TensorType) else _ids(batch, length)
    if name == "pixel_values":
        return _images(model, BATCH)
    mels, positions = getattr(config, "num_mel_bins", None), getattr(config, "max_source_positions", None)
    if name == "input_values":  # a spectrogram of a fixed length, or a waveform
        return TensorType(model.dtype, (BATCH, config.max_length, mels) if mels else (BATCH, SAMPLES))
    if name == "input_features" and mels and positions:  # a stride of 2 makes the positions
        return TensorType(model.dtype, (BATCH, mels, 2 * positions))
    width = mels or _first(config, "feature_projection_input_dim", "input_feat_per_channel")
    if name == "input_features" and width:
        return TensorType(model.dtype, (BATCH, FRAMES, width))
    raise ValueError(f'the size of {name} is not known: give it, as in --input "{name}=fp32[8,128]"')


def _images(model: Any, batch: int) -> TensorType:
    config = _first(model.config, "vision_config", "encoder") or model.config
    size = getattr(config, "image_size", None) or 224
    frames = [config.num_frames] if getattr(config, "num_frames", None) else []
    sides = (size, size) if isinstance(size, int) else size
    return TensorType(model.dtype, (batch, *frames, getattr(config, "num_channels", 3), *sides))


def _labels(model: Any, inputs: Inputs, shape: tuple[int, ...]) -> Inputs:
    """None for a model with no loss, or one whose targets are no plain tensor, as in object detection."""
    batch, config = shape[0], model.config
    if _has_head(model, "QUESTION_ANSWERING"):
        return {"start_positions": _ids(batch), "end_positions": _ids(batch)}
    if any(_has_head(model, f"{kind}_CLASSIFICATION") for kind in _LABEL_FOR_EACH_EXAMPLE):
        is_scored = config.num_labels == 1 or config.problem_type in (
            "regression",
            "multi_label_classification",
        )
        return {"labels": TensorType(model.dtype, (batch, config.num_labels)) if is_scored else _ids(batch)}
    if _has_head(model, "SEMANTIC_SEGMENTATION"):
        return {"labels": _ids(batch, *shape[-2:])}
    if _has_head(model, "CTC"):
        return {"labels": _ids(batch, TARGET_LENGTH)}
    tokens = _first_of(inputs, "decoder_input_ids", "input_ids", "inputs_embeds")
    is_by_token = (
        model.can_generate() or _has_head(model, "MASKED_LM") or _has_head(model, "TOKEN_CLASSIFICATION")
    )
    return {"labels": _ids(*tokens.shape[:2])} if tokens and is_by_token else {"return_loss": True}


def _has_head(model: Any, head: str) -> bool:
    from transformers.models.auto import modeling_auto

    classes = getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES").values()
    return any(type(model).__name__ in ((x,) if isinstance(x, str) else x) for x in classes)


def _limit(config: Any) -> int | None:
    limit = _first(config, "max_target_positions", "max_position_embeddings")
    if not isinstance(limit, int) or limit < 1:
        return None
    return limit - 2 if limit % 128 == 2 and limit > 2 else limit  # 514 positions count from 2


def _longest(config: Any, most: int) -> int:
    return min(_limit(config) or most, most)


def _first(config: Any, *names: str) -> Any:
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def _first_of(inputs: Inputs, *names: str) -> TensorType | None:
    return next((inputs[name] for name in names if isinstance(inputs.get(name), TensorType)), None)


def _ids(*shape: int) -> TensorType:
    return TensorType(torch.int64, shape)
