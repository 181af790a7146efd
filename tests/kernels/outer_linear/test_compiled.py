import pytest
import torch

from fxfuse.kernels.launch import gpu_of
from fxfuse.kernels.outer_linear.op import outer_linear
from tests.kernels.ahead_of_time import compile_launches
from tests.kernels.outer_linear.cases import make

DEEP_M, SHALLOW_M = 256, 4


def run(i, j, m, dtype, differentiate=(0, 1, 2)):
    inputs = make((1, i, j, m, 32, 32, 128), dtype, "cpu")
    out = outer_linear(
        *[x.requires_grad_(n in differentiate) for n, x in enumerate(inputs)], kernels="triton"
    )
    if differentiate:
        out.backward(torch.empty_like(out))


def launches():
    capability = gpu_of(torch.device("cpu")).capability
    run(33, 35, DEEP_M, torch.bfloat16, differentiate=(2,) if capability == 86 else (0, 1, 2))
    run(33, 259, SHALLOW_M, torch.float16, differentiate=(1,))  # the middle is fp32, multiplied as TF32
    if capability != 86:
        run(33, 35, DEEP_M, torch.float32, differentiate=(2,))
    if capability == 90:
        run(127, 8, 128, torch.bfloat16, differentiate=())
        run(33, 259, SHALLOW_M, torch.bfloat16)
        for more in (1, 15, 31):  # none of these may compile again
            run(33 + more, 45 + more, DEEP_M + more, torch.bfloat16)
            run(33 + more, 257 + more, SHALLOW_M, torch.bfloat16)


@pytest.mark.slow
def test_every_configuration_compiles_well():
    records = compile_launches(launches, ("sm_80", "sm_86", "sm_90"))
    assert {record.kernel for record in records} == {"_one_kernel", "_project", "_accumulate"}
    for record in records:
        instruction = "wgmma" if record.card == "sm_90" else "mma.sync"
        assert record.tensor_cores == (None if "PRECISION=ieee" in record.constants else instruction), record
        assert record.spilled_bytes == 0, record
    in_bf16 = [r for r in records if r.card == "sm_90" and "PRECISION=None" in r.constants]
    assert len(in_bf16) == 2 * 4, in_bf16  # for each order: the result, and three products for gradients
