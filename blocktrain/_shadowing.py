"""Importing this refuses a script or folder of the user's that hides one of our two other packages."""

from importlib.util import find_spec
from pathlib import Path

for name in ("data_prep", "pipeline"):
    spec = find_spec(name)
    if spec and spec.origin and Path(spec.origin).resolve().parent != Path(__file__).resolve().parents[1] / name:
        raise ImportError(f"{spec.origin} hides blocktrain's own package '{name}'. Rename it.")
