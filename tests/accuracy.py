import torch


def rms_error(got, exact):
    return (got.double() - exact).square().mean().sqrt().item()


def assert_as_accurate_as_eager(got, eager, exact):
    """The RMS error against fp64 is at most twice eager's."""
    assert (got.shape, got.dtype) == (eager.shape, eager.dtype)
    assert exact.dtype == torch.float64 and exact.numel() >= 1000
    assert rms_error(got, exact) <= 2 * rms_error(eager, exact)
