"""The errors that a user can cause."""

import difflib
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
