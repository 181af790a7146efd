"""The package as a new user meets it: from a wheel, in an empty folder, in new processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NO_IMPORT = """
import json, sys, torch
from torch._dynamo.utils import counters

def model(a, b, weight):
    return torch.einsum("bac,dae->bdce", a, b).flatten(-2) @ weight

torch.manual_seed(0)
inputs = torch.randn(5, 6, 4), torch.randn(5, 6, 4), torch.randn(16, 3)
fast = torch.compile(model, backend="fxfuse", options={"force": True})
torch.testing.assert_close(fast(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)
with torch.profiler.profile() as profile:
    fast(*inputs)
print(json.dumps({
    "file": sys.modules["fxfuse"].__file__,
    "is_fused": any(event.name.startswith("fxfuse::outer_linear") for event in profile.events()),
    "cache_hits": counters["aot_autograd"]["autograd_cache_hit"],
}))
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("site")
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", folder, ROOT], check=True
    )
    return folder


@pytest.fixture
def run(site, tmp_path):
    environment = {**os.environ, "PYTHONPATH": str(site)}
    return lambda *words: subprocess.check_output(words, cwd=tmp_path, env=environment, text=True)


@pytest.mark.slow
def test_the_backend_needs_no_import_and_a_second_process_starts_from_the_cache(site, run):
    first, second = (json.loads(run(sys.executable, "-c", NO_IMPORT)) for _ in range(2))
    assert Path(first["file"]).is_relative_to(site)
    assert first["is_fused"] and second["is_fused"]
    assert (first["cache_hits"], second["cache_hits"]) == (0, 1)


@pytest.mark.slow
def test_the_command_is_installed(site, run):
    shown = run(site / "bin/fxfuse", "dump", f"{ROOT}/examples/outer_product.py:build")
    assert "fxfuse: 1 rewrite," in shown
