"""What the commands print alike."""

import json
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from modeling.errors import printable

JSON_VERSION = 1


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps({"version": JSON_VERSION, **result}, indent=2))


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"modeling: note: {printable(note)}", file=sys.stderr)
