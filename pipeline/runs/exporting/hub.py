"""Upload an export to the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi

from data_prep.common.errors import UserError, brief
from data_prep.common.notices import log


def open_repository(name: str, public: bool) -> str:
    """Create it if need be, and return its full id. Without `public`, one that others can read is refused."""
    with _explained(f"Cannot open {name} on the Hub", "Check the name and the network, and log in: hf auth login."):
        api = HfApi()
        repository = api.create_repo(name, private=not public, exist_ok=True).repo_id
        is_private = api.model_info(repository).private
    if not is_private and not public:
        raise UserError(f"{repository} exists and is public. Pass --public to upload there, or choose another name.")
    if is_private and public:  # opening it would publish all that it has ever held, which cannot be undone
        log.warning(f"{repository} exists and stays private. To open it, use its settings on the Hub.")
    return repository


def push(
    folder: Path, repository: str, message: str, only: list[str] | None = None, without: list[str] | None = None
) -> None:
    with _explained(f"Cannot upload to {repository}", f"The export is whole. Try: hf upload {repository} {folder}"):
        HfApi().upload_folder(
            repo_id=repository, folder_path=folder, commit_message=message, allow_patterns=only, ignore_patterns=without
        )


@contextmanager
def _explained(failure: str, mend: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors share no base class
        raise UserError(f"{failure}: {brief(error)}\n{mend}") from error
