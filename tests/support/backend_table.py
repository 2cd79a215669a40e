"""Prints the table of docs/reference/backends.md, as the registry resolves it for a GPU in bfloat16."""

import importlib.machinery
import importlib.util
import json
import sys
from collections import defaultdict
from dataclasses import replace

import torch

from modeling import ModelingError, registry
from modeling.attention import AttentionSpec
from modeling.attention.specs.latent import LatentSpec
from modeling.devices import Device
from modeling.loading.config import parse_config
from modeling.loading.weights import build_empty
from modeling.options.loading import LoadOptions
from tests.support import families, stateful, vision


class AnyGpu(Device):
    type, backends = "cuda", ()
    missing = free_memory = None


def configs():
    """Each family as it is commonly published, by the name of its row."""
    found = families.CONFIGS | families.RELATIVES | families.VARIANTS
    found |= {name: config | {"model_type": name} for name, config in (stateful.CONFIGS | stateful.HYBRIDS).items()}
    found |= {name: vision.config_of(name) for name in vision.FAMILIES}
    for folder in families.GOLDEN_NAMES:
        config = json.loads((families.GOLDEN / folder / "config.json").read_text())
        name = "grok1" if folder == "grok1" else config["model_type"]
        found[f"{name} with ALiBi" if "alibi" in folder else name] = config
    return found


def full_sized(spec):
    """With the head sizes of published models, which some kernels need."""
    if isinstance(spec, LatentSpec):
        return replace(spec, rank=512, rotary=replace(spec.rotary, frequencies=(1.0,) * 32))
    return replace(spec, head_dim=128, value_dim=128) if isinstance(spec, AttentionSpec) else spec


def cell(specs, name):
    for pool, verdict in (("paged", "yes"), ("mha", "`mha`")):
        backend = registry.make_backend(name, registry.backends[name].exact_options)
        try:
            registry.resolve(specs, AnyGpu(), LoadOptions(attention=backend, kv_pool=pool, dtype=torch.bfloat16))
        except ModelingError:
            continue
        return verdict
    return "no"


def table():
    shipped = [name for name in registry.backends.entries if registry.backends[name].__module__.startswith("modeling.")]
    backends, rows, seen = [name for name in shipped if name != "cpu"], defaultdict(list), set()
    for name, config in sorted(configs().items()):
        model = build_empty(*parse_config(config, name), name)
        seen.add(type(model))
        specs = [full_sized(spec) for spec in model.specs]
        rows[tuple(cell(specs, backend) for backend in backends)].append(name)
    left_out = [name for name in registry.models.entries if not issubclass(registry.models[name], tuple(seen))]
    assert not left_out, f"No config for {left_out}"

    lines = [["Families", *(f"`{backend}`" for backend in backends)], ["---"] * (len(backends) + 1)]
    lines += [[", ".join(names), *cells] for cells, names in sorted(rows.items(), reverse=True)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    if importlib.util.find_spec("flashinfer") is None:  # Refusals do not call it.
        sys.modules["flashinfer"] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("flashinfer", None))
    print(table())
