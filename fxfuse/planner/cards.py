"""The devices that the option `target` can name."""

from __future__ import annotations

import re
from typing import Any, NamedTuple


class DataSheet(NamedTuple):
    """Peak rates: dense TFLOP/s that accumulate in fp32 or wider, and TB/s."""

    family: str
    half: float
    single: float
    double: float
    bandwidth: float


FAMILIES = ("cpu", "sm_75", "sm_80", "sm_90")
# The cards whose rates a family has.
FAMILY_OF_CARD = {"t4": "sm_75", "a100": "sm_80", "h100": "sm_90", "mi250x": "rocm"}
DATA_SHEETS = {
    "v100": DataSheet("sm_75", 125, 15.7, 7.8, 0.9),
    "a10": DataSheet("sm_80", 125, 31.2, 0.5, 0.6),
    "a10g": DataSheet("sm_80", 70, 31.5, 0.5, 0.6),
    "a30": DataSheet("sm_80", 165, 10.3, 10.3, 0.93),
    "a40": DataSheet("sm_80", 150, 37.4, 0.6, 0.7),
    "a100_40gb": DataSheet("sm_80", 312, 19.5, 19.5, 1.56),
    "a6000": DataSheet("sm_80", 155, 38.7, 0.6, 0.77),
    "l4": DataSheet("sm_80", 121, 30.3, 0.5, 0.3),
    "l40": DataSheet("sm_80", 181, 90.5, 1.4, 0.86),
    "l40s": DataSheet("sm_80", 362, 91.6, 1.4, 0.86),
    "h100_pcie": DataSheet("sm_90", 756, 51, 51, 2.0),
    "h100_nvl": DataSheet("sm_90", 835, 60, 60, 3.9),
    "h200": DataSheet("sm_90", 989, 67, 67, 4.8),
    "gh200": DataSheet("sm_90", 989, 67, 67, 4.0),
    "b200": DataSheet("sm_80", 2250, 75, 37, 7.7),
    "rtx_3060": DataSheet("sm_80", 25.5, 12.7, 0.2, 0.36),
    "rtx_3080": DataSheet("sm_80", 59.5, 29.8, 0.5, 0.76),
    "rtx_3090": DataSheet("sm_80", 71, 35.6, 0.6, 0.94),
    "rtx_4070": DataSheet("sm_80", 58.3, 29.1, 0.5, 0.5),
    "rtx_4080": DataSheet("sm_80", 97.5, 48.7, 0.8, 0.72),
    "rtx_4090": DataSheet("sm_80", 165, 82.6, 1.3, 1.01),
    "rtx_5080": DataSheet("sm_80", 113, 56.3, 0.9, 0.96),
    "rtx_5090": DataSheet("sm_80", 210, 105, 1.6, 1.79),
    "rtx_6000_ada": DataSheet("sm_80", 364, 91.1, 1.4, 0.96),
    "mi300x": DataSheet("rocm", 1307, 163, 163, 5.3),
    "mi325x": DataSheet("rocm", 1307, 163, 163, 6.0),
}
_CARD_OF_ARCHITECTURE = {
    "sm_70": "v100", "sm_86": "a10", "sm_89": "l40s", "sm_90a": "h100", "sm_100": "b200",
    "sm_120": "rtx_5090", "gfx90a": "mi250x", "gfx942": "mi300x",
}  # fmt: skip
TARGETS = (*FAMILIES, *sorted([*FAMILY_OF_CARD, *DATA_SHEETS]), *_CARD_OF_ARCHITECTURE)
_BRAND = re.compile(r"nvidia|amd|geforce|tesla|instinct|generation|rtx")
_VARIANT = re.compile(r"\d+gb?|pcie|nvl|sxm\d?|oam|hbm\de?")


def parse_target(name: str, value: Any) -> str:
    """Takes a card as people type it, or as its driver names it: "NVIDIA A100-SXM4-40GB" is "a100_40gb"."""
    words = _words(value) if isinstance(value, str) else []
    card = "".join(word for word in words if not _VARIANT.fullmatch(word))
    known = {"".join(_words(target)): target for target in TARGETS}
    for variant in (*filter(_VARIANT.fullmatch, words), ""):
        if found := card and known.get(card + variant):
            return _CARD_OF_ARCHITECTURE.get(found, found)
    raise ValueError(f"{name} must be one of {', '.join(TARGETS)}, not {value!r}")


def _words(text: str) -> list[str]:
    unbranded = _BRAND.sub(" ", text.lower())
    return re.findall(r"[^\s_-]+", re.sub(r"\s+gb\b", "gb", unbranded))
