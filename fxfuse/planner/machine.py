"""The rates of the device that a plan is for."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from fxfuse.planner import cards, rates

_HUGE_PAGE_FAULTS = 0.3  # of the time that small pages take
_LEAST_ONEDNN_GAIN = 1.25  # it cannot write into a given tensor, so a smaller one is lost to copies


@dataclass(frozen=True)
class Machine:
    """Rates are per second. `fuses` says that Inductor will compile what is planned, and the original."""

    family: str  # "cpu", "rocm", or the oldest card that runs the same kernels: "sm_75", "sm_80" or "sm_90"
    matmul_flops: tuple[float, float, float]  # for elements of 2, 4 and 8 bytes
    loop_flops: float  # in a fused loop of multiplies and sums, in fp32
    bandwidth: float
    fault_bandwidth: float = math.inf  # the rate at which the system maps memory for a large new tensor
    launch_seconds: float = 8e-6
    tile: int = 32  # a matmul with a side much shorter than this runs below its rate
    transpose_slowdown: float = 1.5  # of a copy that changes the innermost axis, against one that does not
    onednn_flops: float = 0.0  # in fp32, if that beats `torch.mm`
    fuses: bool = True

    @property
    def on_gpu(self) -> bool:
        return self.family != "cpu"

    @property
    def runs_triton(self) -> bool:
        return self.family in ("sm_80", "sm_90", "rocm")

    def with_huge_pages(self) -> Machine:
        """For the results of fxfuse's own ops."""
        return replace(self, fault_bandwidth=self.fault_bandwidth / _HUGE_PAGE_FAULTS)

    def with_faster_matmul(self) -> Machine:
        """For the ops whose blocks are large enough for oneDNN."""
        half, single, double = self.matmul_flops
        return replace(self, matmul_flops=(half, self.onednn_flops or single, double))

    def matmul_rate(self, dtype: torch.dtype) -> float:
        if dtype.is_complex:
            return self.matmul_rate(dtype.to_real()) / 4
        return self.matmul_flops[(dtype.itemsize > 2) + (dtype.itemsize > 4)]


# From the data sheets of the T4, A100, H100 and MI250X, not fitted to measurements.
_GPUS = {
    "sm_75": Machine("sm_75", (45e12, 6e12, 0.25e12), 1e12, 0.27e12),
    "sm_80": Machine("sm_80", (250e12, 17e12, 17e12), 4e12, 1.6e12),
    "sm_90": Machine("sm_90", (700e12, 50e12, 50e12), 9e12, 2.8e12),
    "rocm": Machine("rocm", (130e12, 35e12, 35e12), 4e12, 1.3e12),
}
_MATMUL_SHARE, _BANDWIDTH_SHARE = 0.75, 0.83  # of a data sheet's peak, about as above
_LOOP_FLOPS_PER_BYTE = 3


def _from_data_sheet(sheet: cards.DataSheet) -> Machine:
    half, single, double = (_MATMUL_SHARE * 1e12 * x for x in (sheet.half, sheet.single, sheet.double))
    bandwidth = _BANDWIDTH_SHARE * 1e12 * sheet.bandwidth
    return Machine(sheet.family, (half, single, double), _LOOP_FLOPS_PER_BYTE * bandwidth, bandwidth)


_GPUS |= {card: _GPUS[family] for card, family in cards.FAMILY_OF_CARD.items()}
_GPUS |= {card: _from_data_sheet(sheet) for card, sheet in cards.DATA_SHEETS.items()}


def fixed_machine(target: str) -> Machine:
    """The CPU's rates were measured on two cores of an AMD EPYC, and are scaled by the number of threads."""
    if target in _GPUS:
        return _GPUS[target]
    threads = torch.get_num_threads()
    flops, sockets_worth = 72e9 * threads, min(threads, 8)
    return Machine(
        "cpu",
        matmul_flops=(flops, flops, flops / 2),
        loop_flops=22e9 * threads,
        bandwidth=12e9 * sockets_worth,
        fault_bandwidth=2e9 * sockets_worth,
        tile=4,
        transpose_slowdown=5,
    )


def family_of(device: torch.device) -> str:
    """A GPU that runs no Triton kernel, such as Apple's, is planned for like an sm_75."""
    if device.type != "cuda":
        return {"cpu": "cpu", "meta": "sm_80"}.get(device.type, "sm_75")
    if torch.version.hip:  # its capabilities count another way: an MI200 reports 9.0
        return "rocm"
    capability = torch.cuda.get_device_capability(device)
    return "sm_75" if capability < (8, 0) else "sm_90" if capability == (9, 0) else "sm_80"


def prefers_onednn() -> bool:
    return bool(torch.backends.mkldnn.enabled) and rates.onednn_speedup() >= _LEAST_ONEDNN_GAIN


def machine_for(device: torch.device, target: str | None = None, fuses: bool = True) -> Machine:
    """With the device's own rates, unless a `target` or `torch.use_deterministic_algorithms` fixes them."""
    machine = replace(fixed_machine(target or family_of(device)), fuses=fuses)
    found = None if target else rates.measured_rates(device)
    if found is None:
        return machine
    if not machine.on_gpu:
        onednn = found.single_flops * rates.onednn_speedup() if prefers_onednn() else 0.0
        faults = rates.fault_bandwidth(torch.get_num_threads())
        machine = replace(machine, fault_bandwidth=faults, onednn_flops=onednn)
    return replace(
        machine,
        matmul_flops=(found.half_flops, found.single_flops, found.double_flops),
        loop_flops=found.loop_flops,
        bandwidth=found.bandwidth,
        launch_seconds=found.launch_seconds,
    )
