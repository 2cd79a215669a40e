"""The options of `from_pretrained` and `from_config`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

import torch

from modeling import checks
from modeling.attention import Backend
from modeling.errors import ModelingError, unknown
from modeling.speculation import MAX_DRAFTS

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_DTYPE_SPELLINGS = DTYPES | {"float": torch.float32, "fp32": torch.float32, "bf16": torch.bfloat16}
_DTYPE_SPELLINGS |= {"half": torch.float16, "fp16": torch.float16}

CACHE_DTYPES = {"auto": None, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
QUANTIZE = ("int8", "fp8", "int4", "nf4")
IMPLEMENTATIONS = ("auto", "native", "transformers")
CHUNK_TOKENS = 8192
"""What most models get if `chunk_tokens` is left out."""
PARALLEL = ("tensor_parallel", "expert_parallel", "data_parallel")

_EXACT_ATTENTION = ("eager", "sdpa", "flash_attention_2", "flash_attention_3", "flex_attention")


def _settled_anyway(given: dict[str, Any]) -> None:
    """Take out the options of transformers that ask for what always holds here."""
    if (kind := given.pop("attn_implementation", None)) not in (None, *_EXACT_ATTENTION):
        raise ModelingError(f"{unknown('attn_implementation', kind, _EXACT_ATTENTION)} Our backends go by attention=.")
    # The first permits a checkpoint's code to run, which is never needed. Weights are always streamed in.
    for name in ("trust_remote_code", "low_cpu_mem_usage"):
        if (value := given.pop(name, None)) is not None:
            checks.flag(name, value)


def parse_dtype(value: object) -> torch.dtype | None:
    """None stands for "auto"."""
    if value is None or value == "auto":
        return None
    if (name := str(value).removeprefix("torch.")) not in _DTYPE_SPELLINGS:
        raise unknown("dtype", value, ["auto", *DTYPES])
    return _DTYPE_SPELLINGS[name]


def _one_device(device_map: object) -> object:
    places = set(map(str, device_map.values())) if isinstance(device_map, Mapping) else {str(device_map)}
    if len(places) != 1 or places & {"balanced", "balanced_low_0", "sequential", "disk"}:
        raise ModelingError(
            f"device_map={device_map!r} spreads layers over devices, which is not done. Name one device."
        )
    return places.pop()


@dataclass(frozen=True)
class LoadOptions:
    device: str = "auto"
    dtype: torch.dtype | None = None
    revision: str | None = None
    subfolder: str = ""
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | None = None
    local_files_only: bool = False
    base: str | None = None
    """For an adapter's folder: the base model, in place of the one that its config names."""
    attention: str | Backend = "auto"
    attention_options: Mapping[str, Any] = field(default_factory=dict)
    kv_pool: str = "auto"
    kv_cache_dtype: str = "auto"
    max_cache_tokens: int | None = None
    memory_fraction: float = 0.5
    chunk_tokens: int | None = None
    prefix_cache: bool = True
    graphs: bool = True
    quantize: str | None = None
    deterministic: bool = False
    tensor_parallel: int = 1
    expert_parallel: int = 1
    data_parallel: int = 1
    speculate: str | os.PathLike[str] | None = None
    draft_tokens: int | None = None
    implementation: str = "auto"
    triton: bool = True
    draft_revision: str | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """From keyword arguments, in our spelling or that of transformers."""
        given, known = dict(given), [option.name for option in fields(cls)]
        _settled_anyway(given)
        if "dtype" in given:
            given["dtype"] = parse_dtype(given["dtype"])
        for alias, name, convert in (("torch_dtype", "dtype", parse_dtype), ("device_map", "device", _one_device)):
            if (value := given.pop(alias, None)) is not None:
                if str(given.get(name)) not in ("None", "auto", str(convert(value))):
                    raise ModelingError(f"{alias}={value!r} contradicts {name}={given[name]!r}.")
                given[name] = convert(value)
        for name in given:
            if name not in known:
                raise unknown("option", name, [*known, "torch_dtype", "device_map"])
        if given.get("subfolder") is None:
            given.pop("subfolder", None)
        device = str(given.get("device", "auto"))
        given["device"] = f"cuda:{device}" if device.isdecimal() else device
        return cls(**given)

    @property
    def hub(self) -> dict[str, Any]:
        return {"token": self.token, "cache_dir": self.cache_dir, "local_files_only": self.local_files_only}

    @property
    def parallel(self) -> dict[str, int]:
        """The options that ask for more than one process."""
        return {name: getattr(self, name) for name in PARALLEL if getattr(self, name) > 1}

    @property
    def ranks_per_copy(self) -> int:
        """The processes that hold one copy of the weights between them."""
        return self.tensor_parallel * self.expert_parallel

    @property
    def processes(self) -> int:
        return self.ranks_per_copy * self.data_parallel

    def _check_parallel(self) -> None:
        for name in PARALLEL:
            checks.integer(name, getattr(self, name), least=1)
        if self.tensor_parallel > 1 and self.expert_parallel > 1:
            raise ModelingError("tensor_parallel and expert_parallel cannot be combined. Choose one.")
        if self.deterministic and self.ranks_per_copy > 1:
            raise ModelingError(
                "deterministic=True cannot hold with tensor_parallel or expert_parallel: the order in which the ranks' "
                "outputs are added depends on the batch."
            )

    def __post_init__(self) -> None:
        self._check_parallel()
        checks.positive("memory_fraction", self.memory_fraction, most=1)
        for name in ("chunk_tokens", "max_cache_tokens"):
            if getattr(self, name) is not None:
                checks.integer(name, getattr(self, name), least=1)
        if self.draft_tokens is not None:
            checks.number("draft_tokens", checks.integer("draft_tokens", self.draft_tokens), 1, MAX_DRAFTS)
            if self.speculate is None:
                raise ModelingError("draft_tokens needs speculate= to name a drafter.")
        for name in ("prefix_cache", "graphs", "deterministic", "local_files_only", "triton"):
            checks.flag(name, getattr(self, name))
        for name in ("subfolder", "base", "cache_dir", "speculate"):
            if not isinstance(value := getattr(self, name), str | os.PathLike | None):
                raise ModelingError(f"{name} must be text or a path, not {value!r}.")
        for name in ("revision", "draft_revision"):
            if not isinstance(value := getattr(self, name), str | None):
                raise ModelingError(f"{name} must be the name of a branch, tag or commit, not {value!r}.")
        if self.draft_revision is not None and "/" not in str(self.speculate):
            raise ModelingError("draft_revision needs speculate= to name a drafter by its hub id.")
        if not isinstance(self.attention, str | Backend):
            raise ModelingError(f"attention must be a registered name or a Backend object, not {self.attention!r}.")
        if not isinstance(self.attention_options, Mapping):
            raise ModelingError(f"attention_options must be a mapping, not {self.attention_options!r}.")
        if self.attention_options and (self.attention == "auto" or isinstance(self.attention, Backend)):
            raise ModelingError("attention_options need attention= to name the backend that they are for.")
        if self.kv_cache_dtype not in tuple(CACHE_DTYPES):
            raise unknown("kv_cache_dtype", self.kv_cache_dtype, CACHE_DTYPES)
        if self.implementation not in IMPLEMENTATIONS:
            raise unknown("implementation", self.implementation, IMPLEMENTATIONS)
        if self.quantize not in (None, *QUANTIZE):
            raise unknown("quantize", self.quantize, QUANTIZE)
