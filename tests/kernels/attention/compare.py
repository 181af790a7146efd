import torch

from tests.accuracy import assert_as_accurate_as_eager
from tests.kernels.helpers import with_gradients


def normal(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def assert_same(function, definition, tensors, grad=None):
    """In the result and in every gradient."""
    grad = torch.randn_like(definition(*tensors)) if grad is None else grad
    got = with_gradients(function, tensors, grad)
    assert got[0].is_contiguous()
    wanted = with_gradients(definition, tensors, grad)
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=2e-5, equal_nan=True)


def assert_accurate(function, eager, tensors):
    grad = torch.randn_like(eager(*tensors))
    exact = with_gradients(eager, [x.double() for x in tensors], grad)
    for results in zip(with_gradients(function, tensors, grad), with_gradients(eager, tensors, grad), exact):
        assert_as_accurate_as_eager(*results)
