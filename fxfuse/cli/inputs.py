"""Reads `--input` and `--dtype`."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from fxfuse.kernels import dtypes
from fxfuse.options import suggestion
from fxfuse.render.words import tensor_type

# With torch's own names, but for the quantized ones, which need a scale.
DTYPES = {
    "fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64,
    "f16": torch.float16, "f32": torch.float32, "f64": torch.float64,
    "i8": torch.int8, "i16": torch.int16, "i32": torch.int32, "i64": torch.int64, "u8": torch.uint8,
    **{name: x for name, x in vars(torch).items() if isinstance(x, torch.dtype) and name[0] != "q"},
}  # fmt: skip
_COMMON_DTYPES = ("fp16", "bf16", "fp32", "fp64", "int32", "int64", "bool")
_KEYWORD = re.compile(r"\s*(?:([^\W\d]\w*)\s*=)?(.*)", re.DOTALL)
_TENSOR = re.compile(r"([\w.]+)\s*(?:\[([^]]*)\]|\(([^)]*)\))")


@dataclass(frozen=True)
class TensorType:
    dtype: torch.dtype
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return tensor_type(str(self.dtype), self.shape)

    def make(self, device: torch.device) -> torch.Tensor:
        """Ones are valid as token ids and as a mask, which random integers seldom are."""
        fill = torch.randn if self.dtype.is_floating_point or self.dtype.is_complex else torch.ones
        return fill(self.shape, dtype=self.dtype, device=device)


def parse_dtype(text: str) -> torch.dtype:
    name = text.strip().lower().removeprefix("torch.")
    if name not in DTYPES:
        raise ValueError(f"unknown dtype {text!r}; {suggestion(name, _COMMON_DTYPES)}")
    return DTYPES[name]


def parse_model_dtype(text: str) -> torch.dtype:
    dtype = parse_dtype(text)
    if dtype not in dtypes.DTYPES:
        raise ValueError(f"a model's dtype must be floating point: fp16, bf16, fp32 or fp64, not {text!r}")
    return dtype


def parse_input(text: str) -> tuple[str | None, Any]:
    """The keyword, if there is one, and a `TensorType` or a plain value."""
    keyword, value = (part.strip() for part in _KEYWORD.findall(text)[0])
    if keyword and value.isidentifier() and value.lower() not in ("true", "false", "none", *DTYPES):
        return keyword, value  # the shell takes the quotes off mode='mean'
    return keyword or None, _parse_value(value)


def make_inputs(
    inputs: Iterable[tuple[str | None, Any]], device: torch.device
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args, kwargs = [], {}
    for keyword, value in inputs:
        made = value.make(device) if isinstance(value, TensorType) else value
        if keyword is None:
            args.append(made)
        elif keyword in kwargs:
            raise ValueError(f"--input gives {keyword} twice")
        else:
            kwargs[keyword] = made
    return tuple(args), kwargs


def _parse_value(text: str) -> Any:
    if tensor := _TENSOR.fullmatch(text.strip("'\"")):  # some shells leave the quotes on
        return TensorType(parse_dtype(tensor[1]), _parse_shape(tensor[2] or tensor[3] or ""))
    with suppress(SyntaxError, TypeError, ValueError):
        value = ast.literal_eval(text.capitalize() if text.isalpha() else text)
        if value is None or isinstance(value, (int, float, str)):
            return value
    raise ValueError(
        f'{text!r} is neither a tensor, written like "bf16[1,384,32]", nor a number, True, False or None; '
        "give each argument its own --input, in quotes"
    )


def _parse_shape(text: str) -> tuple[int, ...]:
    listed = text.strip().removesuffix(",")
    sizes = re.split(r"\s*[,xX]\s*|\s+", listed) if listed else []
    for size in sizes:
        if not re.fullmatch(r"[0-9]+(_[0-9]+)*", size):
            raise ValueError(
                f"{size!r} in the shape [{text}] is not a size: each is a whole number, 0 or more"
            )
    if math.prod(max(int(size), 1) for size in sizes) >= 2**63:
        raise ValueError(f"the shape [{text}] has more elements than a tensor can")
    return tuple(map(int, sizes))
