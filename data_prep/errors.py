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


def as_mistake(error: BaseException) -> UserError | None:
    if isinstance(error, OSError) and error.errno in PATH_MISTAKES and error.filename:
        return UserError(f"Cannot use {error.filename}: {error.strerror}. Check the path and its permissions.")
    return error if isinstance(error, UserError) else None


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        if not (mistake := as_mistake(error)):
            raise
        print(f"error: {mistake}", file=sys.stderr)
        raise SystemExit(2) from None
