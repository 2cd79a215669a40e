"""The errors that a user can cause."""

import difflib
import re
from collections.abc import Iterable


class ModelingError(Exception):
    """Bad input. The message names the file, tensor, value or limit at fault."""


def cannot_pickle(what: str) -> ModelingError:
    return ModelingError(f"{what} cannot be pickled or copied. Call from_pretrained in each process that needs it.")


def unknown(what: str, name: object, known: Iterable[str]) -> ModelingError:
    """The error for a name that is not among `known`."""
    names = sorted(known)
    close = difflib.get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return ModelingError(f"Unknown {what} {name!r}.{hint} Known: {', '.join(names) or 'none'}.")


def printable(text: object) -> str:
    """With control characters spelled out, so that text from a user's file cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", str(text))
