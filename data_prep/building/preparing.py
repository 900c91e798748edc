"""Assembles a `prep` run: inputs and a tokenizer in, a corpus out."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from data_prep.building.appending import Base
from data_prep.building.assembly import Assembler
from data_prep.building.counts import check_bad_share, describe_growth, warnings
from data_prep.building.documents import Cleaner, Splitter, read_documents
from data_prep.building.importing import Importer, is_import
from data_prep.building.settings import Settings
from data_prep.building.sharding import Part, ShardMaker, Task, plan_parts
from data_prep.building.workspace import Workspace, check_out_folder
from data_prep.common import durable
from data_prep.common.errors import UserError
from data_prep.common.notices import log, progress
from data_prep.copies import minhash
from data_prep.copies.exclusion import Exclusion
from data_prep.corpus import store
from data_prep.corpus.reader import Corpus
from data_prep.sources.discovery import Found, Inputs, discover, identity
from data_prep.tokenizing.encoder import Disagreement, Encoder
from data_prep.tokenizing.loading import TokenizerSnapshot, find_document_start, find_framing, load_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    TokenizerOrName: TypeAlias = str | os.PathLike[str] | PreTrainedTokenizerBase

# Raise it when the same inputs and settings come to give other shards, so that unfinished work is not mixed.
RECIPE_VERSION = 1
RECOUNT_BYTES = 50_000_000  # larger inputs are not read again, so that a rerun stays quick
# These change no shard, or enter the recipe by their effect and not by their spelling.
_NOT_IN_RECIPE = {"overwrite", "on_error", "max_bad_share", "transform", "validation_files", "text_field"}
_NOT_IN_RECIPE |= {"opening", "separator", "closing", "validation", "shard_mb"}
# These enter it only when they are set, so that a command of the first release keeps its recipe.
_NOT_IN_RECIPE |= {"append", "near_duplicates", "exclude", "ids_field"}


def prepare(
    inputs: Inputs,
    *,
    tokenizer: "TokenizerOrName",
    out: str | os.PathLike[str],
    block_size: int = 512,
    text_field: str | Sequence[str] | None = None,
    validation: float = 0.01,
    **options: Any,
) -> Corpus:
    """Tokenizes the inputs into a corpus at `out`, as `prep` does, and opens it.

    `inputs` are files, folders or globs; or a list of texts or dicts; or a `datasets.Dataset`. `tokenizer` is a hub
    name, a folder, a file or a loaded tokenizer. `options` are the command's other flags with underscores, such as
    `near_duplicates=True` or `append=True`. Calling it again continues unfinished work, or does nothing.
    """
    settings = Settings(block_size=block_size, text_field=text_field, validation=validation, **options)
    return Preparation(inputs, tokenizer, Path(out), settings).run()


class Preparation:
    """Creating one checks the settings, the tokenizer and the first records, and writes nothing."""

    def __init__(self, inputs: Inputs, tokenizer: "TokenizerOrName", out: Path, settings: Settings) -> None:
        self.out = out = durable.user_path(out)
        self.settings = settings
        with durable.writing(out):
            check_out_folder(out)
        self.base = Base(out) if settings.append and store.is_corpus(out) and not _is_unfinished(out) else None
        if settings.append and not self.base:
            log.info(f"{out} holds no corpus yet, so --append starts one.")
        self.found, self.parts = _plan(inputs, out, settings, self.base)
        has_ids = is_import(self.found.sources, settings)
        self.cleaner = Cleaner(settings)
        for first in self.found.sources[:1]:
            if first.size and not has_ids:  # a bad file is refused before the seconds that a tokenizer takes
                next(read_documents(first, settings, lambda _: None), None)
        self.exclusion = Exclusion(settings) if settings.exclude else None
        loaded = load_tokenizer(tokenizer)
        self.tokenizer = TokenizerSnapshot.of(loaded, is_as_loaded=loaded is not tokenizer)
        self.framing = find_framing(loaded, settings.opening, settings.separator, settings.closing)
        self.document_start = [] if settings.opening else find_document_start(loaded, self.framing)
        self.importer = Importer(settings, loaded, self.framing) if has_ids else None
        self.encoder = Encoder(loaded, settings.parse_special_tokens)
        self.lasting_settings = self._lasting_settings()
        if self.base:
            self._check_settings(self.base)
        recipe = self._recipe(self.document_start)
        instalment = len(self.base.manifest["inputs"]) if self.base else 0
        dtype = store.ids_dtype(self.tokenizer.vocab_size)
        self.workspace = Workspace(out, recipe, dtype, settings.keeps_hashes, instalment)

    def run(self, only_finish: bool = False) -> Corpus:
        with durable.writing(self.out):
            if not self._is_up_to_date(Task()):
                with self.workspace.opened(shared=False):
                    if self.base:
                        self.base.check_unchanged()
                    if not only_finish and not self.workspace.is_assembled:
                        self._make_shards(Task())
                    self._finish()
                self.workspace.remove()
        corpus = Corpus(self.out)
        if self.base and self.parts:
            log.info(describe_growth(self.base.manifest["counts"], corpus.counts))
        for warning in warnings(corpus.counts, self.settings):
            log.info(warning)
        return corpus

    def run_task(self, task: Task) -> None:
        with durable.writing(self.out):
            if not self._is_up_to_date(task):
                with self.workspace.opened(shared=True):
                    self._make_shards(task)

    def _recipe(self, document_start: list[int]) -> str:
        settings = self.settings
        plain = {f.name: getattr(settings, f.name) for f in fields(settings) if f.name not in _NOT_IN_RECIPE}
        newer = {name: self.lasting_settings[name] for name in ("near_duplicates", "minhash", "exclude")}
        newer |= {"ids_field": settings.ids_field, "append": self.base and store.digest(self.base.manifest)}
        plain |= {name: value for name, value in newer.items() if value}
        stamps = [[part.is_validation, [source.stamp for source in part.sources]] for part in self.parts]
        sizes = [float(settings.validation), float(settings.shard_mb)]
        code = [RECIPE_VERSION, self.encoder.fingerprint, self.cleaner.fingerprint]
        return store.digest([plain, stamps, sizes, code, settings.text_fields, asdict(self.framing), *document_start])

    def _lasting_settings(self) -> dict[str, Any]:
        """What an append must repeat: all but how the inputs are read and divided."""
        settings = self.settings
        names = ("block_size", "document", "normalize", "min_chars", "max_chars", "parse_special_tokens")
        return {
            "tokenizer": self.encoder.fingerprint,
            "imported": self.importer is not None,  # ids and text have different hashes, and so different splits
            **{name: getattr(settings, name) for name in names},
            "framing": [*asdict(self.framing).values(), *self.document_start],
            "transform": store.digest(self.cleaner.fingerprint) if settings.transform else None,
            "exclude": self.exclusion.fingerprint if self.exclusion else None,
            "near_duplicates": settings.threshold or None,
            "minhash": minhash.version() if settings.near_duplicates else None,
            "deduplicate": settings.drops_copies,
            "validation_files": bool(settings.validation_files),
            "validation_group": settings.validation_group,
            "validation": None if settings.validation_files else float(settings.validation),
        }

    def _check_settings(self, base: Base) -> None:
        ours = self.lasting_settings
        if ours["tokenizer"] != (recorded := base.manifest["settings"]["tokenizer"]):
            # A later release of transformers may spell the same tokenizer differently.
            stored = Encoder(load_tokenizer(self.out / store.TOKENIZER), self.settings.parse_special_tokens)
            if ours["tokenizer"] == stored.fingerprint:
                ours = ours | {"tokenizer": recorded}
        if not self.parts:  # no input is left to tell by
            ours = ours | {"imported": base.manifest["settings"]["imported"]}
        base.check_settings(ours)

    def _is_up_to_date(self, task: Task) -> bool:
        """Refuses to replace a finished corpus without --overwrite."""
        if self.settings.overwrite or not (self.out / store.MANIFEST).exists() or (self.base and self.parts):
            return False
        manifest = store.read_manifest(self.out)
        if not self.base:
            self._check_recipe(manifest)
        store.verify(self.out, task.index, task.count)
        self.workspace.remove_if_published(manifest)
        appended = " It also holds what was appended since." if "earlier" in manifest and not self.base else ""
        log.info(f"{self.out} is up to date.{appended}")
        return True

    def _check_recipe(self, manifest: dict[str, Any]) -> None:
        is_from_first_release = "document_start" not in manifest  # it keeps the framing that it was made with
        if manifest["recipe"] != self._recipe([] if is_from_first_release else self.document_start):
            raise UserError(
                f"{self.out} holds a corpus made from other inputs, settings or tokenizer, or the input files have "
                "changed since. Pass --append to add new inputs to it, --overwrite to replace it, or another --out."
            )
        if "earlier" not in manifest:  # else the counts are also of inputs that this command does not name
            check_bad_share(manifest["counts"], self.settings)
        if is_from_first_release:
            self._recount(manifest["counts"]["read"])

    def _recount(self, read: int) -> None:
        """The first release misread some tables and JSON files, and each misreading changed the number of records."""
        sources = self.found.sources
        if (_size(self.parts) or math.inf) > RECOUNT_BYTES or not {"csv", "tsv", "json"} & {s.format for s in sources}:
            return
        found = sum(1 for source in sources for _ in read_documents(source, self.settings, lambda _: None))
        if found != read:
            raise UserError(
                f"{self.out} was made by an earlier release, which read {read:,} documents where the inputs hold "
                f"{found:,}. Pass --overwrite to replace it, or choose another --out."
            )

    def _make_shards(self, task: Task) -> None:
        if self.workspace.distrust_marker.exists():
            self.encoder.distrust()
        if any(self.workspace.folder.glob("receipts/*.json")) and task.count == 1:
            log.info(f"Continuing from the finished shards in {self.out}.")
        elif self.workspace.has_other_work:
            log.info(f"Not continuing the unfinished work in {self.out}: it had other inputs, settings or tokenizer.")
        settings = self.settings
        maker = ShardMaker(
            settings,
            self.cleaner,
            Splitter(settings),
            self.exclusion,
            self.encoder,
            self.workspace,
            self.tokenizer.vocab_size,
            self.framing.separator,
            self.document_start,
            self.importer,
        )
        turns = task.turns(self.parts, settings.shard_mb * 1e6)
        mine = [part for part in self.parts if part.index in turns]
        by_group = settings.validation_group and settings.validation
        if mine and (scanned := [part for part in self.parts if part.is_validation or by_group]):
            with progress("Finding validation documents", _size(scanned)) as advance:
                for part in scanned:
                    maker.hold_out(part, advance)
        label = "Importing" if self.importer else f"Tokenizing with {self.encoder.name}"
        try:
            with progress(label, _size(mine)) as advance:
                for part in mine:
                    maker.make(part, *turns[part.index], advance)
        except Disagreement:
            log.info(f"{self.encoder.name} failed a spot check against AutoTokenizer. Encoding its shards again.")
            self.workspace.distrust_marker.touch()
            self._make_shards(task)

    def _finish(self) -> None:
        if not self.workspace.is_assembled:
            Assembler(
                self.workspace,
                self.base,
                self.found,
                self.parts,
                self.tokenizer,
                self.encoder.decode,
                self.framing,
                self.document_start,
                self.settings,
                self.lasting_settings,
            ).assemble()
        if self.base:
            self.workspace.publish_append()
        else:
            self.workspace.publish()


def _is_unfinished(out: Path) -> bool:
    return (out / store.UNFINISHED).exists() and not (out / store.MANIFEST).exists()


def _plan(inputs: Inputs, out: Path, settings: Settings, base: Base | None) -> tuple[Found, list[Part]]:
    train = discover(inputs, settings.read_options, out)
    held = discover(settings.validation_files, settings.read_options, out) if settings.validation_files else Found()
    held_names = set(map(identity, held.sources))
    sources = [source for source in train.sources if identity(source) not in held_names]
    if not sources:
        raise UserError("Every input is also among --validation-files, so nothing is left to train on.")
    if base:
        sources = base.new_among(sources, are_validation=False)
        held.sources = base.new_among(held.sources, are_validation=True)
    found = Found(sources + held.sources, train.skipped | held.skipped)
    return found, plan_parts(sources, held.sources, settings.shard_mb * 1e6, len(base.inputs) if base else 0)


def _size(parts: list[Part]) -> int | None:
    is_known = all(source.size is not None for part in parts for source in part.sources)
    return sum(part.size for part in parts) if is_known else None
