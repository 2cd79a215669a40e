"""Generation for TRL's GRPOTrainer, through its `rollout_func` hook."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from modeling import checks
from modeling.api.calls import run
from modeling.api.completion import Completion, complete
from modeling.api.language_model import LanguageModel, internals
from modeling.api.text.chat_template import is_messages
from modeling.arrays import Array
from modeling.errors import ModelingError
from modeling.integrations.live_model import LiveModel
from modeling.loading.generation import token_ids
from modeling.options.sampling import CONSTRAINTS, SAMPLING, StopKeywords

MEMORY_FRACTION = 0.2
"""At the first rollout, training has yet to take the memory for its activations and its optimiser."""
_SAMPLING = ("max_new_tokens", *SAMPLING, *CONSTRAINTS, *StopKeywords.__annotations__)
_OTHER_SETTINGS = (
    "do_sample",
    "eos_token_id",
    "pad_token_id",
    "bos_token_id",
    "cache_implementation",
    "suppress_tokens",
)


class Rollout:
    """A `rollout_func`. It holds a copy of the model, loaded once from `base` with `load_options`.

    With `sleep`, the copy gives its memory to the trainer between rollouts.
    """

    def __init__(
        self, base: str | None = None, load_options: Mapping[str, Any] | None = None, sleep: bool = False
    ) -> None:
        options = {"memory_fraction": MEMORY_FRACTION, **(load_options or {})}
        self._model = LiveModel(base, options, checks.flag("sleep", sleep))

    def __call__(self, prompts: Sequence[Any], trainer: Any) -> dict[str, list[Any]]:
        """One completion for each of `prompts`, which TRL has repeated already."""
        options, encoded = _generation_options(trainer), _prompt_ids(prompts, trainer)
        samples = math.gcd(*(len(list(run)) for _, run in groupby(encoded)))
        with self._model.synced(trainer.model, trainer.processing_class) as lm:
            options |= {"n": samples, "logprobs": True, "logprobs_mode": "processed"}
            outputs = _complete(lm, encoded[::samples], options, trainer.generation_kwargs.get("suppress_tokens"))
        return {
            "prompt_ids": encoded,
            "completion_ids": [output.token_ids for output in outputs],
            "logprobs": [output.logprobs for output in outputs],
        }

    def close(self) -> None:
        """Free the copy. Another call loads it again."""
        self._model.close()


_ROLLOUTS: WeakKeyDictionary[Any, Rollout] = WeakKeyDictionary()


def rollout_func(prompts: Sequence[Any], trainer: Any) -> dict[str, list[Any]]:
    """A `Rollout` with its defaults, which lives as long as the trainer."""
    return _ROLLOUTS.setdefault(trainer, Rollout())(prompts, trainer)


class _Suppressed:
    """The constraint that keeps some tokens from being sampled, as TRL keeps a vision model's image token."""

    def __init__(self, tokens: Sequence[int], vocabulary: int) -> None:
        allowed = np.arange(-(-vocabulary // 32) * 32) < vocabulary
        allowed[[token for token in tokens if 0 <= token < vocabulary]] = False
        self._mask = np.packbits(allowed, bitorder="little").view(np.int32)

    @classmethod
    def fill_masks(cls, constraints: Sequence[Self], outputs: Any, masks: Array, indices: Sequence[int]) -> None:
        for constraint, place in zip(constraints, indices, strict=True):
            masks[place] = 0
            masks[place, : len(constraint._mask)] = constraint._mask


def _complete(lm: LanguageModel, prompts: Sequence[Any], options: dict[str, Any], suppressed: Any) -> list[Completion]:
    if not suppressed or options.keys() & CONSTRAINTS:
        return lm.complete(prompts, **options)
    with internals(lm).hold() as held:
        requests = held.requests([held.prompts.prompt(ids, f"prompt {i}") for i, ids in enumerate(prompts)], options)
        constraint = _Suppressed(token_ids(suppressed, "suppress_tokens"), held.prompts.vocabulary)
        for request in requests:
            request.constraint = constraint
        return run(internals(lm).engine, complete([held.prompts], requests))


def _generation_options(trainer: Any) -> dict[str, Any]:
    if trainer.args.use_vllm or trainer.tools or getattr(trainer, "environment_factories", None):
        raise ModelingError(
            "This rollout_func generates single turns by itself: drop use_vllm, tools and environments."
        )
    settings = {name: value for name, value in trainer.generation_kwargs.items() if value is not None}
    for name in settings.keys() - {*_SAMPLING, *_OTHER_SETTINGS}:
        raise ModelingError(f"This rollout_func does not implement {name}, which the trainer's generation_kwargs set.")
    options = {name: settings[name] for name in _SAMPLING if name in settings and (settings[name] or name != "top_k")}
    # The trainer takes a completion for cut off unless it ends with one of its own EOS ids.
    ends = [token for name in ("eos_token_id", "stop_token_ids") for token in token_ids(settings.get(name), name)]
    return (
        options | {"ignore_eos": True, "stop_token_ids": ends} | ({} if settings["do_sample"] else {"temperature": 0})
    )


def _prompt_ids(prompts: Sequence[Any], trainer: Any) -> list[list[int]]:
    """The trainer's own token ids for `prompts`. Its rules differ between releases."""
    messages = (message for prompt in prompts if is_messages(prompt) for message in prompt)
    parts = (part for message in messages if isinstance(message.get("content"), list) for part in message["content"])
    if any(part.get("type") != "text" for part in parts):
        raise ModelingError("This rollout_func takes prompts of text only.")
    if not hasattr(trainer, "_tokenize_prompts"):
        raise ModelingError("This rollout_func needs GRPOTrainer._tokenize_prompts, which TRL 1.20 and 1.21 have.")
    return [list(map(int, ids)) for ids in trainer._tokenize_prompts(list(prompts))[0]]
