"""Names to classes, imported when they are chosen, and `resolve`: what runs where, and why."""

import functools
import inspect
import math
import pkgutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from packaging.version import Version

from modeling import models as _families
from modeling.attention import Backend, Capture, Spec, StatePart
from modeling.attention.backends.eviction.policies import PolicyFunction, policies
from modeling.attention.kinds import LayerKind, layer_kinds
from modeling.attention.precision import with_precision
from modeling.cache import Pool
from modeling.devices import Device
from modeling.errors import ModelingError
from modeling.layers import CausalLM
from modeling.options.loading import CACHE_DTYPES, LoadOptions
from modeling.plugins import Registry
from modeling.speculation import Drafter

__all__ = [
    "Resolution",
    "register_backend",
    "register_device",
    "register_drafter",
    "register_layer_kind",
    "register_model",
    "register_policy",
    "register_pool",
    "resolve",
]

OLDEST_TORCH = (2, 11)
"""Not a requirement of the package, so that pip never replaces a vendor's build to meet it."""

_MODELS = {file.name: f"{file.name}:Model" for file in pkgutil.iter_modules(_families.__path__) if not file.ispkg}
_MODELS |= dict.fromkeys(("grok-1", "Grok1ModelForCausalLM", "Grok1ForCausalLM"), "grok1:Model")  # often no model_type
_MODELS |= {
    "cohere2": "cohere:Cohere2Model",
    "gemma2": "gemma:Gemma2Model",
    "gemma3": "gemma3_text:MultimodalModel",
    "gemma4": "gemma4_text:MultimodalModel",
    "gemma4_unified": "gemma4_text:Model",
    "gemma4_unified_text": "gemma4_text:Model",
    "glm5_next": "glm5_next_text:Model",
    "granitemoe": "granite:MoEModel",
    "granitemoehybrid": "granite:HybridModel",
    "kimi_k2": "deepseek_v3:Model",
    "lfm2_moe": "lfm2:MoEModel",
    "lfm3_vl": "lfm3:Model",
    "llama4": "llama4_text:Model",
    "mistral3": "ministral3:MultimodalModel",
    "muse_glimmer": "muse_glimmer_text:Model",
    "qwen3_5": "qwen3_5_text:Model",
    "qwen3_5_moe": "qwen3_5_text:MoEModel",
    "qwen3_5_moe_text": "qwen3_5_text:MoEModel",
    "qwen3_next": "qwen3_5_text:NextModel",
    "qwen4": "qwen4_text:Model",
    **dict.fromkeys(("qwen4_exp", "qwen4_exp_text", "qwen4_moe", "qwen4_moe_text"), "qwen4_text:MoEModel"),
    "qwen3_vl_moe": "qwen3_vl:MoEModel",
    "smolvlm": "idefics3:Model",
}
"""By `model_type`: the class `Model` in the file of that name, or the class that is listed here."""

models: Registry[CausalLM] = Registry(
    "model", CausalLM, {name: f"modeling.models.{entry}" for name, entry in _MODELS.items()}
)
backends: Registry[Backend] = Registry(
    "backend",
    Backend,
    {
        "torch": "modeling.attention.backends.reference:TorchBackend",
        "cpu": "modeling.attention.backends.cpu:CpuBackend",
        "triton": "modeling.attention.backends.triton:TritonBackend",
        "flashinfer": "modeling.attention.backends.flashinfer:FlashInferBackend",
        "flat_paged": "modeling.attention.backends.flat_paged:FlatPagedBackend",
        "double_sparsity": "modeling.attention.backends.double_sparsity:DoubleSparsity",
        "hip_attention": "modeling.attention.backends.hip_attention:HipAttention",
        "flex": "modeling.attention.backends.flex:FlexBackend",
        "eviction": "modeling.attention.backends.eviction.backend:Eviction",
    },
)
pools: Registry[Pool] = Registry(
    "pool", Pool, {"paged": "modeling.cache.pools:Pool", "mha": "modeling.cache.pools:MhaPool"}
)
devices: Registry[Device] = Registry(
    "device", Device, {name: f"modeling.devices.{name}:{name.title()}" for name in ("cuda", "xpu", "hpu", "cpu")}
)
drafters: Registry[Drafter] = Registry(
    "drafter", Drafter, {"suffix": "modeling.engine.speculation.suffix:SuffixDrafter"}
)


def register_model(name: str, model: type[CausalLM] | str) -> None:
    """Serve the configs whose `model_type`, or one of whose `architectures`, is `name`."""
    models.register(name, model)


def is_built_in(name: str) -> bool:
    """Whether a model file of this package serves the model type `name`."""
    return name in _MODELS and models[name].__module__.startswith("modeling.models.")


def register_backend(name: str, backend: type[Backend] | str) -> None:
    """Make `attention=name` choose `backend`."""
    backends.register(name, backend)


def register_policy(name: str, policy: PolicyFunction | str) -> None:
    """Make the option `policy=name` of `attention="eviction"` choose `policy`."""
    policies.register(name, policy)


def register_layer_kind(name: str, kind: type[LayerKind] | str) -> None:
    """Give the layers whose `Spec.kind` is `name` the backends and the sharding rule of `kind`."""
    layer_kinds.register(name, kind)


def register_pool(name: str, pool: type[Pool] | str) -> None:
    """Make `kv_pool=name` choose `pool`."""
    pools.register(name, pool)


def register_device(name: str, device: type[Device] | str) -> None:
    """Make `device=name` choose `device`."""
    devices.register(name, device)


def register_drafter(name: str, drafter: type[Drafter] | str) -> None:
    """Make `speculate=name` choose `drafter`."""
    drafters.register(name, drafter)


def why_missing(device: type[Device]) -> str | None:
    try:
        return device.missing()
    except Exception as error:  # An SDK that is missing or does not fit fails in its own way.
        return f"looking for it failed with {type(error).__name__}: {error}"


def _is_accelerator(name: str) -> bool:
    try:
        return devices[name].type != "cpu" and not why_missing(devices[name])
    except ModelingError:  # A plug-in that cannot be imported. `modeling list`, or asking for it, says why.
        return False


def find_device(asked: str) -> tuple[Device, str]:
    """The device for "auto", "cuda", "cuda:1" and the like, and why."""
    if Version(torch.__version__).release < OLDEST_TORCH:
        warnings.warn(f"This package is written for torch 2.11 and later, not {torch.__version__}.", stacklevel=1)
    if asked == "auto":
        name = next((name for name in devices.entries if _is_accelerator(name)), "cpu")
        return devices[name](), "no accelerator was found" if name == "cpu" else "the first accelerator found"
    name = asked.partition(":")[0]
    if reason := why_missing(devices[name]):
        raise ModelingError(f"The device {name!r} is not available: {reason}.")
    return devices[name](device_index(asked)), "as asked"


def device_index(asked: str) -> int | None:
    _, colon, index = asked.partition(":")
    if colon and not index.isdecimal():
        raise ModelingError(f"{asked!r} is not a device: the index after the colon must be a number.")
    return int(index) if colon else None


@dataclass(frozen=True)
class Group:
    """Layers with one spec, and what runs them. `spec` is the form in which the pool stores them."""

    layers: tuple[int, ...]
    spec: Spec
    pool_name: str
    pool: Pool
    backend_name: str
    backend: Backend
    reason: str

    @property
    def parts(self) -> tuple[StatePart, ...]:
        return self.backend.state(self.spec)

    def __str__(self) -> str:
        first, last = self.layers[0], self.layers[-1]
        in_a_row = last - first == len(self.layers) - 1 > 0
        layers = f"{first}-{last}" if in_a_row else ", ".join(map(str, self.layers))
        narrow = f" in {dtype}".replace("torch.", "") if (dtype := self.spec.traits.cache_dtype) else ""
        return (
            f"layers {layers}: {self.spec.describe()}\n"
            f"  backend: {self.backend_name} ({self.reason})\n"
            f"  pool: {self.pool_name} (keeps {', '.join(part.name for part in self.parts) or 'nothing'}{narrow})"
        )


@dataclass(frozen=True)
class Resolution:
    groups: tuple[Group, ...]

    @property
    def parts(self) -> list[StatePart]:
        """The parts of every layer."""
        return [part for group in self.groups for part in group.parts * len(group.layers)]

    @property
    def page_size(self) -> int:
        return math.lcm(*(size for g in self.groups for size in (g.spec.page_size, g.backend.page_size(g.spec))))

    @property
    def capture(self) -> Capture:
        return min((group.backend.capture(group.spec) for group in self.groups), default=Capture.NEVER)

    @property
    def approximate(self) -> bool:
        return any(group.backend.approximates(group.spec) for group in self.groups)

    def context_length(self, trained: int) -> int:
        """The longest sequence that every layer gets right, in a model made for `trained` positions."""
        return min((group.backend.context_length(group.spec, trained) for group in self.groups), default=trained)

    def __str__(self) -> str:
        return "\n".join(map(str, self.groups))


def resolve(specs: Sequence[Spec], device: Device, options: LoadOptions) -> Resolution:
    """A pool and a backend for each group of like layers. Nothing is allocated, and the device is not touched."""
    dtype = options.dtype or torch.float32
    pool_name = "paged" if options.kv_pool == "auto" else options.kv_pool
    pool = pools[pool_name]()
    asked = options.attention
    candidates: dict[str, Callable[[], Backend]]
    if isinstance(asked, Backend):
        candidates = {type(asked).__name__: lambda: asked}
    else:
        names = device.backends if asked == "auto" else (asked,)
        candidates = {
            name: functools.cache(functools.partial(make_backend, name, options.attention_options)) for name in names
        }

    layers: dict[Spec, list[int]] = {}
    for index, spec in enumerate(specs):
        layers.setdefault(spec, []).append(index)
    groups = []
    for spec, indices in layers.items():
        what = f"layer {indices[0]} ({spec.describe()})"
        if reasons := pool.unsupported(spec):
            raise ModelingError(f"The pool {pool_name!r} cannot hold {what}: {'; '.join(reasons)}.")
        stored = pool.stored(spec)
        refusals = list[str]()
        stored, precision = with_precision(stored, CACHE_DTYPES[options.kv_cache_dtype], options.deterministic, what)
        for name, backend in candidates.items():
            reasons = [] if options.triton else backend().turn_off_triton()
            reasons += [] if backend().precise else [f"it does not implement {option}" for option in precision]
            reasons += _unreadable_dtypes(backend(), pool.stored(spec), spec, pool_name)
            if not (reasons := reasons or backend().unsupported(stored, device.torch, dtype)):
                reason = f"the first that fits on {device.type}" if asked == "auto" else "as asked"
                groups.append(
                    Group(tuple(indices), stored, pool_name, pool, name, backend(), "; ".join([reason, *refusals]))
                )
                break
            refusals.append(f"{name} refuses: {', and '.join(reasons)}")
        else:
            raise ModelingError(f"No backend can run {what}. {'; '.join(refusals)}.")
    return Resolution(tuple(groups))


def _unreadable_dtypes(backend: Backend, stored: Spec, declared: Spec, pool_name: str) -> list[str]:
    """Reasons to refuse a layer whose pool stores it in a dtype that the backend does not read."""
    known = {part.dtype for part in declared.state()} | {None, *(CACHE_DTYPES.values() if backend.precise else ())}
    foreign = {part.dtype for part in stored.state() if part.dtype and part.dtype not in known}
    return [f"it does not read the {dtype} of the pool {pool_name!r}" for dtype in foreign if not backend.reads(dtype)]


def make_backend(name: str, options: Mapping[str, Any]) -> Backend:
    cls = backends[name]
    signature = inspect.signature(cls)
    try:
        signature.bind(**options)
    except TypeError as error:
        known = ", ".join(signature.parameters) or "none"
        raise ModelingError(f"Bad attention_options for the backend {name!r}: {error}. It takes: {known}.") from error
    return cls(**options)
