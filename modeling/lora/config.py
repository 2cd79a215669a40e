"""What a PEFT adapter_config.json means. A setting is known to be implemented, or known to be harmless, or refused."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from modeling import checks
from modeling.errors import ModelingError
from modeling.lora import unsloth

_IMPLEMENTED = {
    *("peft_type", "task_type", "r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("lora_bias", "trainable_token_indices", "init_lora_weights", "ensure_weight_tying"),
    *("base_model_name_or_path", "revision", "target_parameters", *unsloth.LAYOUT_KEYS),
}
# These matter only in training, or only beside another setting that is refused.
_HARMLESS = {
    *("auto_mapping", "peft_version", "inference_mode", "lora_dropout", "fan_in_fan_out", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config", "loftq_config", "modules_to_tie", "target_modules_to_tie"),
    *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr", "unsloth_version", "unsloth_fixed"),
}
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")


class AdapterConfig:
    """Modules are named as in the transformers model that was trained."""

    def __init__(self, content: Any, origin: str) -> None:
        content = content.to_dict() if hasattr(content, "to_dict") else content
        if not isinstance(content, Mapping):
            raise ModelingError(f"{origin} must be a mapping or a LoraConfig, not a {type(content).__name__}.")
        self.origin = origin
        self._raw = raw = {key: getattr(value, "value", value) for key, value in content.items()}
        self._refuse_the_unimplemented()
        self.base, self.revision = raw.get("base_model_name_or_path"), raw.get("revision")
        self.dora, self._stabilised, self.lora_bias, self.keeps_ties = (
            checks.flag(f"{origin}: {key}", raw.get(key) or False)
            for key in ("use_dora", "use_rslora", "lora_bias", "ensure_weight_tying")
        )
        self._rank = checks.integer(f"{origin}: r", raw.get("r"), least=1)
        self._alpha = checks.number(f"{origin}: lora_alpha", raw.get("lora_alpha"))
        if self._alpha == 0 and not raw.get("alpha_pattern"):
            raise ModelingError(
                f"{origin} has lora_alpha=0, so the adapter would change nothing. verl's model_merger writes it so. "
                "Set it to the value of the training."
            )
        version = re.match(r"(\d{1,9})\.(\d{1,9})", str(raw.get("peft_version")))
        self.keeps_expert_axes = not version or (int(version[1]), int(version[2])) < (0, 19)
        """Whether peft took the axes of stacked experts for [in, out] in every family, as it did before 0.19."""
        self._ranks = self._patterns("rank_pattern", checks.integer)
        self._alphas = self._patterns("alpha_pattern", checks.number)
        self._targets, self._excluded = self._selector("target_modules"), self._selector("exclude_modules")
        self.saved = self._list("modules_to_save", str)
        self.classifies = raw.get("task_type") == "SEQ_CLS" or ("score" in self.saved and not raw.get("task_type"))
        self.parameters = self._list("target_parameters", str)
        self._layers = self._list("layers_to_transform", int)

    @property
    def target_names(self) -> list[str]:
        """The last part of each listed target."""
        return [name.rpartition(".")[2] for name in self._targets] if isinstance(self._targets, list) else []

    def targets(self, module: str) -> bool | None:
        """Whether `module` gets LoRA factors. None if the config does not say."""
        if not self._targets:
            return None
        if _selects(self._excluded, module) or any(
            re.search(rf"(^|\.){re.escape(n)}(\.|$)", module) for n in self.saved
        ):
            return False
        layer = re.search(r"\.(\d+)\.", module)
        if self._layers and isinstance(self._targets, list) and module not in self._targets:
            return layer is not None and int(layer[1]) in self._layers and _selects(self._targets, module)
        return _selects(self._targets, module)

    def targets_parameter(self, name: str) -> bool:
        return _selects(self.parameters, name)

    def groups_by_expert(self, name: str) -> bool:
        """Whether the stacked weight's lora_B has each expert's columns side by side."""
        return unsloth.groups_by_expert(self._raw, name.rpartition(".")[2], self.origin)

    def rank(self, module: str) -> int:
        return int(next((value for pattern, value in self._ranks if pattern.match(module)), self._rank))

    def scale(self, module: str) -> float:
        alpha = next((value for pattern, value in self._alphas if pattern.match(module)), self._alpha)
        return alpha / (math.sqrt(self.rank(module)) if self._stabilised else self.rank(module))

    def trained_tokens(self, module: str) -> list[int]:
        """The rows of `module` that trainable tokens replace."""
        rows = self._raw.get("trainable_token_indices")
        if isinstance(rows, Mapping):
            matching = [value for name, value in rows.items() if module.endswith(name)]
            rows = matching[0] if matching else next(iter(rows.values()), None)  # A tied head follows the embedding.
        if not isinstance(rows, list | tuple) or not rows:
            raise ModelingError(f"{self.origin} gives no trainable_token_indices for {module}.")
        return [checks.integer(f"{self.origin}: a trainable token", row, least=0) for row in rows]

    def _refuse_the_unimplemented(self) -> None:
        raw = self._raw
        for key, allowed in (("peft_type", ("LORA",)), ("task_type", ("CAUSAL_LM", "SEQ_CLS", "FEATURE_EXTRACTION"))):
            if raw.get(key) not in (None, *allowed):
                raise ModelingError(f"{self.origin}: {key}={raw[key]!r} is not implemented; only {', '.join(allowed)}.")
        if (start := raw.get("init_lora_weights")) not in _INITS_THAT_KEEP_THE_BASE:
            raise ModelingError(
                f"{self.origin}: init_lora_weights={start!r} is not implemented, since it changes the base weights or "
                "the way the adapter is applied. Save it as plain LoRA (path_initial_model_for_weight_conversion in "
                "peft), or merge it and load the full weights."
            )
        for key, value in raw.items():
            if value and key not in _IMPLEMENTED and key not in _HARMLESS:
                raise ModelingError(
                    f"{self.origin}: {key}={value!r:.80} is not implemented. "
                    "Merge the adapter with peft, and load the full weights."
                )

    def _compile(self, key: str, pattern: str) -> re.Pattern[str]:
        try:
            return re.compile(pattern)
        except re.error as error:
            raise ModelingError(f"{self.origin}: {key} holds a bad regular expression: {error}.") from error

    def _patterns(self, key: str, check: Callable[[str, object], float]) -> list[tuple[re.Pattern[str], float]]:
        patterns = self._raw.get(key) or {}
        if not isinstance(patterns, Mapping):
            raise ModelingError(f"{self.origin}: {key} must be an object, not {patterns!r}.")
        return [
            (self._compile(key, rf"(.*\.)?({pattern})$"), check(f"{self.origin}: {key}[{pattern!r}]", value))
            for pattern, value in patterns.items()
        ]

    def _list(self, key: str, kind: type) -> list[Any]:
        value = self._raw.get(key)
        values = [] if value is None else list(value) if isinstance(value, list | tuple | set) else [value]
        if not all(isinstance(item, kind) for item in values):
            raise ModelingError(f"{self.origin}: {key} must be a list of {kind.__name__}, not {value!r}.")
        return values

    def _selector(self, key: str) -> re.Pattern[str] | list[str]:
        if isinstance(value := self._raw.get(key), str):
            return [] if value == "all-linear" else self._compile(key, value)
        return self._list(key, str)


def _selects(selector: re.Pattern[str] | list[str], module: str) -> bool:
    if isinstance(selector, list):
        return any(module == name or module.endswith(f".{name}") for name in selector)
    return selector.fullmatch(module) is not None
