"""RoPE frequencies from a config, with linear, Llama 3, YaRN, dynamic NTK and LongRoPE scaling."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modeling import checks
from modeling.attention import RotarySpec
from modeling.errors import ModelingError, unknown


class _Scaled(NamedTuple):
    frequencies: Tensor
    mscale: float = 1.0
    max_length: int | None = None
    long_frequencies: Tensor | None = None


class _Settings(dict[str, Any]):
    def number(self, key: str, default: float | None = None) -> float:
        if key not in self and default is None:
            raise ModelingError(f"Rotary scaling {self['rope_type']!r} needs the setting {key!r}.")
        return checks.positive(f"The rotary setting {key!r}", self.get(key, default))

    @property
    def trained_length(self) -> float:
        return self.number("original_max_position_embeddings", self.get("max_position_embeddings"))

    @property
    def stretch(self) -> float:
        return self.number("factor", self.number("max_position_embeddings", self.trained_length) / self.trained_length)


def _llama3(base: Tensor, settings: _Settings) -> _Scaled:
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    kept = ((settings.trained_length * base / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
    return _Scaled(kept * base + (1 - kept) * base / settings.number("factor"))


def yarn_mscale(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(factor) if factor > 1 else 1.0


def _yarn(base: Tensor, settings: _Settings) -> _Scaled:
    factor = settings.stretch
    pairs = len(base)

    def pair_for_rotations(times: float) -> float:
        """The index of the pair that rotates `times` times over the trained length."""
        return pairs * math.log(settings.trained_length / (2 * math.pi * times), settings.number("rope_theta"))

    fast = pair_for_rotations(settings.number("beta_fast", 32))
    slow = pair_for_rotations(settings.number("beta_slow", 1))
    if settings.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
    stretched = ((torch.arange(pairs, device="cpu") - fast) / (slow - fast or 1e-3)).clamp(0, 1)
    mscale = yarn_mscale(factor)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        mscale = yarn_mscale(factor, settings.number("mscale")) / yarn_mscale(factor, settings.number("mscale_all_dim"))
    return _Scaled(base / factor * stretched + base * (1 - stretched), settings.number("attention_factor", mscale))


def _longrope(base: Tensor, settings: _Settings) -> _Scaled:
    def scaled(key: str) -> Tensor:
        if not isinstance(factors := settings.get(key), list) or len(factors) != len(base):
            raise ModelingError(f"Rotary scaling 'longrope' needs a {key!r} of {len(base)} numbers.")
        return base / base.new_tensor([checks.positive(f"A rotary {key!r}", factor) for factor in factors])

    mscale = math.sqrt(1 + math.log(max(settings.stretch, 1), settings.trained_length))
    short, long = scaled("short_factor"), scaled("long_factor") if "long_factor" in settings else None
    return _Scaled(short, settings.number("attention_factor", mscale), int(settings.trained_length), long)


def _proportional(base: Tensor, settings: _Settings) -> _Scaled:
    """The pairs span the whole head, and only the fastest of them rotate."""
    rotating = torch.arange(len(base), device="cpu") < int(settings.number("partial_rotary_factor", 1) * len(base))
    return _Scaled(base * rotating / settings.number("factor", 1))


# "dynamic" has other frequencies for each length past the trained one, which would leave cached keys rotated by the
# wrong ones. It is exact up to that length, and longer sequences are refused.
_SCALINGS: dict[str, Callable[[Tensor, _Settings], _Scaled]] = {
    "default": lambda base, settings: _Scaled(base),
    "linear": lambda base, settings: _Scaled(base / settings.number("factor")),
    "llama3": _llama3,
    "yarn": _yarn,
    "dynamic": lambda base, settings: _Scaled(base, max_length=int(settings.number("max_position_embeddings"))),
    "longrope": _longrope,
    "proportional": _proportional,
}


def rotary_from_config(
    config: Any, width: int, parameters: Mapping[str, Any] | None = None, adjacent: bool = False, offset: int = 0
) -> RotarySpec:
    """The rotation of `width` channels under `parameters`, which default to `config.rope_parameters`."""
    if width < 2 or width % 2:
        raise ModelingError(f"Rotary channels come in pairs, but the config asks for {width}.")
    raw_settings = {
        "max_position_embeddings": getattr(config, "max_position_embeddings", None),
        **(config.rope_parameters if parameters is None else parameters),
    }
    settings = _Settings({key: value for key, value in raw_settings.items() if value is not None})
    kind = settings.setdefault("rope_type", settings.get("type", "default"))
    if not isinstance(kind, str) or kind not in _SCALINGS:
        raise unknown("rotary scaling (rope_type)", kind, _SCALINGS)
    # float32, as the models were trained: at long positions the angles show the last bit of a frequency.
    exponents = torch.arange(0, width, 2, dtype=torch.float32, device="cpu") / width
    frequencies, mscale, max_length, long = _SCALINGS[kind](1 / settings.number("rope_theta") ** exponents, settings)
    if not frequencies.isfinite().all():
        raise ModelingError(f"The rotary settings {dict(settings)} give frequencies that are not finite.")
    long_frequencies = None if long is None else tuple(long.tolist())
    return RotarySpec(tuple(frequencies.tolist()), adjacent, offset, mscale, max_length, long_frequencies)


def rotary_width(head_dim: int, parameters: Mapping[str, Any]) -> int:
    """The channels that `partial_rotary_factor` gives to RoPE. Proportional RoPE has all, and holds some still."""
    if parameters.get("rope_type") == "proportional":
        return head_dim
    return int(head_dim * parameters.get("partial_rotary_factor", 1))


def with_mrope(rotary: RotarySpec, sections: Sequence[int], interleaved: bool) -> RotarySpec:
    """`sections` count the pairs that follow time, row and column: one after another, or taking turns."""
    pairs = range(len(rotary.frequencies))
    if interleaved:
        return replace(rotary, axes=tuple(i % 3 if i < 3 * sections[i % 3] else 0 for i in pairs))
    if sum(sections) != len(pairs):
        raise ModelingError(f"mrope_section {list(sections)} does not add up to the {len(pairs)} rotary pairs.")
    return replace(rotary, axes=tuple(i % 3 for i, count in enumerate(sections) for _ in range(count)))


def context_length(config: Any) -> int:
    """`max_position_embeddings`, or the length that YaRN stretches the trained one to, if that is more."""
    settings = getattr(config, "rope_parameters", None) or {}
    trained = settings.get("original_max_position_embeddings") or config.max_position_embeddings
    stretched = trained * (settings.get("factor") or 1) if settings.get("rope_type") == "yarn" else 0
    return max(config.max_position_embeddings, int(stretched))
