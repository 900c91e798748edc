"""The optional packages."""

from importlib.util import find_spec

from data_prep.errors import UserError


def require_extra(package: str, purpose: str) -> None:
    if not find_spec(package):
        raise UserError(f"{purpose} needs {package}. Install it with: pip install 'blocktrain[{package}]'")
