"""The corpus that `--append` adds to: which inputs are new to it, and whether the settings are its own."""

from pathlib import Path
from typing import Any

from data_prep.building.documents import source_name
from data_prep.common.errors import UserError
from data_prep.common.notices import log
from data_prep.corpus import store
from data_prep.corpus.history import Input, read_inputs
from data_prep.sources.discovery import InputFile, Source, identity

# Their values are hashes, ids or versions, which would tell a reader nothing.
_DESCRIPTIONS = {
    "tokenizer": "another tokenizer",
    "imported": "the other kind of input, text or token ids",
    "transform": "another --transform",
    "exclude": "other texts to --exclude",
    "framing": "another --separator, --opening or --closing",
    "minhash": "another release's near-duplicate hashes",
}


def describe_input(source: Source, is_validation: bool, unit: str = "line") -> Input:
    where = str(source.path.resolve()) if isinstance(source, InputFile) else identity(source)
    # A file's format is left out: --text-field can change it, and the file is still the same.
    stamp = source.stamp.replace(f"{where} {source.format} ", "")
    return Input(source_name(source), unit, store.digest(where), store.digest(stamp), is_validation)


class Base:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = store.read_manifest(folder)
        if "settings" not in self.manifest:
            raise UserError(
                f"--append cannot add to {folder}: an earlier release made it, and did not record its settings. Make "
                "it again with --overwrite, or prep the new inputs on their own and list both in data.sources."
            )
        self.inputs = read_inputs(folder, self.manifest["inputs"])

    def new_among(self, sources: list[Source], are_validation: bool) -> list[Source]:
        """So a folder that has grown can be given again, and the same command can be run twice."""
        by_identity = {known.identity: known for known in self.inputs}
        by_name = {(known.name, known.stamp): known for known in self.inputs}  # the whole project may have been moved
        new = []
        for source in sources:
            found = describe_input(source, are_validation)
            if not (known := by_identity.get(found.identity) or by_name.get((found.name, found.stamp))):
                new.append(source)
            elif known.stamp != found.stamp:
                raise UserError(
                    f"{found.name} is in {self.folder} already, and has changed since. Leave it out or, if it now "
                    "holds only new documents, give it a new name."
                )
            elif are_validation and not known.is_validation:
                raise UserError(f"{found.name} is in {self.folder} for training already, so it cannot be held out.")
        if new and len(new) < len(sources):
            log.info(f"{len(sources) - len(new):,} of the {len(sources):,} inputs are in {self.folder} already.")
        return new

    def check_settings(self, settings: dict[str, Any]) -> None:
        for name, value in self.manifest["settings"].items():
            if settings.get(name) != value:
                flag = "--" + name.replace("_", "-")
                spelled = (
                    flag if value is True else f"{flag} {value}" if value or name == "validation" else f"no {flag}"
                )
                raise UserError(
                    f"--append needs the settings that {self.folder} was made with, and it was made with "
                    f"{_DESCRIPTIONS.get(name, spelled)}. Repeat its flags, or choose another --out."
                )

    def check_unchanged(self) -> None:
        if store.read_manifest(self.folder) != self.manifest:
            raise UserError(f"Another `prep` changed {self.folder} meanwhile. Run the same command again.")

    def hash_files(self) -> list[Path]:
        files = []
        for entry in self.manifest["hashes"]:
            path = store.hashes_path(self.folder, entry)
            if not path.is_file():
                raise store.damaged(self.folder, f"{store.SHARDS}/{path.name} is missing, which --append needs")
            store.verify_file(path, entry["xxh3_128"])
            files.append(path)
        return files
