"""Load and call the user's own code, named as `file.py:name` or `package.module:name`."""

import hashlib
import importlib
import importlib.util
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from data_prep.common.durable import user_path
from data_prep.common.errors import UserError

_added_folders: set[str] = set()  # to sys.path


def load_user_code(reference: Any) -> Any:
    """The object that a reference names. An object passed from Python is returned as it is."""
    if not isinstance(reference, str):
        return reference
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise UserError(f"'{reference}' does not name code. Write it as file.py:name.")
    with blame(reference):
        module = _import_file(user_path(source)) if source.endswith(".py") else importlib.import_module(source)
    if not hasattr(module, name):
        raise UserError(f"{source} defines nothing called '{name}'.")
    return getattr(module, name)


def name_of(code: Any) -> str:
    """How messages and saved configs refer to a function, class or instance."""
    if isinstance(code, str):
        return code
    named = code if hasattr(code, "__qualname__") else type(code)
    return f"{named.__module__}:{named.__qualname__}"


@contextmanager
def blame(code: Any) -> Iterator[None]:
    """Turn an exception in user code into a message with that code's name, file and line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).stem == _stem(code)] or frames
        place = f"{own[-1].filename}, line {own[-1].lineno}"
        raise UserError(f"{name_of(code)} failed ({place}): {type(error).__name__}: {error}") from error


def _stem(code: Any) -> str:
    return Path(name_of(code).rpartition(":")[0].removesuffix(".py")).name.rpartition(".")[2]


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UserError(f"{path} does not exist. Paths to your own code are relative to the working folder.")
    # Keyed by place and content: names from one file share a module, and no installed package is shadowed.
    key = hashlib.sha256(bytes(path.resolve()) + path.read_bytes()).hexdigest()[:12]
    module_name = f"user_{key}_{path.stem}"
    _offer_neighbours(path.resolve().parent)
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, path)
        assert spec and spec.loader
        sys.modules[module_name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[module_name])
        except BaseException:
            del sys.modules[module_name]
            raise
    return sys.modules[module_name]


def _offer_neighbours(folder: Path) -> None:
    """Let a file import those beside it. They come after all installed packages, and before other plug-ins' files."""
    if str(folder) not in sys.path:
        _added_folders.add(str(folder))
        sys.path.append(str(folder))
    importlib.invalidate_caches()  # a script may have written the files a moment ago
    if str(folder) not in _added_folders:
        return
    others = [entry for entry in sys.path if entry in _added_folders and entry != str(folder)]
    sys.path[:] = [entry for entry in sys.path if entry not in others] + others
    # Two plug-ins may each have a helpers.py.
    for neighbour in pkgutil.iter_modules([str(folder)]) if others else ():
        file = getattr(sys.modules.get(neighbour.name), "__file__", None) or ""
        if str(Path(file.removesuffix("__init__.py")).parent) in others:
            for name in [name for name in sys.modules if name.partition(".")[0] == neighbour.name]:
                del sys.modules[name]
