"""Builds a model of transformers from its config alone: no weights are read, and no code is fetched."""

from __future__ import annotations

import importlib.util
import json
import os
import re
from pathlib import Path
from typing import Any

import torch

from fxfuse.cli.output import tell

_HUB = re.compile(
    r"(?:hf\s*:(?://)?|https://(?:huggingface|hf)\.co/)\s*(.*?)(?:/tree/main)?/?", re.IGNORECASE
)
_CONFIG = "config.json"
# For a config that names no class, the first of these that it has.
_HEADS = (
    "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CTC", "MASKED_LM", "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM",
    "IMAGE_CLASSIFICATION", "AUDIO_CLASSIFICATION",
)  # fmt: skip


def pretrained_source(reference: str) -> str | Path | None:
    """The name on the Hub, or the path of the config, if the reference is either."""
    path = Path(os.path.expanduser(reference.strip()))
    if os.path.isdir(path) and reference.strip():
        return path / _CONFIG
    if path.suffix.lower() == ".json" and ":" not in path.name:
        return path
    if not (found := _HUB.fullmatch(reference.strip())):
        return None
    is_own_module = reference.strip().startswith("hf:") and "/" not in found[1] and _has_module("hf")
    local = Path(os.path.expanduser(found[1]))
    return None if is_own_module else local / _CONFIG if found[1] and os.path.isdir(local) else found[1]


def _has_module(name: str) -> bool:
    return os.path.isfile(f"{name}.py") or os.path.isdir(name) or bool(importlib.util.find_spec(name))


def build_pretrained(source: str | Path, dtype: torch.dtype | None, device: torch.device) -> Any:
    """Its weights are random, unless the device is meta."""
    try:
        import transformers
    except ImportError:
        raise ValueError(
            "building a model from its config needs transformers: pip install transformers"
        ) from None
    name = repr(str(source))
    settings = _read_file(source) if isinstance(source, Path) else _read_hub(source)
    config = _config(transformers, settings, name)
    if settings.get("quantization_config"):
        tell("the config's quantization is left out: the weights are floating point")
    kind = _model_class(transformers, config, settings, name)
    with device:
        model = kind._from_config(config, dtype=dtype or config.dtype or config.get_text_config().dtype)
    return model.to(device)  # some make a few tensors on the CPU, whatever the default device


def _read_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError(f"there is no file {str(path)!r}, which a model saved by transformers has")
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{str(path)!r} is not valid JSON: {error}") from None
    return settings if isinstance(settings, dict) else {}


def _read_hub(repo: str) -> dict[str, Any]:
    from huggingface_hub import errors, hf_hub_download

    otherwise = "or give a folder that holds its config.json"
    try:
        return _read_file(Path(hf_hub_download(repo, _CONFIG)))
    except errors.HFValidationError:
        problem = "is not a model's name: write hf:ORG/NAME"
    except errors.GatedRepoError:
        problem = f"is gated: accept its terms on the Hub and run `hf auth login`, {otherwise}"
    except errors.RepositoryNotFoundError:
        problem = "is not on the Hub: check its name, or run `hf auth login` if it is private"
    except errors.LocalEntryNotFoundError as error:
        cause = str(error.__cause__ or "offline mode").strip().partition("\n")[0][:80]
        problem = (
            f"is not in the cache, and the Hub did not give it ({cause}): check the network, {otherwise}"
        )
    except errors.EntryNotFoundError:
        problem = "has no config.json; for an adapter, name its base model"
    raise ValueError(f"{repo!r} {problem}")


def _config(transformers: Any, settings: dict[str, Any], name: str) -> Any:
    kind = settings.get("model_type")
    if isinstance(kind, str) and kind in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[kind].from_dict(_fetching_nothing(settings))
    if settings.get("auto_map"):
        raise _needs_remote_code(name)
    if kind is None:
        raise ValueError(f"{name} is not a config of transformers: it has no model_type")
    raise ValueError(
        f"transformers {transformers.__version__} does not know the model_type {kind!r} of {name}"
    )


def _fetching_nothing(settings: dict[str, Any]) -> dict[str, Any]:
    """A config may name a backbone's weights, or a kernel on the Hub, which building would download."""
    kept: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            kept[key] = _fetching_nothing(value) if "_implementation" not in key else None
        elif key == "use_pretrained_backbone":
            kept[key] = False
        elif "_implementation" not in key or value in ("eager", "sdpa"):
            kept[key] = value
    return kept


def _model_class(transformers: Any, config: Any, settings: dict[str, Any], name: str) -> Any:
    for named in config.architectures or ():
        kind = getattr(transformers, str(named), None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind
    if config.architectures and settings.get("auto_map"):
        raise _needs_remote_code(name)
    mappings = [getattr(transformers, f"MODEL_FOR_{head}_MAPPING") for head in _HEADS]
    for mapping in (*mappings, transformers.MODEL_MAPPING):
        if type(config) in mapping:
            kinds = mapping[type(config)]
            return kinds[0] if isinstance(kinds, tuple) else kinds
    raise ValueError(f"{name} names no class of transformers in its architectures")


def _needs_remote_code(name: str) -> ValueError:
    return ValueError(
        f"{name} needs its own remote code, which fxfuse does not run: "
        "if you trust it, build the model in a function and give file.py:name"
    )
