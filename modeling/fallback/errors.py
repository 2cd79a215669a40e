"""How the fallback says that it cannot run something."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from modeling.errors import ModelingError
from modeling.fallback.interface import MaskRule


class Refusal(ModelingError):
    """Why the fallback cannot run a model, or its images, as a clause."""


class Failure(Refusal):
    """A refusal that no probe decided: transformers' code raised an error, perhaps for want of a package."""


@contextmanager
def refusing(when: str) -> Iterator[None]:
    """Turn a failure of transformers' code into a `Refusal`."""
    try:
        yield
    except Refusal:
        raise
    except ImportError as error:
        cause = " ".join(str(error).split())
        if package := re.search(r"(?:requires the |No module named ')([\w-]+)", cause):
            raise Failure(f"it needs the package {package[1]}") from error
        raise Failure(f"it needs another package ({cause:.200})") from error
    except Exception as error:  # Model code that needs a real mask or cache fails in many ways.
        if MaskRule.__name__ in str(error):
            raise Refusal("it reads its attention mask") from error
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise Failure(f"its code fails {when} ({cause:.200})") from error
