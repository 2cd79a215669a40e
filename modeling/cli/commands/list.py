"""List the registered models, backends, pools, devices and drafters."""

import argparse
import inspect
import textwrap
from typing import Any

from modeling import ModelingError, registry
from modeling.cli.printing import print_json
from modeling.fallback.outcomes import REFUSED
from modeling.loading.config import fallback_types

FALLBACK = "transformers' code, if the config passes the probes. `modeling plan` runs them."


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
    tables = (
        registry.models,
        registry.backends,
        registry.policies,
        registry.pools,
        registry.devices,
        registry.drafters,
    )
    listing = {table.plural: {name: _about(table, name) for name in sorted(table.entries)} for table in tables}
    unregistered = sorted(fallback_types() - registry.models.entries.keys())
    refused = {name: REFUSED[name] for name in unregistered if name in REFUSED}
    fallback = [name for name in unregistered if name not in refused]
    if arguments.json:
        listing |= {"fallback": dict.fromkeys(fallback, FALLBACK), "refused": refused}
        print_json(listing)
        return
    for heading, entries in listing.items():
        print("models, each with a native file" if heading == "models" else heading)
        for name, about in entries.items():
            print(f"  {name:<17} {about}")
    _print_names(f"fallback: {FALLBACK}", fallback)
    for reason in dict.fromkeys(refused.values()):
        _print_names(f"refused: {reason}", [name for name in refused if refused[name] == reason])
