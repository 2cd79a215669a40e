"""List the registered models, backends, pools, devices and drafters."""

import argparse
import inspect
import textwrap
from typing import TYPE_CHECKING, Any

from modeling import ModelingError, registry
from modeling.cli.printing import print_json
from modeling.loading.config import types_without_a_file

if TYPE_CHECKING:
    from modeling.fallback.outcomes import Verdict

FALLBACK = "transformers' code, if the config passes the probes. `modeling plan` runs them."
_HEADINGS: dict["Verdict", str] = {
    "images refused": "of those, with images refused",
    "refused": "refused",
    "undecided": "not known until `modeling plan` has probed your config",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _about(table: registry.Registry[Any], name: str) -> str:
    try:
        cls = table[name]
    except ModelingError as error:
        return str(error)
    if table is registry.devices:
        return (
            f"not available: {reason}"
            if (reason := registry.why_missing(cls))
            else f"available; tries {', then '.join(cls.backends)}"
        )
    return (cls.__doc__ or getattr(inspect.getmodule(cls), "__doc__", None) or "").strip().partition("\n")[0]


def _print_names(heading: str, names: list[str]) -> None:
    print(heading)
    print(textwrap.fill(" ".join(names), 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False))


def run(arguments: argparse.Namespace) -> None:
    from modeling.fallback.outcomes import by_reason, outcomes, with_verdict

    tables = (
        registry.models,
        registry.backends,
        registry.policies,
        registry.pools,
        registry.devices,
        registry.drafters,
    )
    listing = {table.plural: {name: _about(table, name) for name in sorted(table.entries)} for table in tables}
    found = outcomes(types_without_a_file())
    fallback, with_images = [*with_verdict(found, "text", "images", "images refused")], [*with_verdict(found, "images")]
    reasons = {verdict: with_verdict(found, verdict) for verdict in _HEADINGS}
    if arguments.json:
        runs = {"fallback": dict.fromkeys(fallback, FALLBACK), "fallback_with_images": with_images}
        print_json(listing | runs | {verdict.replace(" ", "_"): types for verdict, types in reasons.items()})
        return
    for heading, entries in listing.items():
        print("models, each with a native file" if heading == "models" else heading)
        for name, about in entries.items():
            print(f"  {name:<17} {about}")
    _print_names(f"fallback: {FALLBACK}", fallback)
    _print_names("of those, with images", with_images)
    for verdict, heading in _HEADINGS.items():
        for reason, names in by_reason(reasons[verdict]).items():
            _print_names(f"{heading}: {reason}", names)
