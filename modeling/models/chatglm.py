"""ChatGLM2, ChatGLM3 and GLM-4-9b-chat: Llama with RoPE pairs that are neighbours, in half of each head."""

from typing import Any

from torch import Tensor, nn

from modeling.attention import AttentionSpec, ForwardBatch
from modeling.errors import ModelingError
from modeling.layers import GatedMLP, LayerNorm, Regroup, RMSNorm, SelfAttention, renames, rotary_from_config
from modeling.models import llama


def is_chatglm2(config: Any) -> bool:
    """The loader tells it from the folder's tokenizer code. Where that is missing, only the name is left."""
    return bool(getattr(config, "is_chatglm2", "chatglm2" in config.name_or_path.lower()))


class PostNormBlock(llama.Block):
    """Each residual is taken from the norm's output."""

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        x = self.input_layernorm(x)
        x = self.post_attention_layernorm(x + self.self_attn(x, batch))
        return x + self.mlp(x)


class Model(llama.Model):
    weight_rules = (
        *renames({"transformer": "", "encoder": "", "embedding.word_embeddings": "embed_tokens"}),
        *renames({"final_layernorm": "norm", "output_layer": "lm_head"}),
        *renames({"self_attention": "self_attn", "query_key_value": "qkv_proj", "dense": "o_proj"}),
        *renames({"dense_h_to_4h": "gate_up_proj", "dense_4h_to_h": "down_proj"}),
        Regroup(r"\.qkv_proj\.", lambda config: None if config.multi_query_attention else [config.kv_channels] * 3),
    )
    config_defaults = {
        "kv_channels": 128,
        "seq_length": 2048,
        "layernorm_epsilon": 1e-5,
        "rmsnorm": True,
        "post_layer_norm": True,
        "apply_residual_connection_post_layernorm": False,
        "add_bias_linear": False,
        "add_qkv_bias": False,
        "multi_query_attention": False,
        "multi_query_group_num": 1,
        "rope_ratio": 1,
        "tie_word_embeddings": False,
    }
    config_aliases = {
        "num_hidden_layers": "num_layers",
        "vocab_size": "padded_vocab_size",
        "max_position_embeddings": "seq_length",
    }
    implemented = {
        "quantization_bit": (0,),
        "pre_seq_len": (),
        "position_encoding_2d": (),
        "fp32_residual_connection": (False,),
        "rope_parameters": (llama.DEFAULT_ROPE_PARAMETERS,),
    }

    def block(self, config: Any, index: int) -> nn.Module:
        kind = PostNormBlock if config.apply_residual_connection_post_layernorm else llama.Block
        return kind(self.attention(config, index), self.feed_forward(config, index), lambda: self.new_norm(config))

    def new_norm(self, config: Any) -> nn.Module:
        return (RMSNorm if config.rmsnorm else LayerNorm)(config.hidden_size, config.layernorm_epsilon)

    def final_norm(self, config: Any) -> nn.Module:
        return self.new_norm(config) if config.post_layer_norm else nn.Identity()

    def attention(self, config: Any, index: int) -> nn.Module:
        if config.rope_ratio != 1 and is_chatglm2(config):
            raise ModelingError("rope_ratio is not implemented for ChatGLM2, where it has another meaning.")
        heads, head_dim, bias = config.num_attention_heads, config.kv_channels, config.add_bias_linear
        kv_heads = config.multi_query_group_num if config.multi_query_attention else heads
        rotary = rotary_from_config(config, head_dim // 2, {"rope_theta": 10000 * config.rope_ratio}, adjacent=True)
        spec = AttentionSpec(heads, kv_heads, head_dim, rotary=rotary)
        return SelfAttention(config.hidden_size, spec, bias or config.add_qkv_bias, output_bias=bias)

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        return GatedMLP(config.hidden_size, config.ffn_hidden_size, bias=config.add_bias_linear)
