"""What the commands print alike."""

import json
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

JSON_VERSION = 1


def printable(text: object) -> str:
    """With control characters spelled out, so that text from a user's file cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", str(text))


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps({"version": JSON_VERSION, **result}, indent=2))


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"modeling: note: {printable(note)}", file=sys.stderr)
