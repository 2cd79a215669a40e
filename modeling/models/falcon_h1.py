"""Falcon-H1: Mamba-2 beside attention in every layer, with the multipliers of maximal update parametrisation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modeling.attention import ForwardBatch
from modeling.errors import ModelingError
from modeling.layers import GatedMLP, Norm, RMSNorm, SelfAttention, renames
from modeling.layers.mamba2 import MAMBA2_RULES, GatedNorm, Mamba2Mixer, mamba2_spec
from modeling.models import llama


class Mixer(Mamba2Mixer):
    """z, x, B, C and dt each have a multiplier."""

    multipliers: Tensor

    def project(self, x: Tensor, norm: Norm | None) -> Tensor:
        return super().project(x, norm).mul_(self.multipliers)


class MLP(GatedMLP):
    def __init__(self, config: Any) -> None:
        super().__init__(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.gate_multiplier = config.mlp_multipliers[0]

    def forward(self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        gate, up = self.gate_up_proj.split(self.gate_up_proj(x, norm))
        return self.down_proj(F.silu(gate * self.gate_multiplier).mul_(up), residual=residual)


class Block(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        hidden, eps = config.hidden_size, config.rms_norm_eps
        norm = GatedNorm(eps, config.mamba_n_groups, not config.mamba_norm_before_gate)
        biases = config.mamba_conv_bias, config.mamba_proj_bias, bool(config.projectors_bias)
        self.input_layernorm = RMSNorm(hidden, eps)
        self.mamba = Mixer(hidden, mamba2_spec(config), norm if config.mamba_rms_norm else None, *biases)
        spec = llama.attention_spec(config, scale=llama.attention_spec(config).scale * config.key_multiplier)
        self.self_attn = SelfAttention(hidden, spec, config.attention_bias)
        self.pre_ff_layernorm, self.feed_forward = RMSNorm(hidden, eps), MLP(config)

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        config = self.config
        normed = self.input_layernorm(x)
        mixed = self.mamba(normed * config.ssm_in_multiplier, batch) * config.ssm_out_multiplier
        attended = self.self_attn(normed * config.attention_in_multiplier, batch)
        x = x + mixed.add_(attended, alpha=config.attention_out_multiplier)
        return x.add(self.feed_forward(x, self.pre_ff_layernorm), alpha=config.mlp_multipliers[1])


class Model(llama.Model):
    weight_rules = (*renames({"model": "", "final_layernorm": "norm"}), *MAMBA2_RULES)
    implemented = {"hidden_act": ("silu", "swish")}

    def __init__(self, config: Any) -> None:
        for key in ("embedding", "lm_head", "key", "attention_in", "attention_out", "ssm_in", "ssm_out"):
            if (value := getattr(config, f"{key}_multiplier")) is None or (key, value) == ("key", 0):
                raise ModelingError(f"{key}_multiplier cannot be {value}.")
        if (len(config.ssm_multipliers), len(config.mlp_multipliers)) != (5, 2):
            raise ModelingError("ssm_multipliers must hold 5 numbers, and mlp_multipliers 2.")
        super().__init__(config)

    def block(self, config: Any, index: int) -> nn.Module:
        return Block(config)

    def fill_buffers(self, device: torch.device, dtype: torch.dtype) -> None:
        for mixer in (module for module in self.modules() if isinstance(module, Mixer)):
            spec = mixer.ssm.spec
            widths = torch.tensor([spec.widths[0], *spec.widths, spec.heads])
            mixer.multipliers = torch.tensor(self.config.ssm_multipliers).repeat_interleave(widths).to(device)

    def embed(self, input_ids: Tensor) -> Tensor:
        return self.embed_tokens(input_ids) * self.config.embedding_multiplier

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden).mul_(self.config.lm_head_multiplier)
