"""Given the same batches and settings, every task trains as under transformers' trainers."""

import numpy as np
import pytest
import torch
import transformers as hf

import blocktrain
from tests.helpers import column
from tests.pipeline.finetuning.labelled import MAKERS, finetune, write

pytestmark = pytest.mark.slow

STEPS = 20


class Recorder:
    """Keeps the first weights, and the ids of each batch's rows. The reference tokenizes and pads them by itself."""

    def on_start(self, view):
        self.weights = {name: tensor.clone() for name, tensor in view.model.state_dict().items()}
        self.batches = [[]]
        view.model.register_forward_pre_hook(self.record, with_kwargs=True)

    def record(self, model, _, inputs):
        if model.training:
            rows = zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
            self.batches[-1] += [tuple(ids[mask.bool()].tolist()) for ids, mask in rows]

    def on_step(self, view):
        self.batches.append([])


def stock_example(task, row, tokenizer, label2id):
    """Prepare a row as transformers' own guides do."""
    if task == "text-to-text":
        return tokenizer(row["text"], text_target=row["label"])
    if task == "classification":
        return {**tokenizer(row["text"]), "labels": label2id[row["label"]]}
    if task == "regression":
        return {**tokenizer(row["text"]), "labels": row["label"]}
    if task == "multi-label":
        return {**tokenizer(row["text"]), "labels": [float(label in row["label"]) for label in label2id]}
    tokens = tokenizer([row["tokens"][0], *(f" {word}" for word in row["tokens"][1:])], is_split_into_words=True)
    pieces = zip(tokens.word_ids(), tokens.tokens(), strict=True)
    words = [None if piece == "Ġ" else word for word, piece in pieces]  # a bare space is no piece of the word
    firsts = [None if word == before else word for before, word in zip([None, *words], words, strict=False)]
    return {**tokens, "labels": [-100 if word is None else label2id[row["tags"][word]] for word in firsts]}


@pytest.mark.parametrize("task", MAKERS)
def test_twenty_steps_match(tmp_path, pretrained, task):
    base = pretrained("t5" if task == "text-to-text" else "bert")
    rows = MAKERS[task](30)
    recorder = Recorder()
    result = blocktrain.finetune(
        out=str(tmp_path / "run"),
        task=task,
        model={"name": str(base)},
        data={"train": write(tmp_path / "a.jsonl", rows), "validation": write(tmp_path / "b.jsonl", rows[:1])},
        # Where there are two passes, one row of the second is filler.
        train={
            "steps": STEPS,
            "batch_size": 5,
            "micro_batch_size": 3 if task != "text-to-text" else 5,
            "precision": "fp32",
        },
        optim={"lr": 5e-3, "warmup": 3},
        eval={"every": STEPS},
        log={"every": 1},
        hooks=[recorder],
    )

    tokenizer = hf.AutoTokenizer.from_pretrained(base)
    model = result.load_model()
    model.load_state_dict(recorder.weights)  # the same new head
    examples = [stock_example(task, row, tokenizer, model.config.label2id) for row in rows]
    by_ids = {tuple(example["input_ids"]): example for example in examples}
    batches = [[by_ids[ids] for ids in batch[:5]] for batch in recorder.batches[:STEPS]]
    options = {"max_steps": STEPS, "learning_rate": 5e-3, "warmup_steps": 3, "weight_decay": 0.01, "logging_steps": 1}
    options |= {"save_strategy": "no", "report_to": [], "use_cpu": not torch.cuda.is_available()}
    if task == "text-to-text":
        collate = hf.DataCollatorForSeq2Seq(tokenizer, model)
        trainer = hf.Seq2SeqTrainer(model, hf.Seq2SeqTrainingArguments(tmp_path / "t", **options), collate, batches)
    else:
        collate = (hf.DataCollatorForTokenClassification if task == "tokens" else hf.DataCollatorWithPadding)(tokenizer)
        trainer = hf.Trainer(model, hf.TrainingArguments(tmp_path / "t", **options), collate, batches)
    trainer.get_train_dataloader = lambda: torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=collate)
    trainer.train()

    theirs = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    assert len(theirs) == STEPS
    assert column(tmp_path / "run") == pytest.approx(theirs, abs=1e-4)
    assert np.ptp(theirs) > 0.05, "the weights moved enough for a wrong update to show"


def test_a_published_model_starts_at_its_stock_loss(tmp_path):
    name = "google-t5/t5-small"
    shape = {"num_layers": 1, "num_decoder_layers": 1, "dropout_rate": 0.0}
    rows = [{"text": "the old red car", "label": "das alte rote Auto"}, {"text": "bread", "label": "Brot"}]
    path = write(tmp_path / "a.jsonl", rows)
    frugal = {"model__config": shape, "model__freeze": ["shared"], "train__steps": 1, "train__batch_size": 2}
    run = finetune(tmp_path, name, data__train=path, data__validation=path, **frugal)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(name, **shape)
    batch = hf.DataCollatorForSeq2Seq(tokenizer)([stock_example("text-to-text", row, tokenizer, {}) for row in rows])
    assert column(run) == pytest.approx([model(**batch).loss.item()], abs=1e-4)
