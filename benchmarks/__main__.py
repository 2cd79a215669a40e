"""Run suites of benchmarks. Every GPU figure is printed with its share of the limit that this card's ceilings set."""

import argparse
import dataclasses
import importlib
import json
import pkgutil
import sys

import torch

from benchmarks import suites
from benchmarks.measure import ceilings

DEFAULT = ("workloads", "attention")


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"of {', '.join(names)}; default: {' '.join(DEFAULT)}"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object; the table then goes to stderr")
    arguments = parser.parse_args()
    if strange := set(arguments.suites) - set(names):
        parser.error(f"unknown suite {strange.pop()!r}; known: {', '.join(names)}")

    table, report = sys.stderr if arguments.json else sys.stdout, {"torch": torch.__version__, "figures": []}
    if torch.cuda.is_available():
        report["ceilings"] = dataclasses.asdict(ceilings())
        print(ceilings(), file=table, flush=True)
    for name in arguments.suites or DEFAULT:
        for figure in importlib.import_module(f"{suites.__name__}.{name}").run():
            print(figure, file=table, flush=True)
            report["figures"].append(
                {"suite": name, **dataclasses.asdict(figure), "share": figure.share, "met": figure.met}
            )
    if arguments.json:
        print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
