import json
from types import SimpleNamespace

import pytest
import torch

from blocktrain import UserError
from pipeline.config import OptimConfig
from pipeline.config.settled import Execution, Speedups, Strategy
from pipeline.launch.processes import Processes
from pipeline.model.build import build_model
from pipeline.model.scorer import Scorer
from pipeline.pretraining.task import pretraining_task
from pipeline.training import memory
from tests.helpers import column, command, files, flags, load, run, tiny, weights

REMEDIES = r"(?s)1\. gradient checkpointing.*2\. 8-bit Adam.*3\. sharding"


@pytest.mark.slow
def test_the_plan_foretells_the_run_and_writes_nothing(tmp_path, capsys):
    out = tmp_path / "runs" / "first"
    assert command("plan", "--json", *flags(tiny(out, log__trackers=["wandb"], log__profile_steps=1))) == 0
    plan = json.loads(capsys.readouterr().out)
    assert not any(tmp_path.iterdir())
    run(out)
    assert plan["parameters"] == sum(each.numel() for each in weights(out).values())
    assert plan["tokens"] == column(out, "train/tokens")[-1]
    assert plan["passes"] == {"corpus-v1": column(out, "train/epochs")[-1]}
    stored = sum(file.stat().st_size for file in out.glob("checkpoints/*/*.safetensors"))
    assert plan["checkpoint_bytes"] == pytest.approx(stored, rel=0.1)  # headers are not counted
    assert 3600 * plan["hours"] > 5 * 8 * 32 / plan["tokens_per_s"] > 0

    before = files(out)
    assert command("plan", *flags(tiny(out, checkpoint__keep=10**12))) == 0
    printed = capsys.readouterr()
    assert f"{plan['parameters']:,}" in printed.out and "will not fit on this disk" in printed.err
    assert files(out) == before


def test_when_nothing_fits_by_the_estimate_the_remedies_come_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda device: 1000)
    with pytest.raises(UserError, match=REMEDIES + ".*estimate"):
        run(tmp_path / "run")
    assert command("eval", *flags(tiny(tmp_path / "run"))) == 0


def test_a_self_check_that_lacks_memory_does_not_blame_the_model(tmp_path, monkeypatch):
    def overflow(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Scorer, "forward", overflow)
    with pytest.raises(UserError, match=r"(?s)ran out of memory.*8-bit Adam"):
        run(tmp_path)


def test_each_remedy_raises_the_estimate(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda device: 8 * 10**7)
    wide = {"model__config__hidden_size": 256, "model__config__intermediate_size": 1024, "data__block_size": 8}
    task = pretraining_task(load(tiny(tmp_path, "llama", model__config__num_hidden_layers=3, **wide)))
    model = build_model(task.model)[0]
    processes = SimpleNamespace(device=torch.device("cpu"), count=8, local_count=1, gather=lambda rows: [rows])

    def rows(checkpointing=False, optimizer="adamw", strategy="ddp"):
        execution = Execution(8, 1, "fp32", Speedups(True, checkpointing), Strategy(strategy))
        return memory.Memory(model, task, execution, OptimConfig(optimizer), processes).rows_that_fit()

    assert rows() < rows(checkpointing=True)
    assert rows() < rows(optimizer="adamw_8bit") < rows(strategy="fsdp")


@pytest.mark.parametrize("name", ["bert", "llama", "gpt2", "t5"])
def test_the_estimate_covers_what_autograd_keeps(tmp_path, name):
    task = pretraining_task(load(tiny(tmp_path, name, model__attention="eager")))
    model, kept, ids = build_model(task.model)[0], {}, torch.full((8, 32), 9)
    weights = {parameter.data_ptr() for parameter in model.parameters()}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        Scorer(model, task.scoring).train()(input_ids=ids, labels=ids)
    real = sum(size for address, size in kept.items() if address not in weights)
    execution = Execution(8, 8, "fp32", Speedups(), Strategy())
    assert real < 8 * memory.Memory(model, task, execution, OptimConfig(), Processes()).row_bytes() < 3 * real
