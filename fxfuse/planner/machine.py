"""The rates of the device that a plan is for."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

_HUGE_PAGE_FAULTS = 0.3  # of the time that small pages take


@dataclass(frozen=True)
class Machine:
    """Rates are per second. `fuses` says that Inductor will compile what is planned, and the original."""

    on_gpu: bool
    matmul_flops: tuple[float, float, float]  # for elements of 2, 4 and 8 bytes
    loop_flops: float  # in a fused loop of multiplies and sums, in fp32
    bandwidth: float
    fault_bandwidth: float  # the rate at which the system maps memory for a large new tensor
    launch_seconds: float
    tile: int  # a matmul with a side much shorter than this runs below its rate
    transpose_slowdown: float  # of a copy that changes the innermost axis, against one that does not
    fuses: bool = True

    def with_huge_pages(self) -> Machine:
        """For the results of fxfuse's own ops."""
        return replace(self, fault_bandwidth=self.fault_bandwidth / _HUGE_PAGE_FAULTS)

    def matmul_rate(self, dtype: torch.dtype) -> float:
        if dtype.is_complex:
            return self.matmul_rate(dtype.to_real()) / 4
        return self.matmul_flops[(dtype.itemsize > 2) + (dtype.itemsize > 4)]


def _cpu(threads: int) -> Machine:
    """Measured on two cores of an AMD EPYC, and scaled by the number of threads."""
    flops, sockets_worth = 72e9 * threads, min(threads, 8)
    return Machine(
        on_gpu=False,
        matmul_flops=(flops, flops, flops / 2),
        loop_flops=22e9 * threads,
        bandwidth=12e9 * sockets_worth,
        fault_bandwidth=2e9 * sockets_worth,
        launch_seconds=8e-6,
        tile=4,
        transpose_slowdown=5,
    )


# From data sheets, not fitted to measurements.
_GPUS = {
    "sm_80": Machine(True, (250e12, 17e12, 17e12), 4e12, 1.6e12, float("inf"), 8e-6, 32, 1.5),
    "sm_90": Machine(True, (700e12, 50e12, 50e12), 9e12, 2.8e12, float("inf"), 8e-6, 32, 1.5),
}


def machine_for(device: torch.device, target: str | None = None, fuses: bool = True) -> Machine:
    if target is None and device.type != "cpu":
        is_recent = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
        target = "sm_90" if is_recent else "sm_80"
    return replace(_GPUS[target] if target in _GPUS else _cpu(torch.get_num_threads()), fuses=fuses)
