"""Command-R and Aya: one LayerNorm feeds attention and the MLP side by side."""

from typing import Any

from torch import Tensor, nn

from modeling.layers import LayerNorm, NormedAttention, SelfAttention
from modeling.layers.blocks import ParallelBlock
from modeling.models import llama


class Model(llama.Model):
    block_class = ParallelBlock

    def new_norm(self, config: Any) -> nn.Module:
        return LayerNorm(config.hidden_size, config.layer_norm_eps, bias=False)

    def attention(self, config: Any, index: int) -> nn.Module:
        spec = llama.attention_spec(config, adjacent=True)
        if not config.use_qk_norm:
            return SelfAttention(config.hidden_size, spec, config.attention_bias)
        q_norm = LayerNorm((spec.heads, spec.head_dim), config.layer_norm_eps, bias=False)
        k_norm = LayerNorm((spec.kv_heads, spec.head_dim), config.layer_norm_eps, bias=False)
        return NormedAttention(config.hidden_size, spec, q_norm, k_norm, config.attention_bias)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden).mul_(self.config.logit_scale)


class Cohere2Model(Model):
    """Command R7B and Command A: Command-R, in which only the sliding-window layers have RoPE."""

    implemented = {
        "order_of_interleaved_layers": ("local_attn_first",),
        "position_embedding_type": ("rope_gptj",),
        "rotary_pct": (1,),
        "use_gated_activation": (True,),
        "use_parallel_block": (True,),
        "use_qk_norm": (False,),
    }

    def attention(self, config: Any, index: int) -> nn.Module:
        if (window := llama.window(config, index)) is None:
            spec = llama.attention_spec(config, rotary=None)
        else:
            spec = llama.attention_spec(config, adjacent=True, window=window)
        return SelfAttention(config.hidden_size, spec, config.attention_bias)
