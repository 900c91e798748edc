"""Given the same batches and settings, the first layers of real models train as under transformers' trainers."""

import sys
from types import SimpleNamespace

import pytest
import torch
import transformers as hf

from tests.helpers import column
from tests.pipeline.finetuning.labelled import finetune, write

pytestmark = pytest.mark.slow

STEPS = 20
SEEN = {}
DISTILBERT = {"n_layers": 1, "dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}
# English, German, and which kind of thing it is
THINGS = [
    ("a dog", "ein Hund", "animal"),
    ("the old red car", "das alte rote Auto", "vehicle"),
    ("two cats", "zwei Katzen", "animal"),
    ("bread", "Brot", "food"),
    ("a very slow train", "ein sehr langsamer Zug", "vehicle"),
    ("cold soup", "kalte Suppe", "food"),
    ("my small horse", "mein kleines Pferd", "animal"),
]


class Recorder:
    """Keeps the first weights, and the texts of each batch. The reference tokenizes and pads them by itself."""

    def on_start(self, view):
        SEEN.update(weights={name: tensor.clone() for name, tensor in view.model.state_dict().items()}, batches=[])
        view.model.register_forward_pre_hook(self.record, with_kwargs=True)
        self.rows = []

    def record(self, model, _, inputs):
        if model.training:
            self.rows += inputs["input_ids"].tolist()

    def on_step(self, view):
        SEEN["batches"].append(dict.fromkeys(map(tuple, self.rows)))  # without filler, which repeats a row
        self.rows = []


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("distilbert/distilbert-base-uncased", DISTILBERT),
        ("google-t5/t5-small", {"num_layers": 1, "num_decoder_layers": 1, "dropout_rate": 0.0}),
    ],
)
def test_twenty_steps_match(tmp_path, monkeypatch, name, changes):
    is_t5 = "t5" in name
    labels = {english: german if is_t5 else kind for english, german, kind in THINGS}
    rows = [{"text": text, "label": label} for text, label in labels.items()]
    monkeypatch.setitem(sys.modules, "recorder", SimpleNamespace(Recorder=Recorder))
    run = finetune(
        tmp_path,
        name,
        model__config=changes,
        data__train=write(tmp_path / "a.jsonl", rows),
        data__validation=write(tmp_path / "b.jsonl", rows[:1]),
        train__steps=STEPS,
        train__batch_size=3,
        optim__lr=2e-4,
        optim__warmup=3,
        eval__every=STEPS,
        hooks="recorder:Recorder",
    )

    tokenizer, classes = hf.AutoTokenizer.from_pretrained(name), sorted(set(labels.values()))
    batches = [[tokenizer.decode(ids, skip_special_tokens=True) for ids in batch] for batch in SEEN["batches"]]
    assert sorted(text for batch in batches[:3] for text in batch) == sorted(labels)
    if is_t5:
        model = hf.AutoModelForSeq2SeqLM.from_pretrained(name, **changes)
        trainer_class, arguments_class = hf.Seq2SeqTrainer, hf.Seq2SeqTrainingArguments
        examples = [[tokenizer(text, text_target=labels[text]) for text in batch] for batch in batches]
        collate = hf.DataCollatorForSeq2Seq(tokenizer, model)
    else:
        model = hf.AutoModelForSequenceClassification.from_pretrained(name, num_labels=3, **changes)
        trainer_class, arguments_class = hf.Trainer, hf.TrainingArguments
        examples = [[{**tokenizer(text), "labels": classes.index(labels[text])} for text in batch] for batch in batches]
        collate = hf.DataCollatorWithPadding(tokenizer)
    model.load_state_dict(SEEN.pop("weights"))  # the same new head
    arguments = arguments_class(
        tmp_path / "trainer",
        max_steps=STEPS,
        learning_rate=2e-4,
        warmup_steps=3,
        weight_decay=0.01,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = trainer_class(model, arguments, collate, examples)
    trainer.get_train_dataloader = lambda: torch.utils.data.DataLoader(examples, batch_size=None, collate_fn=collate)
    trainer.train()

    theirs = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    assert len(theirs) == STEPS
    assert column(run) == pytest.approx(theirs, abs=1e-4)
    assert sum(theirs[-3:]) < 0.7 * sum(theirs[:3]), "the weights moved enough for a wrong update to show"
