"""A user's mistake: one message, exit status 2, no traceback."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Not EIO or ESTALE: those may pass, and a job that exits with 2 is not requeued.
PATH_MISTAKES = {errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP}


class UserError(Exception):
    """Something the user can mend. The message names the cause, the place and the mend, never corpus text."""


def brief(error: BaseException, limit: int = 400) -> str:
    """A library's message on one line."""
    return " ".join(str(error).split())[:limit]


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        message = str(error)
    except OSError as error:
        if error.errno not in PATH_MISTAKES or not error.filename:
            raise
        message = f"Cannot use {error.filename}: {error.strerror}. Check the path and its permissions."
    else:
        return
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(2)
