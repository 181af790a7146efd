"""The benchmarks' workloads and models at their tiny size, in fp32. The ops have their own tests."""

import pytest
import torch

from benchmarks import kernels, models
from benchmarks.case import Setting

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

WORKLOADS, MODELS = (
    {case.name: case for case in suite.cases(Setting("tiny", "cpu")) if not case.training}
    for suite in (kernels, models)
)
