"""The one exception that reaches the user as a message instead of a traceback."""

import errno
import io
import sys
from collections.abc import Callable


class ShardloopError(Exception):
    """Something the user can fix. The message says what is wrong, where, and what to do."""


def describe_os_error(error: OSError) -> str:
    where = f"{error.filename}: " if error.filename else ""
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    advice = "free some space and run the command again" if full else "check the path and its permissions"
    return f"{where}{error.strerror or error}; {advice}"


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def exit_status(command: Callable[[], None]) -> int:
    """Run a single-process command, and turn its failure into one line and a status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # samples hold text that the locale may lack
    try:
        command()
    except (ShardloopError, OSError) as error:
        if not isinstance(error, BrokenPipeError):  # `| head` has seen enough
            print(
                f"error: {describe_os_error(error) if isinstance(error, OSError) else error}", file=sys.stderr
            )
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
