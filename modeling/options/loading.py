"""The options of `from_pretrained`, `from_config` and `load_model`."""

import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeAlias

import torch
from pydantic import BeforeValidator, InstanceOf
from typing_extensions import TypedDict

from modeling.attention import Backend
from modeling.errors import ModelingError, unknown
from modeling.options.definition import Bool, Count, Float, Int, Str, model_of, option
from modeling.speculation import MAX_DRAFTS

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_DTYPE_ALIASES = {"float": "float32", "fp32": "float32", "bf16": "bfloat16", "half": "float16", "fp16": "float16"}
CACHE_DTYPES = {"auto": None, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
CHUNK_TOKENS = 8192
"""What most models get if `chunk_tokens` is left out."""
PARALLEL = ("tensor_parallel", "expert_parallel", "data_parallel")


def parse_dtype(value: object) -> torch.dtype | None:
    """None stands for "auto"."""
    if value is None or value == "auto":
        return None
    name = str(value).removeprefix("torch.")
    if (name := _DTYPE_ALIASES.get(name, name)) not in DTYPES:
        raise unknown("dtype", value, ["auto", *DTYPES])
    return DTYPES[name]


def _device_name(device: object) -> str:
    """As in torch, a bare index is a CUDA device."""
    return f"cuda:{device}" if str(device).isdecimal() else str(device)


def _single_device(device_map: object) -> str:
    devices = set(map(str, device_map.values())) if isinstance(device_map, Mapping) else {str(device_map)}
    if len(devices) != 1 or devices & {"balanced", "balanced_low_0", "sequential", "disk"}:
        raise ModelingError(
            f"device_map={device_map!r} spreads layers over devices, which is not done. Name one device."
        )
    return _device_name(devices.pop())


def _quantize(config: Any) -> str:
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(settings, Mapping):
        return str(config)
    wanted = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "llm_int8_skip_modules": False}
    for key, value in wanted.items():
        if (settings.get(key) or False) != value:
            raise ModelingError(
                f"quantization_config with {key}={settings.get(key)!r:.60} is not implemented, only bitsandbytes' NF4. "
                "Use quantize=, or load a checkpoint that was saved quantised."
            )
    return "nf4_double" if settings.get("bnb_4bit_use_double_quant") else "nf4"


_ONLY_BY_DEFAULT = {
    **dict.fromkeys(("max_memory", "offload_folder", "gguf_file", "variant", "proxies", "tp_plan", "tp_size")),
    **dict.fromkeys(("device_mesh", "state_dict", "key_mapping", "code_revision", "adapter_kwargs")),
    **dict.fromkeys(("load_in_8bit", "load_in_4bit", "ignore_mismatched_sizes", "output_loading_info"), False),
    **dict.fromkeys(("offload_state_dict", "offload_buffers", "from_tf", "from_flax", "use_kernels"), False),
    **dict.fromkeys(("output_hidden_states", "output_attentions", "use_flash_attention_2"), False),
    "return_dict": True,
}
"""Arguments of transformers' `from_pretrained` that are accepted at their default value, which changes nothing."""
_ALIASES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "torch_dtype": ("dtype", parse_dtype),
    "use_auth_token": ("token", lambda token: token),
    "device_map": ("device", _single_device),
    "quantization_config": ("quantize", _quantize),
}
PathName: TypeAlias = Str | InstanceOf[os.PathLike]
DType: TypeAlias = Annotated[str | torch.dtype | None, BeforeValidator(parse_dtype)]
DeviceName: TypeAlias = Annotated[str | int | torch.device, BeforeValidator(_device_name)]


class ModelKeywords(TypedDict, total=False):
    """Which files are read, and how the layers compute."""

    device: Annotated[DeviceName, option("auto", "cpu, cuda, cuda:1, ...; auto is the first accelerator, or the CPU")]
    dtype: Annotated[DType, option(None, "float32, bfloat16 or float16; auto is as stored, or float32 on the CPU")]
    revision: Annotated[Str | None, option(None, "A branch, tag or commit of the hub id")]
    subfolder: Annotated[PathName | None, option("", "Where the model is inside the folder or repository")]
    token: Annotated[Str | Bool | None, option(None, "The hub's token, also for what is loaded later", repr=False)]
    cache_dir: Annotated[PathName | None, option(None, "The hub's cache, also for what is loaded later")]
    local_files_only: Annotated[Bool, option(False, "Never ask the hub, also for what is loaded later")]
    attention: Annotated[
        Str | Backend, option("auto", "A backend's name or object; auto takes the first that can run each layer")
    ]
    attention_options: Annotated[Mapping[Str, Any], option({}, "The arguments of the named backend")]
    kv_pool: Annotated[Str, option("auto", "paged stores what each layer declares; mha a key and a value per head")]
    kv_cache_dtype: Annotated[Literal["auto", "fp8_e4m3", "fp8_e5m2"], option("auto", "An FP8 KV cache")]
    quantize: Annotated[
        Literal["int8", "fp8", "int4", "nf4", "nf4_double"] | None, option(None, "Round the weights as they load")
    ]
    deterministic: Annotated[Bool, option(False, "Batch-invariant kernels: results repeat bit for bit")]
    implementation: Annotated[
        Literal["auto", "native", "transformers"], option("auto", "Our model file, or transformers' code")
    ]
    triton: Annotated[Bool, option(True, "False runs layers and attention in plain torch")]
    trust_remote_code: Annotated[
        Bool | None, option(None, "A checkpoint's code is never run. False loads it though its model class is unknown")
    ]


class EngineKeywords(TypedDict, total=False):
    """The scheduler, the KV cache and the processes, none of which `load_model` has."""

    base: Annotated[PathName | None, option(None, "The base of an adapter or a run: a model, or an adapter to merge")]
    max_cache_tokens: Annotated[Count | None, option(None, "The size of the KV cache, within memory_fraction")]
    memory_fraction: Annotated[
        Float | None,
        option(
            None,
            "The most that the KV cache takes of the memory that the weights leave. Left out, half; and on an NVIDIA "
            "GPU nearly all that is free, during a call that is short of it",
            gt=0,
            le=1,
        ),
    ]
    chunk_tokens: Annotated[
        Count | None, option(None, "Chunked prefill: the most tokens in a step. Left out, 1,024 to 16,384")
    ]
    prefix_cache: Annotated[Bool, option(True, "Reuse computed prefixes, within a call and between calls")]
    graphs: Annotated[Bool, option(True, "Replay decode steps and short prefills as CUDA graphs, or the CPU's own")]
    tensor_parallel: Annotated[Count, option(1, "Under torchrun: shard each layer over so many ranks")]
    expert_parallel: Annotated[Count, option(1, "Under torchrun: share out the experts among so many ranks")]
    data_parallel: Annotated[Count, option(1, "Under torchrun: copies of the model. Commands use all that fit")]
    speculate: Annotated[
        PathName | None, option(None, "A drafter: suffix, mtp, or the folder or hub id of a draft head or small model")
    ]
    draft_tokens: Annotated[Count | None, option(None, "The drafts of a step. Left out, it adapts", le=MAX_DRAFTS)]
    draft_revision: Annotated[Str | None, option(None, "A branch, tag or commit of a drafter on the hub")]


class TransformersKeywords(TypedDict, total=False):
    """What scripts for transformers pass."""

    torch_dtype: Annotated[DType, option(None, "Another name for dtype")]
    device_map: Annotated[Any, option(None, "Another name for device. It must name one device")]
    attn_implementation: Annotated[
        Literal["eager", "sdpa", "flash_attention_2", "flash_attention_3", "flex_attention"] | None,
        option(None, "Without effect: all of these are exact. Our backends go by attention"),
    ]
    quantization_config: Annotated[
        Any, option(None, "A BitsAndBytesConfig for NF4, which is quantize='nf4' or 'nf4_double'")
    ]
    low_cpu_mem_usage: Annotated[Bool | None, option(None, "Without effect: weights are always streamed in")]
    use_cache: Annotated[Bool | None, option(None, "Without effect on results: there is always a KV cache")]
    use_safetensors: Annotated[Literal[True] | None, option(None, "Without effect: those are read first")]
    weights_only: Annotated[Bool | None, option(None, "Without effect: a pickle's code is never run")]
    resume_download: Annotated[Bool | None, option(None, "Without effect: downloads always resume")]
    force_download: Annotated[Literal[False] | None, option(None, "Without effect. True is refused")]


class ConfigKeywords(TypedDict, total=False):
    """As in transformers, these replace the config's keys of the same name."""

    rope_scaling: Annotated[Mapping[Str, Any] | None, option(None, "Such as YaRN, for a longer context")]
    rope_parameters: Annotated[Mapping[Str, Any] | None, option(None, "The same under its newer name")]
    rope_theta: Annotated[Float | None, option(None, "The base of RoPE", gt=0)]
    max_position_embeddings: Annotated[Count | None, option(None, "The context length")]
    sliding_window: Annotated[Count | None, option(None, "The size of the sliding window")]
    tie_word_embeddings: Annotated[Bool | None, option(None, "Whether the LM head is the embedding table")]
    pad_token_id: Annotated[Int | None, option(None, "The token that a classifier skips at the end of its input")]


class LoadKeywords(ModelKeywords, EngineKeywords, TransformersKeywords, ConfigKeywords, total=False):
    pass


class PretrainedKeywords(LoadKeywords, total=False):
    config: Annotated[Any, option(None, "A transformers config or a dict, in place of the checkpoint's config.json")]


class LoadOptions(model_of(PretrainedKeywords)):  # type: ignore[misc]
    def __init__(self, /, **given: Any) -> None:
        for alias, (name, parse) in _ALIASES.items():
            if (value := given.pop(alias, None)) is not None:
                if given.get(name) not in (None, "auto") and parse(given[name]) != parse(value):
                    raise ModelingError(f"{alias}={value!r} contradicts {name}={given[name]!r}.")
                given[name] = parse(value)
        for name, default in _ONLY_BY_DEFAULT.items():
            if (value := given.pop(name, None)) is not None and value is not default:
                raise ModelingError(f"transformers' {name}={value!r:.60} is not implemented, only {name}={default}.")
        super().__init__(**given)
        self._check_combinations()

    @property
    def hub(self) -> dict[str, Any]:
        return {"token": self.token, "cache_dir": self.cache_dir, "local_files_only": self.local_files_only}

    @property
    def parallel(self) -> dict[str, int]:
        """The options that ask for more than one process."""
        return {name: getattr(self, name) for name in PARALLEL if getattr(self, name) > 1}

    @property
    def cache_fraction(self) -> float:
        """The share that the KV cache has at all times."""
        return self.memory_fraction or 0.5

    @property
    def ranks_per_copy(self) -> int:
        """The processes that hold one copy of the weights between them."""
        return self.tensor_parallel * self.expert_parallel

    @property
    def processes(self) -> int:
        return self.ranks_per_copy * self.data_parallel

    def _check_combinations(self) -> None:
        if self.tensor_parallel > 1 and self.expert_parallel > 1:
            raise ModelingError("tensor_parallel and expert_parallel cannot be combined. Choose one.")
        if self.deterministic and self.ranks_per_copy > 1:
            raise ModelingError(
                "deterministic=True cannot hold with tensor_parallel or expert_parallel: the order in which the ranks' "
                "outputs are added depends on the batch."
            )
        if self.draft_tokens is not None and self.speculate is None:
            raise ModelingError("draft_tokens needs speculate= to name a drafter.")
        if self.draft_revision is not None and "/" not in str(self.speculate):
            raise ModelingError("draft_revision needs speculate= to name a drafter by its hub id.")
        if self.attention_options and (self.attention == "auto" or isinstance(self.attention, Backend)):
            raise ModelingError("attention_options need attention= to name the backend that they are for.")
