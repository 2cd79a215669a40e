"""Oracles for the rounding of activations, and a comparison of models that round.

Where a value lies within float32's error of a tie, two correct programs round it differently, and all that follows in
that sequence then differs by a whole step. So models are compared on many short sequences, most of which must agree.
"""

import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from tests.support.agreement import FLOAT32_BOUND
from tests.support.quantised import FP8, PROJECTIONS, configure, quantise, save
from tests.support.tiny import tokens

PROMPTS = [tokens(4, seed) for seed in range(20)]


def by_compressed_tensors(x, scale=None, zero=None, global_scale=None, **arguments):
    """x [tokens, channels] after the producer's own rounding of a layer's inputs. No `scale` means a dynamic one."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationArgs, fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    arguments = QuantizationArgs(**{"type": "float", "dynamic": scale is None} | arguments)
    filled = F.pad(x.float().cpu(), (0, -x.shape[1] % (arguments.group_size or 1)))[None]
    scale, zero, global_scale = (None if n is None else torch.tensor([float(n)]) for n in (scale, zero, global_scale))
    if scale is None:
        scale, zero = compute_dynamic_scales_and_zp(filled, arguments, None, global_scale)
    return fake_quantize(filled, scale, zero, arguments, global_scale=global_scale)[0, :, : x.shape[1]]


def by_transformers(x, group=None, scale_fmt="float"):
    """x [tokens, channels] after transformers' FP8 quantiser, with a scale for each `group` channels of a token."""
    group = group or x.shape[1]
    config = SimpleNamespace(weight_block_size=(1, group), scale_fmt=scale_fmt)
    filled = F.pad(x.float().cpu(), (0, -x.shape[1] % group))
    qweight, scales = (
        Fp8Quantize(SimpleNamespace(quantization_config=config))._quantize_one("x.weight", filled).values()
    )
    return (qweight.float() * scales.float().repeat_interleave(group, 1))[:, : x.shape[1]]


class RoundedInputs(TorchFunctionMode):
    """Within it, a product rounds its inputs. `roundings` has pairs of a weight and a function of [tokens, channels].

    A weight is known by its values, since transformers renames and stacks what it loads.
    """

    def __init__(self, roundings):
        super().__init__()
        self._roundings = {tuple(weight[0].tolist()): function for weight, function in roundings}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (F.linear, torch.bmm):
            x, weight = args[0], args[1] if function is F.linear else args[1][0].T
            if rounding := self._roundings.get(tuple(weight[0].tolist())):
                args = (rounding(x.flatten(0, -2)).view(x.shape), *args[1:])
        return function(*args, **kwargs or {})


def with_static_scales(folder, weights):
    """Gives each quantised weight an input scale, which differs between layers, experts and q, k and v."""
    generator, scales = torch.Generator().manual_seed(0), {}
    for name in weights:
        shared = re.sub(r"w[13]\.weight$|(gate|up)_proj\.weight$", "", name)
        scales[name] = scales.setdefault(shared, 0.01 + 0.02 * torch.rand((), generator=generator))
    stored = {name.removesuffix("weight") + "activation_scale": scales[name] for name in weights}
    save(folder, load_file(folder / "model.safetensors") | stored)
    configure(folder, quantization_config=FP8 | {"activation_scheme": "static"})
    return {name: partial(by_compressed_tensors, scale=scales[name]) for name in weights}


def rounded_oracle(tiny, form, folder, pattern=PROJECTIONS):
    """The folder of `tiny` in the format `form`, and a function from ids to the logits that it should give."""
    folder, plain = quantise(tiny, "fp8-block" if form == "fp8-static" else form, folder, pattern)
    weights = {name: w for name, w in load_file(plain.folder / "model.safetensors").items() if re.search(pattern, name)}
    if form == "fp8-static":
        functions = with_static_scales(folder, weights)
    else:
        arguments = {"fp8-block": (48,), "fp8-tensor": (), "fp8-channel": (), "deepseek-v4": (32, "ue8m0")}[form]
        functions = dict.fromkeys(weights, lambda x: by_transformers(x, *arguments))
    plain.oracle.set_experts_implementation("eager")
    mode = RoundedInputs((weights[name], function) for name, function in functions.items())

    def logits(ids):
        with mode:
            return plain.logits(ids)

    return folder, logits


def assert_most_agree(found, exact):
    errors = [float((row.float().cpu() - oracle).abs().max()) for row, oracle in zip(found, exact, strict=True)]
    assert sum(error <= FLOAT32_BOUND for error in errors) >= 0.75 * len(errors), errors


@torch.no_grad()
def assert_rounds_like(lm, oracle_logits, prompts=PROMPTS):
    """Prompts alone and in one step, and decoding alone and together, against a function from ids to logits."""
    exact = [oracle_logits(prompt) for prompt in prompts]
    assert_most_agree(lm(torch.tensor(prompts)).logits, exact)
    options = {"max_new_tokens": 3, "logprobs": True, "ignore_eos": True}
    for outputs in (lm.complete(prompts, **options), [lm.complete([p], **options)[0] for p in prompts]):
        rows = [oracle_logits(prompt + out.token_ids)[-4:-1] for prompt, out in zip(prompts, outputs, strict=True)]
        exact = [row.log_softmax(-1)[range(3), out.token_ids] for row, out in zip(rows, outputs, strict=True)]
        assert_most_agree([torch.tensor(out.logprobs) for out in outputs], exact)
