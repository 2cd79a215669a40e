"""Nemotron-H and Nemotron 3: each layer is one mixer: Mamba-2, attention without positions, an MLP or experts."""

from typing import Any

from torch import Tensor, nn

from modeling.attention import ForwardBatch
from modeling.attention.specs.mamba2 import Mamba2Spec
from modeling.errors import ModelingError
from modeling.layers import MLP, Linear, Norm, Rename, RMSNorm, SelfAttention, donate, renames
from modeling.layers.deepseek_moe import aux_loss_free_router
from modeling.layers.experts import Experts, MixtureOfExperts, Routes
from modeling.layers.mamba2 import MAMBA2_RULES, GatedNorm, Mamba2Mixer, dt_limit
from modeling.models import llama


class MoE(MixtureOfExperts):
    """Experts with no gate. With `moe_latent_size`, the routed ones work on a latent."""

    def __init__(self, config: Any) -> None:
        hidden, latent, function = config.hidden_size, config.moe_latent_size, config.mlp_hidden_act
        if latent and config.mlp_bias:
            raise ModelingError("mlp_bias is not implemented together with moe_latent_size.")
        super().__init__(
            aux_loss_free_router(config),
            Experts(config.n_routed_experts, latent or hidden, config.moe_intermediate_size, function, gated=False),
            MLP(hidden, config.moe_shared_expert_intermediate_size, function, config.mlp_bias),
        )
        self.fc1_latent_proj = Linear(hidden, latent) if latent else None
        self.fc2_latent_proj = Linear(latent, hidden) if latent else None

    def routed(self, x: Tensor, routes: Routes, residual: Tensor | None) -> Tensor:
        if not (self.fc1_latent_proj and self.fc2_latent_proj):
            return self.experts(x, routes, residual)
        assert residual is not None  # The shared expert's output.
        return self.fc2_latent_proj(self.experts(self.fc1_latent_proj(x), routes), residual=donate(residual))


class SequenceBlock(nn.Module):
    def __init__(self, norm: nn.Module, mixer: nn.Module) -> None:
        super().__init__()
        self.norm, self.mixer = norm, mixer

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return self.mixer(x, batch, norm=self.norm, residual=donate(x))


class FeedForwardBlock(SequenceBlock):
    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return self.mixer(x, norm=self.norm, residual=donate(x))


class Model(llama.Model):
    weight_rules = (
        *renames({"backbone": "", "model": "", "embeddings": "embed_tokens", "norm_f": "norm"}),
        Rename(r"\.experts\.up_proj$", ".experts.gate_up_proj"),
        *MAMBA2_RULES,
    )
    implemented = {"mamba_hidden_act": ("silu", "swish"), "attention_bias": (False,), "sliding_window": ()}

    def block(self, config: Any, index: int) -> nn.Module:
        return self.block_of_kind(config, config.layer_types[index])

    def block_of_kind(self, config: Any, kind: str) -> nn.Module:
        norm, hidden = self.new_norm(config), config.hidden_size
        if kind == "mlp":
            return FeedForwardBlock(norm, MLP(hidden, config.intermediate_size, config.mlp_hidden_act, config.mlp_bias))
        if kind == "moe":
            return FeedForwardBlock(norm, MoE(config))
        if kind == "full_attention":
            return SequenceBlock(norm, SelfAttention(hidden, llama.attention_spec(config, rotary=None)))
        sizes = (config.mamba_num_heads, config.mamba_head_dim, config.n_groups, config.ssm_state_size)
        spec = Mamba2Spec(*sizes, config.conv_kernel, dt_limit(config))
        gated = GatedNorm(config.layer_norm_epsilon, spec.groups)
        return SequenceBlock(norm, Mamba2Mixer(hidden, spec, gated, config.use_conv_bias, config.use_bias))

    def new_norm(self, config: Any) -> Norm:
        return RMSNorm(config.hidden_size, config.layer_norm_epsilon)
