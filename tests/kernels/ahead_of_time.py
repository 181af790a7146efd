"""Compiles, with no GPU, every kernel that a function launches.

    python -m tests.kernels.ahead_of_time tests.kernels.band.test_compile:half_launches [sm_90 ...]

The function calls ops with `kernels="triton"` on CPU tensors, whose results are then not computed.
"""

import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from fxfuse.kernels import dispatch, launch

CARDS = {
    "sm_80": launch.Gpu(80, 163 * 1024, 108),
    "sm_86": launch.Gpu(86, 99 * 1024, 82),
    "sm_90": launch.H100,
}


def compile_launches(function, cards=("sm_80", "sm_90")):
    """One record for each distinct kernel, from a process without the interpreter."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", __spec__.name, f"{function.__module__}:{function.__name__}", *cards]
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    records = [SimpleNamespace(**json.loads(line)) for line in done.stdout.splitlines()]
    assert records, "no kernel was launched"
    for record in records:
        assert record.shared_bytes <= CARDS[record.card].shared_bytes, record
    return records


def _describe(kernel, card, constants):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    instruction = re.search(r"wgmma|mma\.sync", kernel.asm["ptx"])
    return {
        "card": card,
        "kernel": kernel.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": kernel.metadata.shared,
        "tensor_cores": instruction and instruction[0],
        "constants": constants,
    }


def _main(path, *cards):
    import triton
    from triton.backends.compiler import GPUTarget

    card, seen, run = None, set(), triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            constants = " ".join(f"{name}={value}" for name, value in kwargs.items())
            print(json.dumps(_describe(kernel, card, constants)), flush=True)

    driver = SimpleNamespace(
        get_current_device=lambda: card,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", CARDS[card].capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    module, name = path.split(":")
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(dispatch, "interpreting", lambda: True),
    ):
        function = getattr(importlib.import_module(module), name)
        for card in cards or CARDS:
            launch.gpu_of.cache_clear()
            with mock.patch.object(launch, "H100", CARDS[card]):
                function()


if __name__ == "__main__":
    _main(*sys.argv[1:])
