"""Finds the channels that dominate each head's scores, for the `double_sparsity` backend."""

import os
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from tqdm import tqdm

from modeling import checks
from modeling.api.load import from_pretrained
from modeling.attention import AttentionSpec, ForwardBatch, LayerState, Spec
from modeling.attention.backends.double_sparsity.channels import TYPES, VERSION, VERSION_KEY, key
from modeling.attention.backends.reference import TorchBackend
from modeling.errors import ModelingError
from modeling.options.loading import LoadOptions

BLOCKS_A_CALL = 8


class _Recorder(TorchBackend):
    """Sums, for each layer, head and channel: |q| and |k| before they are rotated, and each token's |q * k| after."""

    precise = False

    def __init__(self) -> None:
        super().__init__()
        self.sums: dict[str, Tensor] = {}

    def plan(self, spec: Spec, batch: ForwardBatch, into: Any = None) -> Any:
        return super().plan(spec, batch), batch.positions

    def run(self, spec: Spec, inputs: Any, state: LayerState, plan: Any) -> Tensor:
        if isinstance(spec, AttentionSpec):
            q, k = inputs.q.float(), inputs.k.float()
            turned_q, turned_k = (spec.rotary.apply(x, plan[1]) if spec.rotary else x for x in (q, k))
            products = turned_q * turned_k.repeat_interleave(spec.heads // spec.kv_heads, 1)
            for kind, values in zip(TYPES, (q, k, products), strict=True):
                name = key(state.layer, kind)
                self.sums[name] = self.sums.get(name, 0) + values.abs().sum(0)
        return super().run(spec, inputs, state, plan[0])


def calibrate(
    model: str | os.PathLike[str], texts: Sequence[str], block: int = 512, blocks: int = 256, **options: Any
) -> dict[str, Any]:
    """The content of a channel file, from the first `blocks` pieces of `block` tokens of the joined texts."""
    checks.integer("block", block, least=1)
    checks.integer("blocks", blocks, least=1)
    if not (text := "\n\n".join(texts)).strip():
        raise ModelingError("The text to calibrate on is empty.")
    if options.keys() & {"attention", "attention_options"}:
        raise ModelingError("Calibration runs its own exact backend, so attention and its options cannot be chosen.")
    for name in LoadOptions(**options).parallel:
        raise ModelingError(f"Calibration runs in one process, so {name} cannot be chosen.")
    recorder = _Recorder()
    with from_pretrained(
        model, **{"max_cache_tokens": 8 * block, **options}, attention=recorder, prefix_cache=False
    ) as lm:
        if not any(
            spec.as_dense() if options.get("kv_pool") == "mha" else spec.kind == "dense" for spec in lm.model.specs
        ):
            raise ModelingError(f"{model} has no dense attention layers, so double_sparsity does not apply to it.")
        if lm.tokenizer is None:
            raise ModelingError(f"{model} has no tokenizer, so it cannot be calibrated on text.")
        # No token is longer than this, so the rest of a huge text need not be tokenised.
        ids = lm.tokenizer(text[: 64 * block * blocks], verbose=False).input_ids[: block * blocks]
        pieces = [ids[first : first + block] for first in range(0, len(ids), block)]
        recorder.sums.clear()
        for first in tqdm(range(0, len(pieces), BLOCKS_A_CALL), "calibrating", unit="batch", disable=None, leave=False):
            lm.embed(pieces[first : first + BLOCKS_A_CALL])
    orders = {name: sums.argsort(dim=1, descending=True, stable=True).tolist() for name, sums in recorder.sums.items()}
    return {VERSION_KEY: VERSION, **orders}
