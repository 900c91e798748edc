"""Whole runs on the simulated device."""

import gc
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

from blocktrain import UserError
from pipeline.launch.processes import Processes
from pipeline.model.fast import fused_loss
from tests import simulated_device
from tests.helpers import MODELS, StopAt, column, run, same_weights, status
from tests.pipeline.finetuning.labelled import finetune
from tests.pipeline.inference import stock
from tests.pipeline.launch.real import FORKS
from tests.simulated_device import card

pytestmark = pytest.mark.slow
ONE_LAYER = {name: config | {"num_hidden_layers": 1} for name, config in MODELS.items()}
ONE_LAYER["t5"] |= {"num_decoder_layers": 1}
SEARCH = {"train__batch_size": 24, "train__steps": 2, "eval__max_blocks": 24, "model__config": ONE_LAYER["bert"]}
NARROW = SEARCH | {"model__config": ONE_LAYER["bert"] | {"intermediate_size": 8, "hidden_size": 8}}
REMEDIES = r"(?s)1\. gradient checkpointing.*2\. 8-bit Adam.*3\. sharding"


def install():
    device = simulated_device.install()
    Processes.join = lambda timeout_minutes: Processes(device=device)


def with_card(total, function, *args, **settings):
    gc.collect()  # or an earlier run's tensors would be freed in this one, and leave it more room
    card.total = total + card.used
    card.reset_peak_memory_stats()
    with mock.patch("pipeline.monitor.pace.MATRIX_SIZES", (16,)):
        return function(*args, **settings)


@pytest.fixture(scope="module")
def on_device():
    """Calls a function in the process that has the device, with `total` bytes of memory."""
    with ProcessPoolExecutor(1, FORKS, install) as pool:
        yield lambda *call, total=2**30, **settings: pool.submit(with_card, total, *call, **settings).result()


class Watch:
    """The most waits in a step that is not logged, and where and in what precision the model ran."""

    def __init__(self):
        self.waits = []
        self.outputs = set()

    def on_start(self, view):
        def note(module, _, output):
            self.outputs.add((output.device.type, output.dtype))

        layers = [module for module in view.model.modules() if type(module).__name__ in ("Linear", "Conv1D")]
        layers[0].register_forward_hook(note)

    def on_step(self, view):
        self.waits.append(card.waits)


def watched(train, *args, **settings):
    watch = Watch()
    train(*args, hooks=[watch], train__steps=3, log__every=100, **settings)
    return watch.waits[2] - watch.waits[1], watch.outputs


def finetuned(folder, model, hooks, **settings):
    with mock.patch(f"{__name__}.Watch", hooks[0]):
        finetune(folder, model, hooks=f"{__name__}:Watch", **settings)


@pytest.mark.parametrize(
    ("model", "precision", "settings"),
    [
        ("bert", "fp16", {"train__gradient_checkpointing": True}),
        ("modernbert", "bf16", {"optim__name": "muon", "data__isolate_documents": True}),
        ("gpt2", "bf16", {"train__fast_head": False}),
        ("llama", "fp16", {"train__fast_head": True}),
        ("t5", "bf16", {}),
    ],
)
def test_each_objective_trains_as_on_the_cpu_with_one_wait_a_step(on_device, tmp_path, model, settings, precision):
    settings = settings | {"train__micro_batch_size": 4, "model__config": ONE_LAYER[model], "eval__max_blocks": 4}
    waits, outputs = on_device(watched, run, tmp_path / "device", model, train__precision=precision, **settings)
    assert (waits, outputs) == (1, {("sim", {"bf16": torch.bfloat16, "fp16": torch.float16}[precision])})
    watched(run, tmp_path / "cpu", model, **settings)
    for key in ("train/loss", "eval/loss", "train/grad_norm"):
        assert column(tmp_path / "device", key) == pytest.approx(column(tmp_path / "cpu", key), rel=0.02)


@pytest.mark.parametrize(("model", "precision"), [("bert", "bf16"), ("t5", "fp16")])
def test_finetuning_trains_as_on_the_cpu_with_one_wait_a_step(on_device, tmp_path, model, precision):
    base = run(tmp_path / "base", model, model__config=ONE_LAYER[model], train__steps=1, data__block_size=64).model
    waits, outputs = on_device(watched, finetuned, tmp_path / "device", base, train__precision=precision)
    assert (waits, {device for device, _ in outputs}) == (1, {"sim"})
    watched(finetuned, tmp_path / "cpu", base)
    assert column(tmp_path / "device" / "run") == pytest.approx(column(tmp_path / "cpu" / "run"), rel=0.02)


def mixes_devices():
    with pytest.raises(RuntimeError, match="on the same device"):
        torch.ones(2, device="sim") + torch.ones(2)
    return card.operations


def test_the_device_refuses_mixed_tensors_and_counts_operations(on_device):
    assert on_device(mixes_devices) + 1 == on_device(mixes_devices) - 1


def chosen(out):
    return status(out)["record"]["choices"]["micro_batch_size"]


def peak_of(*args, **settings):
    before = card.used
    run(*args, **settings)
    return card.peak - before


@pytest.fixture(scope="module")
def whole(on_device, tmp_path_factory):
    """The folder and the peak memory of a run that has room for its whole batch."""
    out = tmp_path_factory.mktemp("whole")
    return out, on_device(peak_of, out, **SEARCH | {"train__steps": 3})


@pytest.fixture(scope="module")
def narrow_peak(on_device, tmp_path_factory):
    return on_device(peak_of, tmp_path_factory.mktemp("narrow"), **NARROW)


def test_the_search_finds_the_largest_size_that_fits_and_leaves_no_trace(on_device, whole, tmp_path):
    peaks = {size: on_device(peak_of, tmp_path / str(size), train__micro_batch_size=size, **SEARCH) for size in (6, 8)}
    total = int((peaks[6] + peaks[8]) / 2 / 0.9)  # a tenth is kept free
    assert on_device(peak_of, tmp_path / "auto", total=total, **SEARCH) == peaks[6], "the trial's peak is forgotten"
    assert chosen(tmp_path / "auto") == 6 and same_weights(tmp_path / "auto", tmp_path / "6")
    assert chosen(whole[0]) == 24


def reads_logits(view):
    return {"own": view.losses.mean()}


class OwnLoss:
    family = "mlm"

    def collate(self, blocks, keys):
        return {"input_ids": blocks, "labels": blocks}

    def loss(self, model, batch):
        try:
            return model(**batch).loss * batch["labels"].numel()
        except torch.OutOfMemoryError:
            pass
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")


def test_the_search_counts_evaluation_and_knows_other_ways_to_run_out(on_device, whole, narrow_peak, tmp_path):
    total, narrow = int(1.3 * whole[1]), int(1.3 * narrow_peak)
    assert on_device(run, tmp_path / "metric", total=narrow, eval__metrics=[reads_logits], **NARROW).finished
    assert on_device(run, tmp_path / "own", total=total, objective__name=OwnLoss(), **SEARCH).finished
    assert max(chosen(tmp_path / "metric"), chosen(tmp_path / "own")) < 24


def test_a_requeue_onto_a_smaller_device_searches_again_and_onto_the_same_does_not(on_device, whole, tmp_path):
    settings = SEARCH | {"train__steps": 3}
    reference, peak = whole
    on_device(run, tmp_path / "run", hooks=[StopAt(1)], **settings)
    on_device(run, tmp_path / "run", total=peak // 2, hooks=[StopAt(2)], **settings)
    assert (smaller := chosen(tmp_path / "run")) < 24
    assert on_device(run, tmp_path / "run", **settings).finished and chosen(tmp_path / "run") == smaller
    assert column(tmp_path / "run") == pytest.approx(column(reference), abs=1e-5)


def test_a_resume_without_the_fast_head_searches_again(on_device, narrow_peak, tmp_path):
    total = int(1.3 * narrow_peak)
    on_device(run, tmp_path / "run", total=total, hooks=[StopAt(1)], **NARROW)
    assert chosen(tmp_path / "run") == 24
    assert on_device(run, tmp_path / "run", total=total, train__fast_head=False, **NARROW).finished
    assert chosen(tmp_path / "run") < 24


def test_when_nothing_fits_the_remedies_come_in_order(on_device, tmp_path):
    with pytest.raises(UserError, match=REMEDIES):
        on_device(run, tmp_path / "run", total=400_000, train__fast_head=False, **SEARCH)
    assert not (tmp_path / "run").exists()
    with pytest.raises(UserError, match=r"(?s)ran out of memory.*1\. a smaller train.micro_batch_size"):
        on_device(run, tmp_path / "run", total=10**6, train__micro_batch_size=24, **SEARCH)


def with_a_head_that_is_wrong_in_fp16(out, **settings):
    def product(left, right):
        return (left @ right) * (2 if left.device.type == "sim" and left.dtype == torch.float16 else 1)

    with mock.patch.object(fused_loss, "_product", product):
        run(out, train__steps=1, train__micro_batch_size=8, model__config=ONE_LAYER["bert"], **settings)
    return status(out)["record"]["choices"]["fast_head"]


def test_a_fast_path_is_checked_on_the_device_and_in_the_precision_that_run(on_device, tmp_path):
    assert on_device(with_a_head_that_is_wrong_in_fp16, tmp_path / "a", train__precision="bf16") is True
    assert on_device(with_a_head_that_is_wrong_in_fp16, tmp_path / "b", train__precision="fp16") is False


def test_pairs_and_prompts_on_the_device(on_device, tmp_path):
    settings = SEARCH | {"eval__pairs": [stock.write_pairs(tmp_path / "pairs.jsonl")], "eval__prompts": ["1 [MASK]"]}
    result = on_device(run, tmp_path / "run", **settings)
    assert result.metrics["eval/pairs/accuracy"] == stock.plain_accuracy(result.load_model(), 32)
    assert (tmp_path / "run" / "completions.jsonl").read_text().count("\n") == 2
