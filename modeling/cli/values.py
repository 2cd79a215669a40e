"""The types of flags that several commands share."""

import argparse
import json
from typing import Any

from modeling.user_files import unambiguous_object


def with_newlines(text: str) -> str:
    return text.replace("\\n", "\n")


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text, object_pairs_hook=unambiguous_object)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not a JSON object")
    return value
