"""`lm.embed`: each text's final hidden states, pooled to a vector as the model's folder says."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from modeling.api.calls import Call
from modeling.api.text.prompts import Prompt, PromptEncoder, prepare_each
from modeling.arrays import Array, upload
from modeling.engine.engine import Engine
from modeling.engine.request import Job, Request
from modeling.errors import ModelingError, unknown
from modeling.loading.sentence_transformers import EmbeddingRecipe


def chosen_prompt(recipe: EmbeddingRecipe, prompt: str | None, prompt_name: str | None) -> str:
    if prompt is not None and (prompt_name is not None or not isinstance(prompt, str)):
        raise ModelingError("prompt must be text, and takes the place of prompt_name.")
    if prompt is not None or (name := recipe.default_prompt if prompt_name is None else prompt_name) is None:
        return prompt or ""
    if not isinstance(name, str) or name not in recipe.prompts:
        raise unknown("prompt_name", name, recipe.prompts)
    return recipe.prompts[name]


def embed(
    engine: Engine, encoders: Sequence[PromptEncoder], texts: Sequence[Prompt], recipe: EmbeddingRecipe, prompt: str
) -> Call[Tensor]:
    requests = []
    positions = getattr(engine.model.config, "max_position_embeddings", None) or engine.context
    if not recipe.message_format:
        lower = str.lower if recipe.truncates and recipe.lower_case else str
        prepare_each(encoders, [isinstance(text, str) and lower(prompt) + lower(text) for text in texts])
    for index, (encoder, text) in enumerate(zip(encoders, texts, strict=True)):
        tokens, start = _encode(encoder, text, f"text {index}", recipe, prompt, positions)
        start = len(tokens) - 1 if set(recipe.pooling) == {"lasttoken"} else min(start, len(tokens) - 1)
        requests.append(Request(tokens, output_positions=np.arange(start, len(tokens)), adapter=encoder.adapter))
    if requests:
        pooling = _Pooling(recipe.pooling, [request.output_positions for request in requests])
        yield Job(requests, pooling.read)
        vectors = pooling.vectors()
    else:
        width = len(recipe.pooling) * engine.model.config.hidden_size
        vectors = torch.empty(0, width, dtype=torch.float32, device=engine.device.torch)
    if not vectors.isfinite().all():
        raise ModelingError("The model's hidden states are not finite. If it runs in float16, try bfloat16 or float32.")
    try:
        with torch.no_grad():
            for step in recipe.steps:
                vectors = step(vectors)
    except RuntimeError as error:
        raise ModelingError(f"The modules that modules.json lists do not fit the model: {error}") from error
    return vectors[:, : recipe.dimensions].clone()


def _encode(
    encoder: PromptEncoder, text: Prompt, what: str, recipe: EmbeddingRecipe, prompt: str, positions: int
) -> tuple[Array, int]:
    """A text's tokens, and the position of the first that is pooled. Token ids are taken as they are."""
    if not isinstance(text, str):
        return encoder.prompt(text, what), 0
    if not recipe.truncates:
        return encoder.prompt(prompt + text, what), 0
    tokenizer = encoder.need_tokenizer(f"Text, as in {what},")
    limit = recipe.max_tokens or min(tokenizer.model_max_length, positions)
    prompt, text = (prompt.lower(), text.lower()) if recipe.lower_case else (prompt, text)
    left = tokenizer.truncation_side == "left"

    def tokens(content: str) -> Array:
        if not recipe.message_format:
            return encoder.encode(prompt + content, what)
        turns = [*[("system", prompt)] * bool(prompt), ("user", content)]
        flat = recipe.message_format == "flat"
        messages = [
            {"role": role, "content": said if flat else [{"type": "text", "text": said}]} for role, said in turns
        ]
        return encoder.messages(messages, what)

    ids, start = tokens(text), 0
    if len(ids) > limit:  # What the tokenizer or the template puts around a text stays.
        if recipe.message_format:
            one, other = (tokens(letter)[::-1] for letter in "ab")
            head, tail = 0, next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)
        else:
            head, tail = tokenizer.num_special_tokens_to_add() - encoder.appended, encoder.appended
        kept = head if left else limit - tail
        ids = np.concatenate([ids[:kept], ids[len(ids) - (limit - kept) :]])
    if prompt and not recipe.include_prompt and not recipe.message_format:
        start = len(alone := tokens("")) - (int(alone[-1]) in tokenizer.all_special_ids)
    return encoder.fitting(ids, what), start


def _token_weights(mode: str, positions: Array) -> Array:
    """Every pooling but "max" is a weighted sum over `positions`."""
    if mode in ("cls", "lasttoken"):
        return positions == positions[0 if mode == "cls" else -1]
    if mode == "weightedmean":
        return (positions + 1) / (positions + 1).sum()
    return np.full(len(positions), len(positions) ** {"mean": -1.0, "mean_sqrt_len_tokens": -0.5, "max": 0.0}[mode])


class _Pooling:
    """Pools each run of a text's states as it comes, so that no text's states are ever held whole."""

    def __init__(self, modes: Sequence[str], output_positions: Sequence[Array]) -> None:
        self._reductions = ["max" if mode == "max" else "sum" for mode in modes]
        self._weights = np.array(
            [np.concatenate([_token_weights(m, w) for w in output_positions]) for m in modes], np.float32
        )
        self._texts = np.arange(len(output_positions)).repeat([len(positions) for positions in output_positions])
        self._pooled: list[Tensor] = []
        self._runs: dict[int, tuple[int, int]] = {}
        """By a run's first state: its length and its row of `_pooled`. A run that is read again replaces the old."""

    def read(self, hidden: Tensor, output_indices: Array) -> None:
        starts = np.flatnonzero(np.diff(self._texts[output_indices], prepend=-1))
        lengths = np.diff(starts, append=len(output_indices))
        weighted = hidden.float() * upload(self._weights[:, output_indices, None].copy(), hidden.device)
        first_row = sum(pooled.shape[1] for pooled in self._pooled)
        self._pooled.append(self._reduce(weighted, lengths))
        for row, (start, length) in enumerate(
            zip(output_indices[starts].tolist(), lengths.tolist(), strict=True), first_row
        ):
            self._runs[start] = length, row

    def vectors(self) -> Tensor:
        starts, rows = [0], []
        while starts[-1] < len(self._texts):
            length, row = self._runs[starts[-1]]
            starts.append(starts[-1] + length)
            rows.append(row)
        pooled = torch.cat(self._pooled, 1)[:, rows]
        return self._reduce(pooled, np.bincount(self._texts[starts[:-1]])).transpose(0, 1).flatten(1)

    def _reduce(self, states: Tensor, lengths: Array) -> Tensor:
        """[modes, states, hidden] to [modes, runs, hidden]."""
        runs = upload(lengths, states.device)
        pairs = zip(states, self._reductions, strict=True)
        return torch.stack([torch.segment_reduce(part, how, lengths=runs, unsafe=True) for part, how in pairs])
