"""The forward pass in one kernel: the outer product goes from one dot to the next in registers.

A program takes many rows i and two columns j. For each c it makes `outer[i, (j e)]` by a dot over M.
Each column's half of that has pairs as rows already, so it meets `weight[:, c]` with no change of layout.
"""

# ruff: noqa: ANN001, ANN202
# mypy: disable-error-code="no-untyped-def"

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from fxfuse.kernels.launch import launch
from fxfuse.kernels.outer_linear.design import ALIGNMENT, one_kernel_tile, round_up
from fxfuse.kernels.outer_linear.triton_products import dot, store_result
from fxfuse.planner.blocks import count_of


@triton.jit(do_not_specialize=["i_size", "j_size", "m_size", "stride_n", "stride_i", "stride_j"])
def _one_kernel(
    a, b, b_strides, weight, out, out_strides, divisor, stride_n, stride_i, stride_j, bias, bias_stride,
    i_size, j_size, m_size, padded_m,
    C: tl.constexpr, E: tl.constexpr, Z: tl.constexpr,
    TILE_I: tl.constexpr, TILE_M: tl.constexpr, TILE_E: tl.constexpr, TILE_Z: tl.constexpr,
):  # fmt: skip
    # Programs that run together share their rows of `a`, which then come from L2.
    program = tl.program_id(0)
    j_tiles, z_tiles, i_tiles = tl.cdiv(j_size, 2), tl.cdiv(Z, TILE_Z), tl.cdiv(i_size, TILE_I)
    first_j = (program % j_tiles * 2).to(tl.int64)
    z = program // j_tiles % z_tiles * TILE_Z + tl.arange(0, TILE_Z)
    i = (program // j_tiles // z_tiles % i_tiles * TILE_I + tl.arange(0, TILE_I)).to(tl.int64)
    n = (program // j_tiles // z_tiles // i_tiles).to(tl.int64)
    m, e, both = tl.arange(0, TILE_M), tl.arange(0, TILE_E), tl.arange(0, 2 * TILE_E)

    b_j, b_e = first_j + both // TILE_E, both % TILE_E
    b_columns = n * b_strides[0] + b_j * b_strides[1] + b_e.to(tl.int64) * b_strides[3]
    b_tile = b + (m.to(tl.int64) * b_strides[2])[:, None] + b_columns[None, :]
    b_values = tl.load(b_tile, (m < m_size)[:, None] & ((b_j < j_size) & (b_e < E))[None, :], other=0)

    a_tile = a + ((n * i_size + i) * C * padded_m)[:, None] + m[None, :]
    a_valid = (i < i_size)[:, None] & (m < padded_m)[None, :]
    weight_tile = weight + z.to(tl.int64)[None, :] * (C * E) + e[:, None]
    weight_valid = (z < Z)[None, :] & (e < E)[:, None]
    left, right = tl.zeros((TILE_I, TILE_Z), tl.float32), tl.zeros((TILE_I, TILE_Z), tl.float32)
    for c in range(C):
        outer = dot(tl.load(a_tile + c * padded_m, a_valid, other=0), b_values, None, None)
        halves = tl.reshape(outer.to(a.dtype.element_ty), (TILE_I, 2, TILE_E))
        left_outer, right_outer = tl.split(tl.permute(halves, (0, 2, 1)))
        weight_values = tl.load(weight_tile + c * E, weight_valid, other=0)
        left = dot(left_outer, weight_values, left, None)
        right = dot(right_outer, weight_values, right, None)

    for half in tl.static_range(2):
        j = first_j + half
        out_tile = out + (n * out_strides[0] + i * out_strides[1] + j * Z)[:, None] + z[None, :]
        pairs, valid = n * stride_n + i * stride_i + j * stride_j, i < tl.where(j < j_size, i_size, 0)
        store_result(right if half else left, out_tile, valid, z, z < Z, divisor, pairs, bias, bias_stride)


def one_kernel(
    a: Tensor, b: Tensor, weight: Tensor, out: Tensor, divisor: Tensor | None, bias: Tensor | None
) -> None:
    """Fills `out [n, i, j, z]`, whose last two axes are contiguous. `weight` is `[z, c, e]`."""
    (batch, i, m, c), (_, j, _, e), z = a.shape, b.shape, len(weight)
    padded_m, tile = round_up(m, ALIGNMENT), one_kernel_tile(m, e, z)
    packed = (a.new_empty if padded_m == m else a.new_zeros)(batch, i, c, padded_m)
    packed[..., :m] = a.mT
    launch(
        _one_kernel, batch * count_of(i, tile.i) * count_of(z, tile.z) * count_of(j, 2), a.device,
        packed, b, b.stride(), weight.contiguous(), out, out.stride()[:2],
        divisor, *((0, 0, 0) if divisor is None else divisor.stride()),
        bias, 0 if bias is None else bias.stride(0),
        i, j, m, padded_m,
        C=c, E=e, Z=z, TILE_I=tile.i, TILE_M=tile.m, TILE_E=tile.e, TILE_Z=tile.z, num_warps=8, num_stages=3,
    )  # fmt: skip
