"""`generate(num_beams=...)`, with the results of transformers.

Each step sends every beam to the engine as a request for one token. The prefix cache has all but its last token, so
beams share their common KV cache, and none is ever copied or reordered.
"""

from collections.abc import Hashable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from modeling.api.hf.generation_config import GenerateSettings
from modeling.api.hf.logits_processors import apply_processor, check_peaks, logits_processors
from modeling.api.hf.padding import Padded
from modeling.api.hf.stopping_criteria import should_stop, stopping_criteria
from modeling.api.hf.unimplemented import NoCache, cache_field
from modeling.arrays import Array, upload
from modeling.engine.engine import Engine
from modeling.engine.limits import check_fits, check_free_memory
from modeling.engine.multimodal.prompt import PromptImages
from modeling.engine.request import Job, Request
from modeling.errors import ModelingError

_NEVER = -1e9
"""The score of a beam that only fills a place."""


class _Beam(NamedTuple):
    score: float
    """The sum of log-probabilities. Once the beam has finished, it is divided by its length ** length_penalty."""
    tokens: tuple[int, ...] = ()
    parents: tuple[int, ...] = ()
    """For each token, the row of that step's scores from which it was chosen."""


class _Search:
    """The beams of one prompt."""

    def __init__(self, settings: GenerateSettings, max_new_tokens: int) -> None:
        self._settings, self._max_new_tokens = settings, max_new_tokens
        self.running = [_Beam(0.0), *[_Beam(_NEVER)] * (settings["num_beams"] - 1)]
        self.finished: list[_Beam] = []
        self.done = False

    def advance(self, candidates: Sequence[_Beam], ends: Sequence[bool]) -> None:
        """`candidates` come best first. Only the first `num_beams` of them may finish."""
        width, penalty, early = (self._settings[name] for name in ("num_beams", "length_penalty", "early_stopping"))
        length = len(candidates[0].tokens)
        if not self.done:
            ended = [beam for beam, end in zip(candidates[:width], ends, strict=False) if end]
            self.finished += [beam._replace(score=beam.score / length**penalty) for beam in ended]
            self.finished = sorted(self.finished, key=lambda beam: -beam.score)[:width]
        going = [beam._replace(score=beam.score + _NEVER * end) for beam, end in zip(candidates, ends, strict=True)]
        self.running = sorted(going, key=lambda beam: -beam.score)[:width]
        best_length = self._max_new_tokens if early == "never" and penalty > 0 else length
        if all(ends):
            self.done = True
        elif len(self.finished) == width:
            self.done |= early is True or self.running[0].score / best_length**penalty <= self.finished[-1].score


def beam_search(engine: Engine, batch: Padded, settings: GenerateSettings, tokenizer: Any, count: int) -> Any:
    """`count` is the most new tokens."""
    width, rows = settings["num_beams"], len(batch.rows)
    kept = max(2, 1 + len(settings.eos)) * width
    if engine.world.model.size > engine.world.tp_group.size:
        raise ModelingError("Beam search is not implemented with expert_parallel.")
    if kept > batch.vocabulary * width or width > batch.vocabulary:
        raise ModelingError(f"num_beams={width} is too many for a vocabulary of {batch.vocabulary}.")
    check_free_memory(
        engine.device, 16 * rows * width * batch.vocabulary, f"The scores of {rows * width:,} beams", "Use fewer."
    )
    check_fits(Request(max(batch.rows, key=len), count), engine.layout)
    processors = logits_processors(settings, batch.ids.shape[1], batch.vocabulary, engine.device.torch)
    criteria = stopping_criteria(settings, tokenizer)
    searches = [_Search(settings, count) for _ in range(rows)]
    salt = None if engine.prefix_cache else object()
    shown: dict[str, list[Tensor]] = {name: [] for name in ("scores", "logits") if settings[f"output_{name}"]}
    while not all(search.done for search in searches):
        running = [beam for search in searches for beam in search.running]
        logits = _next_logits(engine, batch, running, salt)
        scores = logits.log_softmax(-1)
        ids = _ids(batch, running).to(logits.device) if processors else batch.ids
        for processor in processors:
            scores = apply_processor(processor, ids, scores)
        check_peaks(*torch.stack([logits.amax(-1), scores.amax(-1).double()]).cpu().numpy())
        for name, steps in shown.items():
            steps.append(scores if name == "scores" else logits)
        totals = (scores + scores.new_tensor([beam.score for beam in running])[:, None]).view(rows, -1)
        if settings["do_sample"]:
            drawn = torch.multinomial(totals.softmax(-1), kept)
            chosen = drawn.gather(1, totals.gather(1, drawn).argsort(descending=True))
        else:
            chosen = totals.topk(kept).indices
        parents = chosen // batch.vocabulary + width * torch.arange(rows, device=chosen.device)[:, None]
        columns = [part.flatten().tolist() for part in (totals.gather(1, chosen), chosen % batch.vocabulary, parents)]
        candidates = [
            _Beam(score, (*running[parent].tokens, token), (*running[parent].parents, parent))
            for score, token, parent in zip(*engine.world.agreed(columns), strict=True)
        ]
        ends = np.array([beam.tokens[-1] in settings.eos or len(beam.tokens) == count for beam in candidates])
        if criteria:
            history = tuple(shown["scores"]) if "scores" in shown else None
            longer = _ids(batch, candidates)
            ends |= engine.world.agreed(should_stop(criteria, longer.cpu().numpy(), longer.contiguous, history))
        for row, search in enumerate(searches):
            search.advance(candidates[row * kept : (row + 1) * kept], ends[row * kept : (row + 1) * kept].tolist())
    return _result(batch, settings, [beam for search in searches for beam in search.finished[: settings.copies]], shown)


def _ids(batch: Padded, beams: Sequence[_Beam], pad: int = 0) -> Tensor:
    """The padded prompts, each followed by the tokens of its equal share of `beams`."""
    prompts = batch.ids.repeat_interleave(len(beams) // len(batch.ids), 0)
    return torch.cat([prompts, _padded([beam.tokens for beam in beams], pad).to(prompts.device)], 1)


def _padded(rows: Sequence[tuple[int, ...]], pad: int) -> Tensor:
    longest = max(map(len, rows))
    return torch.tensor([[*row, *[pad] * (longest - len(row))] for row in rows], dtype=torch.long)


def _next_logits(engine: Engine, batch: Padded, beams: Sequence[_Beam], salt: Hashable) -> Tensor:
    logits = torch.empty(len(beams), batch.vocabulary, dtype=torch.float32, device=engine.device.torch)

    def keep(rows: Tensor, indices: Array, _: Array) -> None:
        logits[upload(indices, logits.device)] = rows.float()

    requests = []
    for idx, beam in enumerate(beams):
        row = idx * len(batch.rows) // len(beams)
        tokens, images = np.concatenate([batch.rows[row], np.array(beam.tokens, np.int32)]), batch.images[row]
        request = Request(
            tokens,
            max_new_tokens=1,
            cache_salt=salt,
            has_siblings=True,
            generated_from=len(batch.rows[row]),
            adapter=batch.adapters[row],
            images=images and PromptImages(tokens, {image.key: image for image, _ in images.placed}),
        )
        requests.append(request)
    job, any_tokens = Job(requests, on_logits=keep), logits.new_zeros(len(beams), dtype=torch.int32)
    with closing(engine.steps(job)) as steps:
        for _ in steps:
            engine.resume(job, any_tokens, 0)
    return logits


def _result(batch: Padded, settings: GenerateSettings, best: Sequence[_Beam], shown: dict[str, list[Tensor]]) -> Any:
    from transformers.generation import GenerateBeamDecoderOnlyOutput

    sequences = _ids(batch, best, settings.pad or (*settings.eos, 0)[0])  # transformers takes a pad of 0 for none.
    if not settings["return_dict_in_generate"]:
        return sequences
    return GenerateBeamDecoderOnlyOutput(
        sequences=sequences,
        sequences_scores=shown["scores"][0].new_tensor([beam.score for beam in best]) if "scores" in shown else None,
        beam_indices=_padded([beam.parents for beam in best], -1).int().to(sequences.device),
        **cache_field(GenerateBeamDecoderOnlyOutput, NoCache()),
        **{name: tuple(steps) for name, steps in shown.items()},
    )
