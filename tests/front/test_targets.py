import pytest
import torch

from fxfuse.options import parse_options
from fxfuse.planner.cards import TARGETS
from fxfuse.planner.machine import machine_for


def clean(typed):
    return parse_options({"target": typed})[0].target


def machine(typed):
    return machine_for(torch.device("cpu"), clean(typed))


@pytest.mark.parametrize(
    ("target", "spellings"),
    [
        ("h100", ["H100", " h 100 ", "NVIDIA H100 80GB HBM3", "h100-sxm5", "sm_90a"]),
        ("h100_pcie", ["NVIDIA H100 PCIe", "H100-80GB-PCIe"]),
        ("a100", ["A100-80GB", "a100 80 GB", "NVIDIA A100 80GB PCIe"]),
        ("a100_40gb", ["NVIDIA A100-SXM4-40GB", "A100-PCIE-40GB"]),
        ("rtx_4090", ["RTX 4090", "rtx-4090", "rtx4090", "4090", "NVIDIA GeForce RTX 4090"]),
        ("a6000", ["NVIDIA RTX A6000"]),
        ("a10g", ["NVIDIA A10G"]),
        ("v100", ["Tesla V100-SXM2-16GB", "sm70"]),
        ("mi300x", ["AMD Instinct MI300X OAM", "gfx942"]),
        ("sm_90", ["SM90", "sm-90"]),
    ],
)
def test_a_card_as_people_and_drivers_name_it(target, spellings):
    assert {clean(typed) for typed in spellings} == {target}


@pytest.mark.parametrize("typed", ["", "nvidia", "80GB", "h100 a100", "RTX 4090 Laptop GPU", "sm_91", 90])
def test_an_unknown_card_is_refused_with_the_choices(typed):
    with pytest.raises(ValueError, match=r"target must be one of cpu, sm_75, .*h100"):
        clean(typed)


def test_every_target_has_rates_and_a_clean_form_that_parses_again():
    assert [x for x in TARGETS if not machine(x).on_gpu or clean(clean(x)) != clean(x)] == ["cpu"]


def test_a_card_has_its_own_rates_and_its_familys_kernels():
    assert machine("h100") == machine("sm_90") and machine("a100") == machine("sm_80")
    assert machine("h200").family == "sm_90" and machine("h200").bandwidth > machine("h100").bandwidth
    assert machine("l4").runs_triton and not machine("v100").runs_triton
