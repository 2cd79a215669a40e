"""Run suites of benchmarks. A GPU's figures are printed with their share of its roofline, where they have one."""

import argparse
import dataclasses
import importlib
import inspect
import json
import pkgutil
import sys

import torch

from benchmarks import suites
from benchmarks.measure import ceilings
from benchmarks.shapes import MODELS
from benchmarks.suites.real_use import WORKLOADS

DEFAULT = ("real_use", "attention")


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"of {', '.join(names)}; default: {' '.join(DEFAULT)}"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object; the table then goes to stderr")
    parser.add_argument("--models", nargs="+", choices=MODELS, help="for the suites that load several: only these")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="for real_use: these, on each model")
    arguments = parser.parse_args()
    if strange := set(arguments.suites) - set(names):
        parser.error(f"unknown suite {strange.pop()!r}; known: {', '.join(names)}")
    runs = {name: importlib.import_module(f"{suites.__name__}.{name}").run for name in arguments.suites or DEFAULT}
    chosen = {key: value for key in ("models", "workloads") if (value := getattr(arguments, key))}
    for name, run in runs.items():
        if refused := chosen.keys() - inspect.signature(run).parameters:
            parser.error(f"the suite {name} does not take --{refused.pop()}")

    table, report = sys.stderr if arguments.json else sys.stdout, {"torch": torch.__version__, "figures": []}
    if torch.cuda.is_available():
        report["ceilings"] = dataclasses.asdict(ceilings())
        print(ceilings(), file=table, flush=True)
    for name, run in runs.items():
        for figure in run(**chosen):
            print(figure, file=table, flush=True)
            report["figures"].append(
                {"suite": name, **dataclasses.asdict(figure), "share": figure.share, "met": figure.met}
            )
    if arguments.json:
        print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
