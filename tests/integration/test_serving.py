"""Inference: threads, export, CUDA graphs' needs and generation."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import fxfuse
from tests.integration.compare import assert_all_close, optimized, step
from tests.integration.models import MODELS, tokens


@pytest.mark.usefixtures("must_fire")
def test_threads_with_different_lengths(model, compiles):
    fast, batches = optimized(model), [tokens(length) for length in range(6, 54, 2)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(torch.no_grad(fast.__call__), batches))
    assert_all_close(results, [model(x) for x in batches])
    assert len(compiles) <= 3


LOAD_AND_RUN = """
import pathlib, sys, torch, fxfuse
for path in pathlib.Path(sys.argv[1]).glob("*.pt2"):
    program = torch.export.load(path).module()
    torch.save([program(x) for x in torch.load(path.with_suffix(".in"))], path.with_suffix(".out"))
"""


@pytest.mark.slow
def test_an_exported_graph_takes_other_lengths_in_a_new_process(tmp_path):
    batches, models = [tokens(12), tokens(30)], {kind: make().eval() for kind, make in MODELS.items()}
    shapes = [{1: torch.export.Dim("length", min=6, max=60)}]
    for kind, model in models.items():
        graph = torch.export.export(model, (batches[0],), dynamic_shapes=shapes).module()
        program = torch.export.export(
            fxfuse.rewrite(graph, batches[:1], force=True), (batches[0],), dynamic_shapes=shapes
        )
        op = "stream" if kind == "attention" else kind
        assert kind == "contraction" or f"fxfuse.{op}" in program.graph_module.code
        torch.export.save(program, tmp_path / f"{kind}.pt2")
        torch.save(batches, tmp_path / f"{kind}.in")
    subprocess.run([sys.executable, "-c", LOAD_AND_RUN, tmp_path], cwd=Path(__file__).parents[2], check=True)
    for kind, model in models.items():
        assert_all_close(torch.load(tmp_path / f"{kind}.out"), [model(x) for x in batches])


class NothingCrossesToTheHost(TorchDispatchMode):
    """For meta tensors, which stand for a GPU's. Reading one raises, and so does meeting a host tensor."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor) and x.ndim]
        assert len({x.device for x in tensors}) <= 1, func
        return result


class RepeatingOpsOnMeta(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "fxfuse":
            self.names.add(func.name())
            on_meta = tree_map_only(torch.Tensor, lambda x: x.detach().to("meta"), args)
            with NothingCrossesToTheHost():
                OPDEFS[func.name()]._init_fn(*on_meta, **kwargs or {})
        return func(*args, **kwargs or {})


def test_no_op_waits_for_the_device(model, kind):
    """CUDA graphs need this. tests/gpu/ replays real ones."""
    x = tokens(40)
    budget = {"memory_budget": 4096} if kind == "contraction" else {}
    graph = fxfuse.rewrite(torch.export.export(model, (x,)).module(), (x,), force=True, **budget)
    with RepeatingOpsOnMeta() as ops:
        step(graph, x)
    assert ops.names


def test_generate_with_a_cache_past_the_window(compiles):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MistralConfig(vocab_size=30, num_hidden_layers=1, sliding_window=4, **sizes)
    model, prompt = transformers.MistralForCausalLM(config).eval(), torch.randint(3, 30, (2, 10))
    mask = torch.arange(10) >= torch.tensor([[0], [3]])
    settings = {
        "min_new_tokens": 4,
        "max_new_tokens": 4,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    got, want = (
        x.generate(prompt, attention_mask=mask.long(), **settings) for x in (optimized(model), model)
    )
    assert "window_attention" in compiles[0]
    assert_all_close(got.logits, want.logits)
