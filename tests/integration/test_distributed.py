"""DDP and FSDP2 in two processes over gloo."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.integration.compare import assert_all_close, loss_of, optimized, watching_compiles
from tests.integration.models import MODELS, AllKinds, tokens

RANKS = 2


def replicated(model):
    return DistributedDataParallel(optimized(model), bucket_cap_mb=0.004)


def sharded_by_block(model):
    mesh = init_device_mesh("cpu", (RANKS,))
    for index, block in enumerate(model):
        model[index] = fully_shard(optimized(block), mesh=mesh)
    return fully_shard(model, mesh=mesh)


def sharded_then_optimised(model):
    mesh = init_device_mesh("cpu", (RANKS,))
    for block in model:
        fully_shard(block, mesh=mesh)
    return optimized(fully_shard(model, mesh=mesh))


def two_steps(model, x):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(model(x)).backward()
        optimizer.step()
    return [getattr(p.grad, "full_tensor", p.grad.detach)() for p in model.parameters()]


def train(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    model, x = AllKinds(), tokens(batch=2 * RANKS)
    want = two_steps(copy.deepcopy(model), x)
    for wrap in (replicated, sharded_by_block, sharded_then_optimised):
        torch.compiler.reset()
        with watching_compiles() as compiles:
            got = two_steps(wrap(copy.deepcopy(model)), x.chunk(RANKS)[rank])
        assert set().union(*compiles) >= set(MODELS), (wrap.__name__, compiles)
        assert_all_close(got, want)
    dist.destroy_process_group()


@pytest.mark.slow
def test_gradients_equal_those_of_one_process(tmp_path):
    torch.multiprocessing.spawn(train, (tmp_path / "store",), RANKS)
