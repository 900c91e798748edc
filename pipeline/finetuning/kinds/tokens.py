"""A tag for each word: named entities, parts of speech and the like."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby
from operator import eq

import numpy as np
from torch.nn import functional

from data_prep.common.errors import UserError
from data_prep.common.notices import log
from data_prep.sources import fields
from data_prep.sources.discovery import InputFile, Source, format_by_content, format_by_extension
from data_prep.sources.plain_text import PlainText
from data_prep.sources.record import Advance, BadRecord, ReadOptions, Record
from pipeline.batch import NO_TARGET, Tensors
from pipeline.config.families import TAGGER
from pipeline.finetuning.conll import TAG_FIELDS, WORD_FIELDS, Sentence, holds_running_text, read_conll
from pipeline.finetuning.encoding import CHUNK, Column, Encoded, ExampleEncoder
from pipeline.finetuning.example_scores import Scores
from pipeline.finetuning.examples import PLACES_SHOWN, Example, is_missing, items_in, ordered_classes, shown, spelling
from pipeline.finetuning.kinds.alignment import Frame, split_words, windows
from pipeline.finetuning.kinds.entities import OUTSIDE, entities, is_entity_tag, marks_entities, role
from pipeline.finetuning.kinds.kind import Answer, Kind, Pair, Reader, most_common
from pipeline.finetuning.settings import TOKENS
from pipeline.model.scorer import Scorer

RECORD_FORMATS = ("json", "parquet", "arrow")


class TaggedWords(Reader):
    _tag_field = "tags"  # of the file that is being read

    @property
    def options(self) -> ReadOptions:
        config = self.config
        columns = (config.text_field or "text", config.label_field, *WORD_FIELDS, *TAG_FIELDS)
        return ReadOptions(None if config.format == "conll" else config.format, config.encoding, "line", columns)

    def sources(self, inputs: str, options: ReadOptions | None = None) -> list[Source]:
        """Find the files as text at first, since `prep` would refuse a CoNLL file or take it for a table."""
        found = super().sources(inputs, replace(self.options, format=self.options.format or "text"))
        return [InputFile.at(each.path, self._format(each)) if isinstance(each, InputFile) else each for each in found]

    def _format(self, file: InputFile) -> str:
        if self.config.format:
            return self.config.format
        named = format_by_extension(file.path)
        if named in (*RECORD_FORMATS, "csv"):
            return str(named)
        found = format_by_content(file.path, self.options)
        if found in RECORD_FORMATS:
            return str(found)
        return "text" if not self.needs_labels and holds_running_text(file.path, self.config.encoding) else "conll"

    def records(self, source: Source, advance: Advance) -> Iterator[Record]:
        if isinstance(source, InputFile) and source.format == "conll":
            return read_conll(source.path, self.config, advance)
        return super().records(source, advance)

    def parser(self, sample: list[Record]) -> Callable[[Record], Example]:
        if isinstance(sample[0].fields, Sentence):
            word_field = "words"
            self._tag_field = "tags"
        else:
            named = None if isinstance(sample[0].fields, PlainText) else self.config.text_field
            word_field = _field(sample, named, (*WORD_FIELDS, "text"))
            fields.require_field(sample, word_field, "--data.text_field")
            named = None if self.config.label_field == "label" else self.config.label_field
            self._tag_field = _field(sample, named, ("label", *TAG_FIELDS))
            if self.needs_labels:
                fields.require_field(sample, self._tag_field, "--data.label_field")
            if not named and self._tag_field not in ("label", "tags"):
                log.info(f"{sample[0].source}: the tags are taken from the field '{self._tag_field}'.")

        def parse(record: Record) -> Example:
            value = fields.value_of(record, word_field)
            value = value.split() if isinstance(record.fields, PlainText) else value
            words = () if is_missing(value) else _spellings(value, record, word_field)
            example = Example(words, self.label(record), record.place, lines=getattr(record.fields, "lines", ()))
            if example.label is not None and len(example.label) != len(words):
                raise BadRecord(record.place, f"the sentence has {len(words):,} words but {len(example.label):,} tags")
            if "" in (example.label or ()):
                raise BadRecord(word_place(example, example.label.index("")), "the tag is missing")
            return example

        return parse

    def label(self, record: Record) -> tuple[str, ...] | None:
        value = fields.lookup(record.fields, self._tag_field)
        return None if is_missing(value) else _spellings(value, record, self._tag_field) or None


class Tokens(Kind):
    name = TOKENS
    family = TAGGER
    reader = TaggedWords

    def __init__(self, classes: Sequence[str] = ()) -> None:
        super().__init__(classes)
        self.has_entities = marks_entities(classes)
        self.headline = "eval/entity_f1" if self.has_entities else "eval/accuracy"

    @classmethod
    def classes_of(cls, train: Sequence[Example], field: str) -> list[str]:
        if len(train) == 1 or all(len(example.texts) == 1 for example in train):
            raise UserError(
                f"{train[0].place}: the training set reads as one sentence, or as sentences of one word. Give CoNLL "
                "with a blank line after each sentence, or lists of words and tags. data.format names the format."
            )
        firsts: dict[str, str] = {}
        for example in train:
            for tag in sorted(set(example.label) - firsts.keys(), key=example.label.index):
                firsts[tag] = word_place(example, example.label.index(tag))
        if len(firsts) < 2:
            raise UserError("Every training word has the same tag. Set data.label_field to another field or column.")
        odd = [tag for tag in firsts if not is_entity_tag(tag)]
        if marks_entities(firsts) and odd:
            raise UserError(f"{firsts[odd[0]]}: the tag{shown(odd[0])} is neither O nor like B-TYPE. Mend it.")
        if not marks_entities(firsts) and (OUTSIDE in firsts or all(tag.isdecimal() for tag in firsts)):
            log.warning("these tags are scored word by word. For entity F1, write them like B-PER, I-PER and O.")
        return ordered_classes(firsts)

    @staticmethod
    def classes_in(example: Example) -> Sequence[str]:
        return example.label

    def check(self, examples: Sequence[Example], name: str) -> str | None:
        """Warn of broken sequences. Published sets have them too, and their scores count them as seqeval does."""
        spans = [(example, span) for example in examples if self.has_entities for span in entities(example.label)]
        faults = []
        for edge, marks in enumerate(("BS", "ES")):
            unmarked = [(e, span[edge]) for e, span in spans if role(e.label[span[edge]]) not in marks]
            # IOB1 marks hardly any start, and only BIOES marks the ends.
            if 2 * len(unmarked) <= len(spans):
                faults += unmarked
        if faults:
            places = "; ".join(word_place(*fault) for fault in faults[:PLACES_SHOWN])
            log.warning(
                f"the {name} tags are broken in {len(faults):,} places, where an entity lacks its first or "
                f"last tag. It counts as one all the same: {places}{'; ...' * (len(faults) > PLACES_SHOWN)}"
            )
        return super().check(examples, name)

    def encode(self, encoder: ExampleEncoder, examples: Sequence[Example]) -> Encoded:
        frame = Frame(encoder.tokenizer, encoder.input_names)
        room = encoder.max_length - frame.size
        chunks = ([e.texts for e in examples[start : start + CHUNK]] for start in range(0, len(examples), CHUNK))
        sentences = chain.from_iterable(split_words(encoder.tokenizer, chunk) for chunk in chunks)
        columns: dict[str, Column] = defaultdict(list)
        owners = []
        too_long = 0
        for number, (example, (ids, firsts)) in enumerate(zip(examples, sentences, strict=True)):
            tags = np.array([self.numbers.get(tag, 0) for tag in example.label or [""] * len(firsts)])
            too_long += len(ids) > room
            for pieces, words in windows(firsts, len(ids), room):
                row = frame.around(ids[pieces])
                row["labels"] = np.full_like(row["input_ids"], NO_TARGET)
                row["labels"][firsts[words] - pieces.start + frame.before] = tags[words]
                owners.append(number)
                for name, array in row.items():
                    columns[name].append(array)
        return Encoded(dict(columns), encoder.tokenizer.pad_token_id, encoder.pads_left, too_long, owners=owners)

    def answer(self, encoder: ExampleEncoder, scorer: Scorer, batch: Tensors) -> list[Answer]:
        is_first = batch["labels"] != NO_TARGET
        logits = scorer.target_logits(batch).float()
        losses = functional.cross_entropy(logits, batch["labels"][is_first], reduction="none")
        columns = (logits.argmax(dim=-1), logits.softmax(dim=-1).amax(dim=-1), losses)
        counts = is_first.sum(dim=1).tolist()
        return [
            Answer(tuple(self.classes[n] for n in tags.tolist()), tuple(shares.tolist()), float(loss.sum()), len(tags))
            for tags, shares, loss in zip(*(column.cpu().split(counts) for column in columns), strict=True)
        ]

    def by_example(self, encoded: Encoded, answers: list[Answer]) -> list[Answer]:
        joined = []
        for _, rows in groupby(zip(encoded.owners, answers, strict=True), key=lambda row: row[0]):
            tags, shares, losses, targets = zip(*(answer for _, answer in rows), strict=True)
            joined.append(Answer(tuple(chain(*tags)), tuple(chain(*shares)), sum(losses), sum(targets)))
        return joined

    def score(self, examples: Sequence[Example], answers: Sequence[Answer]) -> Scores:
        sentences = [(example.label, answer.label) for example, answer in zip(examples, answers, strict=True)]
        correct = [sum(map(eq, *sentence)) for sentence in sentences]
        if self.has_entities:
            return self.paired_scores("entities", answers, correct, [_entity_pairs(*each) for each in sentences])
        return self.paired_scores("tags", answers, correct, [list(zip(*each, strict=True)) for each in sentences])

    def majority(self, train: Sequence[Example], examples: Sequence[Example]) -> list[Answer]:
        tag = most_common(tag for example in train for tag in example.label)
        return [Answer((tag,) * len(example.texts), targets=len(example.texts)) for example in examples]


def word_place(example: Example, word: int) -> str:
    if example.lines:
        return f"{example.place.rpartition(' ')[0]} {example.lines[word]}"
    return f"{example.place}, word {word + 1}"


def _entity_pairs(expected_tags: Sequence[str], predicted_tags: Sequence[str]) -> list[Pair]:
    expected = entities(expected_tags)
    predicted = entities(predicted_tags)
    return [(expected.get(span), predicted.get(span)) for span in expected | predicted]


def _field(sample: list[Record], named: str | None, usual: Sequence[str]) -> str:
    """Take the first of the usual names that holds lists, else that is there at all."""
    present = [name for name in usual if not is_missing(fields.lookup(sample[0].fields, name))]
    lists = [name for name in present if isinstance(fields.lookup(sample[0].fields, name), list)]
    return named or (lists or present or usual)[0]


def _spellings(value: object, record: Record, name: str) -> tuple[str, ...]:
    return tuple(spelling(item, record, name) for item in items_in(value, r"\s+"))
