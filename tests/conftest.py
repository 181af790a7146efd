import gc
import os
import tempfile
from unittest import mock

import torch

os.environ["FXFUSE_STRICT"] = "1"
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is first imported
    torch.set_num_threads(1)  # the tests run one process to a core

import pytest

from fxfuse.kernels import batched_matmul
from fxfuse.planner import rates

# Tracing makes so many objects that the default threshold spends a seventh of the time collecting.
gc.set_threshold(100_000)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("kernels") == "triton":
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def fresh_compile_cache():
    """An old cache would serve backward formulas that the source no longer has."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", folder)
        yield


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def fixed_rates(request, monkeypatch):
    """What a plan chooses must not depend on how fast, or how busy, this machine is."""
    if not request.node.get_closest_marker("measures_rates"):
        monkeypatch.setattr(rates, "_measured_once", lambda *_: None)


@pytest.fixture
def own_matmul(monkeypatch):
    """BLAS is taken to be slow, for products of any size. Gives the calls that reach the C++ kernel."""
    kernel = mock.Mock(wraps=batched_matmul._kernel())
    assert batched_matmul._kernel() is not None
    monkeypatch.setattr(rates, "onednn_speedup", lambda: 3.0)
    monkeypatch.setattr(rates, "speedup_of", lambda *_: 3.0)
    monkeypatch.setattr(batched_matmul, "_kernel", lambda: kernel)
    for threshold in ("_LEAST_FLOPS", "_LEAST_SIDE", "_LEAST_BAND"):
        monkeypatch.setattr(batched_matmul, threshold, 1)
    return kernel


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def poisoned_memory():
    """Fills `torch.empty` with NaN, so that an element which a kernel never writes shows."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
