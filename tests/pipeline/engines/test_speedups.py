"""Compile, gradient checkpointing and odd models, under every engine."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from pipeline.model import scorer
from pipeline.model.fast.self_check import SelfCheck
from pipeline.system.parameters import transformer_blocks
from tests.helpers import DECODER, SHAPE, run
from tests.pipeline.engines.cases import (
    BRIEF,
    DDP,
    ENGINES,
    FSDP,
    SHALLOW,
    SHALLOW_T5,
    assert_same_training,
    probed,
    rank,
    zero,
)

pytestmark = pytest.mark.slow


def compiled(out, **settings):
    """For each graph: how many linear layers it has, whether it trains, and how often it ran."""
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        parts = [part for part in graph.modules() if isinstance(part, torch.fx.GraphModule)]
        linears = sum(node.target is torch._C._nn.linear for part in parts for node in part.graph.nodes)
        graphs.append(facts := [linears, torch.is_grad_enabled(), 0])
        function = torch._dynamo.lookup_backend("aot_eager" if torch.is_grad_enabled() else "eager")(graph, inputs)

        def counted(*args):
            facts[2] += 1
            return function(*args)

        return counted

    with (
        mock.patch.object(scorer, "COMPILE_BACKEND", backend),
        mock.patch.object(SelfCheck, "speedups", return_value=None),  # it knows no engine, and has tests of its own
    ):
        run(out, "llama", train__compile=True, **BRIEF, **settings)
    return sorted(graphs)


@pytest.mark.parametrize(("engine", "recomputes"), [("ddp", False), ("zero2", False), ("fsdp", True), ("zero3", True)])
def test_a_block_compiles_to_one_graph(pair, alone, tmp_path, engine, recomputes):
    graphs, _ = pair(compiled, tmp_path, **ENGINES[engine], train__gradient_checkpointing=recomputes)
    layers, passes, evaluations, steps = 2, 2, 2, 4
    evaluating, training = layers * passes * evaluations, layers * passes * steps
    *to_evaluate, to_train = (graph for graph in graphs if graph[0])
    assert to_train == [7, True, training]
    assert sum(runs for linears, _, runs in to_evaluate if linears == 7) == evaluating
    assert len(to_evaluate) <= 1 + recomputes  # transformers may then make the first block's input need a gradient
    assert_same_training(tmp_path, alone("llama", **BRIEF))


def with_idle_and_frozen_parameters(model):
    """One layer is never used, and one weight is frozen."""
    model.bert.encoder.layer[0].spare = torch.nn.Linear(3, 3)
    model.bert.embeddings.position_embeddings.weight.requires_grad = False
    return model


def block_passes(out, **settings):
    passes = []

    class Count:
        def on_start(self, view):
            layer = transformer_blocks(view.model)[0].attention.self.query
            layer.register_forward_pre_hook(lambda module, _: passes.append(module.training))

    run(out, hooks=[Count()], **settings)
    return sum(passes)


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2", "zero3"])
def test_checkpointing_recomputes_beside_parameters_without_a_gradient(pair, alone, tmp_path, engine):
    settings = SHALLOW | {"model__transform": with_idle_and_frozen_parameters}
    passes = pair(block_passes, tmp_path, **ENGINES[engine], **settings, train__gradient_checkpointing=True)
    assert passes == [2 * 2 * 4] * 2
    assert_same_training(tmp_path, alone(**settings))


def whole_blocks_at_the_head(out, **settings):
    """How many blocks' first matrices are still in memory when a training pass reaches the final norm."""
    storages, counts = {}, []

    def note(layer, *_):
        storages[layer] = StorageWeakRef(layer.weight.untyped_storage())

    def count(norm, _):
        if norm.training:
            alive = [torch.UntypedStorage._new_with_weak_ptr(each.cdata) for each in storages.values()]
            counts.append(sum(storage is not None and storage.nbytes() > 0 for storage in alive))

    class Watch:
        def on_start(self, view):
            for block in transformer_blocks(view.model):
                block.mlp.up_proj.register_forward_hook(note, prepend=True)
            view.model.model.norm.register_forward_pre_hook(count)

    run(out, "llama", model__config=DECODER | {"intermediate_size": 512}, hooks=[Watch()], **settings)
    return max(counts)


def test_gathered_weights_are_let_go(pair, tmp_path):
    # DeepSpeed's look-ahead is larger than this whole model.
    (file := tmp_path / "zero.json").write_text('{"zero_optimization": {"stage3_prefetch_bucket_size": 0}}')
    engines = {"ddp": DDP, "fsdp": FSDP, "zero3": zero(3) | {"train__deepspeed__config": str(file)}}
    short = {"train__precision": "bf16", "train__steps": 3, "eval__max_blocks": 1}
    found = {name: pair(whole_blocks_at_the_head, tmp_path / name, **engines[name], **short)[0] for name in engines}
    assert found == {"ddp": 2, "fsdp": 0, "zero3": 0}


def generate_and_go_on(out, **settings):
    texts = []

    def generate(synced, model):
        prompt = torch.tensor([[20, 21, 22, 23]])
        length = 3 + 2 * rank()  # the processes finish at different times
        return model.generate(prompt, min_new_tokens=length, max_new_tokens=length, synced_gpus=synced).tolist()[0][:4]

    class Sample:
        def on_step(self, view):
            if view.step in (2, 3):
                texts.append(view.call(partial(generate, view.accelerator.execution.strategy.shards_weights)))

    run(out, "t5", hooks=[Sample()], **SHALLOW_T5, **settings)
    return texts


@pytest.fixture(scope="module")
def generated_alone(tmp_path_factory):
    return generate_and_go_on(tmp_path_factory.mktemp("generated"))


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_generating_between_steps(pair, alone, generated_alone, tmp_path, engine):
    assert pair(generate_and_go_on, tmp_path, **ENGINES[engine]) == [generated_alone] * 2
    assert_same_training(tmp_path, alone("t5", **SHALLOW_T5))


EXPERTS = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_heads": 2, "dropout_rate": 0.0, "router_jitter_noise": 0.0}
EXPERTS |= {"num_layers": 2, "num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
SWITCH = BRIEF | {"model__config": EXPERTS | {"num_experts": 16, "router_aux_loss_coef": 0.0}}


def count_idle(live):
    steps = [state["step"].item() for state in live.accelerator.optimizer.state.values()]
    return sum(step < SWITCH["train__steps"] for step in steps)


def test_idle_experts(pair, alone, tmp_path):
    assert min(pair(probed, count_idle, tmp_path / "ddp", "switch_transformers", **SWITCH)) > 0
    assert_same_training(tmp_path / "ddp", alone("switch_transformers", **SWITCH))
    pair(run, tmp_path / "fsdp", "switch_transformers", **FSDP, **SWITCH)
    assert_same_training(tmp_path / "fsdp", alone("switch_transformers", **SWITCH), 0.01)  # idle means a zero gradient


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2", "zero3"])
def test_experts_in_one_tensor(pair, alone, tmp_path, engine):
    pair(run, tmp_path, "mixtral", **ENGINES[engine], **SHALLOW)
    assert_same_training(tmp_path, alone("mixtral", **SHALLOW))


def test_ddp_with_layers_skipped_at_random(pair, alone, tmp_path):
    config = SHAPE | {"ffn_dim": 32, "word_embed_proj_dim": 32, "layerdrop": 0.5, "dropout": 0.0}
    settings = {"model__config": config, "train__fast_head": False, "train__micro_batch_size": 2}
    pair(run, tmp_path, "opt", **settings)
    assert_same_training(tmp_path, alone("opt", **settings))
