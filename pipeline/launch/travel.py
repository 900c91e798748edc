"""Send Python objects to worker processes, which can have only what they can import."""

import io
import pickle
from typing import Any

from data_prep.errors import UserError

MEND = (
    "Define it at the top level of a module that can be imported, name it as file.py:name, "
    "start the script with torchrun, or set train.processes=1."
)


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        name = getattr(value, "__qualname__", None)
        if isinstance(name, str) and ("<" in name or getattr(value, "__module__", None) == "__main__"):
            raise pickle.PicklingError(f"{name} exists in this process only")
        return NotImplemented


def pack(value: Any) -> bytes:
    parcel = io.BytesIO()
    try:
        _Packer(parcel).dump(value)
    except Exception as error:
        raise _refusal(error) from None
    return parcel.getvalue()


def unpack(parcel: bytes) -> Any:
    try:
        return pickle.loads(parcel)
    except Exception as error:
        raise _refusal(error) from None


def _refusal(error: Exception) -> UserError:
    return UserError(f"A Python object in the config cannot be sent to the worker processes: {error}. {MEND}")
