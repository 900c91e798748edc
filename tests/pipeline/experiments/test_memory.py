"""The memory model, and the settling that a run and `plan` share."""

import pytest
import torch

from blocktrain import UserError
from pipeline.config import OptimConfig
from pipeline.config.settled import Execution, Speedups, Strategy, Zero
from pipeline.launch.processes import Processes
from pipeline.model.build import build_model
from pipeline.model.scorer import Scorer
from pipeline.pretraining.task import pretraining_task
from pipeline.runs.saved_run import Choices
from pipeline.training.settling.memory import Machine, Memory, kept_by, weightless_model
from pipeline.training.settling.settle import settle_precision
from tests.helpers import assembled, command, flags, load, tiny

REMEDIES = r"(?s)1\. gradient checkpointing.*2\. 8-bit Adam.*3\. sharding"
CPU = torch.device("cpu")
GPU = torch.device("cuda")


def task_of(model="bert", **settings):
    return pretraining_task(load(tiny("run", model, **settings)))


def memory_of(task, processes, precision="fp32", speedups=Speedups(True), strategy=Strategy(), optimizer="adamw"):  # noqa: B008
    execution = Execution(8, 1, precision, speedups, strategy)
    return Memory(weightless_model(task.model), task, execution, OptimConfig(optimizer), processes)


def test_when_nothing_fits_by_the_estimate_the_remedies_come_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.training.settling.memory.free_memory", lambda device: 1000)
    with pytest.raises(UserError, match=REMEDIES + ".*estimate"):
        assembled(tiny(tmp_path))
    assert command("eval", *flags(tiny(tmp_path / "run"))) == 0


def test_a_self_check_that_lacks_memory_does_not_blame_the_model(tmp_path, monkeypatch):
    def overflow(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Scorer, "forward", overflow)
    with pytest.raises(UserError, match=r"(?s)ran out of memory.*8-bit Adam"):
        assembled(tiny(tmp_path))


def test_each_remedy_lets_more_rows_fit():
    wide = {"model__config__hidden_size": 256, "model__config__intermediate_size": 1024, "data__block_size": 8}
    task = task_of("llama", model__config__num_hidden_layers=3, **wide)
    machine = Machine(CPU, 8, 1, "CPU", has_bf16=False, room=10**8)

    def rows(**changes):
        return memory_of(task, machine, **changes).rows_that_fit()

    assert 1 < rows() < rows(speedups=Speedups(True, gradient_checkpointing=True))
    assert rows() < rows(optimizer="adamw_8bit") < rows(strategy=Strategy("fsdp"))


def test_a_described_gpu_gets_the_largest_micro_batch_that_leaves_the_trials_headroom():
    machine = Machine(GPU, 1, 1, "ours", has_bf16=True)
    memory = memory_of(task_of(model__config__num_hidden_layers=1), machine, speedups=Speedups())
    assert memory.rows_that_fit() == 1  # its size is not known
    machine.room = int(memory.peak_bytes(5) / 0.9) + 10
    assert memory.rows_that_fit() == 5


def test_frozen_weights_have_no_gradient_and_no_optimizer_state():
    full = task_of("llama", model__config__hidden_size=1024)
    adapted = task_of("llama", model__config__hidden_size=1024, model__lora__rank=1)
    parameters = weightless_model(full.model).num_parameters()
    for strategy in (Strategy(), Strategy("fsdp"), Strategy("deepspeed"), Strategy("deepspeed", zero=Zero(3))):
        ours, theirs = (memory_of(task, Processes(), "bf16", strategy=strategy) for task in (full, adapted))
        assert ours.state_bytes() - theirs.state_bytes() > 8 * parameters


@pytest.mark.parametrize("name", ["bert", "modernbert", "llama", "gpt2", "t5"])
def test_the_trace_finds_what_autograd_really_keeps(name):
    task = task_of(name, model__config__num_hidden_layers=2 if name == "modernbert" else 1)  # it has two kinds
    row = task.validation[0].rows.arrays([0])
    real = Scorer(build_model(task.model)[0], task.phases[0].scoring, Speedups(fast_head=True), "bf16").train()
    traced = memory_of(task, Processes(), "bf16").kept_for_a_row
    assert traced == pytest.approx(kept_by(real, row, 8) - kept_by(real, row, 7), rel=0.02)


@pytest.mark.parametrize("name", ["bert", "llama", "gpt2", "t5"])
def test_the_bound_covers_what_autograd_really_keeps(name):
    task = task_of(name, model__attention="eager")
    row = dict.fromkeys(["input_ids", "labels"], torch.full((1, 32), 9).numpy())
    scorer = Scorer(build_model(task.model)[0], task.phases[0].scoring).train()
    real = kept_by(scorer, row, 8) - kept_by(scorer, row, 7)
    assert real < memory_of(task, Processes(), speedups=Speedups()).row_bytes() < 3 * real


@pytest.mark.parametrize(
    "model, device, has_bf16, earlier, expected",
    [
        ("bert", GPU, True, None, "bf16"),
        ("bert", GPU, True, "fp16", "fp16"),
        ("bert", GPU, False, None, "fp16"),
        ("t5", GPU, False, None, "fp32"),
        ("bert", CPU, False, None, "fp32"),
        ("bert", CPU, False, "bf16", "bf16"),
    ],
)
def test_auto_precision(model, device, has_bf16, earlier, expected):
    machine = Machine(device, 2, 2, "ours", has_bf16)
    assert settle_precision(task_of(model, train__precision="auto"), Choices(earlier), machine) == expected
