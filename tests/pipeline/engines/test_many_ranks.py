"""One rank of 64, with a process group that only pretends, and models of real size."""

import pickle
import resource
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, LlamaConfig

from pipeline.config import OptimConfig
from pipeline.config.families import CAUSAL
from pipeline.config.files import read_config_file
from pipeline.config.settled import Execution, Speedups, Strategy
from pipeline.engines import fsdp
from pipeline.launch.processes import Processes
from pipeline.launch.ranks import Place
from pipeline.model.scorer import Scorer, Scoring
from pipeline.system.parameters import parameter_count, pickle_without_weights
from tests.pipeline.launch.real import FORKS

pytestmark = pytest.mark.slow
PLACE = Place(5, 64, 5, 8)
SHAPES = {"1B": read_config_file("llama-1b-fsdp")["model"]["config"], "7B": {}}  # transformers' default is the 7B


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "c10d":
            self.counts[operation.overloadpacket.__name__.strip("_").removesuffix("_base")] += 1
        return operation(*args, **kwargs or {})


def join():
    dist.init_process_group("fake", rank=5, world_size=64, store=FakeStore())
    Processes.new_host_group = lambda self: None
    Processes.gather = lambda self, value: [value] * self.count
    fsdp.total_memory = lambda device: 20e9 * PLACE.local_count  # on a CPU, a node's processes share it


def as_sent(name, **changes):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**SHAPES[name] | changes))
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)  # buffers come with their values
    return pickle_without_weights(model)


def placed(sent, optimizer):
    speedups = Speedups(fast_head=True)
    scorer = Scorer(pickle.loads(sent), Scoring(CAUSAL), speedups, "bf16").train()
    processes = Processes(PLACE, "cpu", timedelta(minutes=1))
    execution = Execution(1024, 8, "bf16", speedups, Strategy("fsdp"))
    return fsdp.Fsdp(scorer, processes, execution, OptimConfig(name=optimizer))


def host_bytes_a_parameter(name):
    sent = as_sent(name)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    engine = placed(sent, "adamw")
    return 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / parameter_count(engine.model)


def collectives_in_a_step(name, optimizer):
    sent = as_sent(name, num_hidden_layers=2)
    mesh = fsdp._mesh(Processes(PLACE, "cpu", timedelta(minutes=1)), hybrid=False)  # it reads its ranks' values
    with FakeTensorMode(allow_non_fake_inputs=True), mock.patch.object(fsdp, "_mesh", return_value=mesh):
        engine = placed(sent, optimizer)
        ids = torch.zeros(8, 2048, dtype=torch.long)
        with Collectives() as seen:
            for is_last in (False, True):
                with nullcontext() if is_last else engine.no_sync(engine.module):
                    engine.backward(engine.module(input_ids=ids, labels=ids).loss_sum)
            engine.clip_grad_norm_(engine.module.parameters(), 1.0)
            engine.update()
    return dict(seen.counts)


@pytest.fixture(scope="module")
def one_rank():
    with ProcessPoolExecutor(1, FORKS, join) as pool:
        yield lambda *call: pool.submit(*call).result()


def test_a_rank_never_holds_the_whole_model(one_rank):
    """Its shard is on the host here, too: a sixty-fourth of 4 bytes."""
    assert one_rank(host_bytes_a_parameter, "7B") < 0.25


@pytest.mark.parametrize(
    ("name", "optimizer", "expected"),
    [
        # Two blocks and the root. Each pass gathers a block twice. A whole gradient that fits is reduced once.
        ("1B", "muon", {"allgather": 2 * (2 * 2 + 1), "reduce_scatter": 3, "allreduce": 1, "alltoall": 2 * 4}),
        ("7B", "adamw", {"allgather": 2 * (2 * 2 + 1), "reduce_scatter": 2 * 3, "allreduce": 1}),
    ],
)
def test_the_collectives_of_a_step_of_two_micro_batches(one_rank, name, optimizer, expected):
    assert one_rank(collectives_in_a_step, name, optimizer) == expected
