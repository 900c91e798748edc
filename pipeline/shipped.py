"""Files that ship with the package."""

from pathlib import Path


def shipped(folder: str) -> Path:
    """configs/ or slurm/: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("configs").glob("*.yaml"))}
