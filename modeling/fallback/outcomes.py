"""What the probes find for a tiny config of each type that has no native file. For display: loading always probes.

The outcomes on the pinned release of transformers come with the package. On any other they are found once, and cached.
"""

import hashlib
import json
import logging
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from tqdm import tqdm
from transformers import __version__ as transformers_version

from modeling.fallback.errors import Failure, Refusal, refusing
from modeling.user_files import cache_folder

SHIPPED = Path(__file__).with_name("probed") / f"transformers-{transformers_version}.json"


Verdict: TypeAlias = Literal["text", "images", "images refused", "refused", "undecided"]
"""A type is undecided if its tiny config cannot be probed, which tells nothing about its real ones."""


class Outcome(NamedTuple):
    verdict: Verdict
    reason: str = ""


def outcome_of(model_type: str) -> Outcome:
    from modeling.fallback.probes import probe
    from modeling.fallback.tiny_configs import as_saved

    try:
        with refusing("on a tiny config"):
            images = probe(as_saved(model_type)).images
    except Refusal as reason:
        return Outcome("undecided" if isinstance(reason, Failure) else "refused", str(reason))
    if images and images.refusal:
        return Outcome("undecided" if isinstance(images.refusal, Failure) else "images refused", str(images.refusal))
    return Outcome("images" if images else "text")


def with_verdict(found: Mapping[str, Outcome], *verdicts: Verdict) -> dict[str, str]:
    """The types that have one of `verdicts`, each with its reason."""
    return {name: outcome.reason for name, outcome in found.items() if outcome.verdict in verdicts}


def by_reason(reasons: Mapping[str, str]) -> dict[str, list[str]]:
    return {reason: [name for name in reasons if reasons[name] == reason] for reason in sorted({*reasons.values()})}


def probe_all(types: Collection[str]) -> dict[str, Outcome]:
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)  # transformers finds much to say about tiny configs.
    try:
        with warnings.catch_warnings(action="ignore"):
            names = tqdm(sorted(types), f"Probing transformers {transformers_version}", leave=False)
            return {name: outcome_of(name) for name in names}
    finally:
        logging.disable(disabled)


def write(file: Path, found: dict[str, Outcome]) -> None:
    lines = (f"{json.dumps(name)}: {json.dumps(outcome)}" for name, outcome in found.items())
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _sources_digest() -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()[:16]


def outcomes(types: Collection[str]) -> dict[str, Outcome]:
    cached = cache_folder("probed") / _sources_digest() / SHIPPED.name
    for file in (SHIPPED, cached):
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(file.read_text())
            return {name: Outcome(*stored[name]) for name in sorted(types)}
    found = probe_all(types)
    with suppress(OSError):
        write(cached, found)
    return found
