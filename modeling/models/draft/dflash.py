"""DFlash: Qwen3 layers that fill a block of mask tokens in one pass, given the target's features as context.

DSpark adds a Markov head, through which each draft sees the one before it, and a confidence head. DFlash2 adds
convolutions over the block, and a selector that walks each position's top candidates. R requests, K drafts.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modeling.attention import ForwardBatch
from modeling.attention.specs.block import BlockAttention, BlockSpec
from modeling.layers import Drop, Embedding, GatedMLP, Linear, Norm, Rename, RMSNorm, donate, parameter, renames
from modeling.layers.draft_head import BlockHead, Pick, Round
from modeling.layers.elementwise import SoftCap
from modeling.layers.weights import buffer
from modeling.models import llama


def rms_norm(config: Any, size: int | None = None) -> RMSNorm:
    return RMSNorm(size or config.hidden_size, config.rms_norm_eps)


class Attention(nn.Module):
    """Context and block share the projections of keys and values."""

    def __init__(self, config: Any, spec: BlockSpec, kv_names: Sequence[str] = ("k_proj", "v_proj")) -> None:
        super().__init__()
        hidden, bias, size = config.hidden_size, config.attention_bias, spec.dense.head_dim
        self.q_proj = Linear(hidden, (spec.dense.heads, size), "column", bias)
        self.kv_proj = Linear(hidden, dict.fromkeys(kv_names, (spec.dense.kv_heads, size)), "column", bias)
        self.q_norm, self.k_norm = rms_norm(config, size), rms_norm(config, size)
        self.attention = BlockAttention(spec)
        self.o_proj = Linear((spec.dense.heads, size), hidden, "row", bias)

    def heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self.attention.spec.dense.head_dim))

    def keys_and_values(self, x: Tensor, norm: Norm | None = None) -> tuple[Tensor, Tensor]:
        k, v = self.kv_proj.split(self.kv_proj(x, norm))
        return self.k_norm(self.heads(k)), self.heads(v)

    def forward(
        self, x: Tensor, batch: ForwardBatch, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        q = self.q_norm(self.heads(self.q_proj(x, norm)))
        return self.o_proj(self.attention(q, *self.keys_and_values(x, norm), batch), residual=residual)


class DynamicConvolution(nn.Module):
    """A causal convolution within the block on each side of a sublayer. Each row adds to the kernels from its input."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden, taps = config.hidden_size, config.conv_kernel_size
        self.block_size, self.groups = config.block_size, hidden // config.conv_group_size
        self.base_kernel = parameter(2, taps, hidden)
        self.kernel_projection = Linear(hidden, 2 * taps * self.groups)

    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        base = self.base_kernel.unflatten(-1, (self.groups, -1))
        kernels = (base + self.kernel_projection(x).view(len(x), *base.shape[:-1], 1)).flatten(-2)
        before, after = kernels.unflatten(0, (-1, self.block_size)).unbind(2)
        return self.convolve(sublayer(self.convolve(x, before)), after)

    def convolve(self, x: Tensor, kernels: Tensor) -> Tensor:
        """`kernels` are [R, block, taps, hidden]."""
        blocks = x.unflatten(0, (-1, self.block_size))
        y = blocks * kernels[:, :, 0]
        for tap in range(1, kernels.shape[2]):
            y[:, tap:].addcmul_(blocks[:, :-tap], kernels[:, tap:, tap])
        return y.flatten(0, 1)


class ConvolvedBlock(llama.Block):
    def __init__(self, config: Any, self_attn: nn.Module, mlp: nn.Module) -> None:
        super().__init__(self_attn, mlp, lambda: rms_norm(config))
        self.attention_conv, self.mlp_conv = DynamicConvolution(config), DynamicConvolution(config)

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        x = x + self.attention_conv(self.input_layernorm(x), lambda u: self.self_attn(u, batch))
        return x + self.mlp_conv(self.post_attention_layernorm(x), self.mlp)


class MarkovHead(nn.Module):
    """A low-rank bias on a draft's logits from the token before it. It may be gated, or recurrent."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden, rank, kind = config.hidden_size, config.markov_rank, config.markov_head_type
        self.markov_w1, self.markov_w2 = Embedding(config.vocab_size, rank), Linear(rank, config.draft_vocab_size)
        self.gate_proj = Linear(hidden + rank, rank, bias=True) if kind == "gated" else None
        self.joint_proj = Linear(2 * rank + hidden, 3 * rank, bias=True) if kind == "rnn" else None

    def forward(self, y: Tensor, logits: Tensor, anchors: Tensor, pick: Pick) -> Tensor:
        tokens, state = [anchors], y.new_zeros(len(anchors), self.markov_w1.weight.shape[1]) if self.joint_proj else y
        for k in range(len(y)):
            e = self.markov_w1(tokens[k])
            if self.gate_proj:
                e = e * self.gate_proj(torch.cat([y[k], e], -1)).sigmoid()
            elif self.joint_proj:
                gate, candidate, output = self.joint_proj(torch.cat([state, e, y[k]], -1)).chunk(3, -1)
                state, e = torch.lerp(candidate.tanh(), state, gate.sigmoid()), output.tanh()
            tokens.append(pick(self.markov_w2(e, residual=donate(logits[k])), k))
        return torch.stack(tokens[1:])


class CandidateSelector(nn.Module):
    """Scores each position's top candidates again, by how well they follow the token before them."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.top_k, rank = config.selector_top_k, config.selector_rank
        self.predecessor_codebook = parameter(config.vocab_size, rank)
        self.successor_codebook = parameter(config.vocab_size, rank)
        self.hidden_projection = Linear(config.hidden_size, rank)

    def forward(self, y: Tensor, logits: Tensor, anchors: Tensor, pick: Pick) -> Tensor:
        unary, candidates = logits.topk(self.top_k)
        projected = self.hidden_projection(y.flatten(0, 1)).unflatten(0, y.shape[:2])
        successors = F.embedding(candidates, self.successor_codebook) * projected[:, :, None]
        tokens, scores = [anchors], torch.full_like(logits, -torch.inf)
        for k in range(len(y)):
            predecessors = F.embedding(tokens[k], self.predecessor_codebook)
            rescored = torch.baddbmm(unary[k, :, :, None], successors[k], predecessors[:, :, None])
            tokens.append(pick(scores[k].scatter_(1, candidates[k], rescored[:, :, 0]), k))
        return torch.stack(tokens[1:])


class Model(BlockHead):
    description = "a block drafter"
    weight_rules = (
        Rename(r"^model\.", ""),
        Drop(r"^(t2d$|verifier_)"),
        *renames({"midlayer": "layers.0", "encoder": "", "output_norm_enc": "hidden_norm"}),
        *renames({"confidence_head.proj": "confidence_head"}),
    )

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        hidden = config.hidden_size
        self.aux_layer_ids, self.block_size = tuple(config.aux_layer_ids), config.block_size
        self.first_draft_row = 0 if config.sample_from_anchor else 1
        self.max_drafts, self.has_confidence = self.block_size - self.first_draft_row, config.enable_confidence_head
        if config.has_embedding:
            self.embed_tokens = Embedding(config.vocab_size, hidden)
        self.fc = Linear((len(self.aux_layer_ids) + config.reads_final_state) * config.target_hidden_size, hidden)
        self.hidden_norm = rms_norm(config)
        self.layers = nn.ModuleList(self.block(config, index) for index in range(config.num_hidden_layers))
        self.norm, self.soft_cap = rms_norm(config), SoftCap(config.final_logit_softcapping)
        if config.has_head:
            self.add_module("lm_head", Linear(hidden, config.draft_vocab_size))
        self.d2t = buffer(config.draft_vocab_size, dtype=torch.int32) if config.has_vocabulary_map else None
        self.markov_head = MarkovHead(config) if config.markov_rank else None
        self.candidate_selector = CandidateSelector(config) if config.selector_rank else None
        if self.has_confidence:
            self.confidence_head = Linear(
                hidden + config.markov_rank * config.confidence_head_with_markov, 1, bias=True
            )

    def block(self, config: Any, index: int) -> nn.Module:
        window, causal, anchored = config.block_masks[index]
        dense = llama.attention_spec(config, adjacent=not config.is_neox_style, window=window)
        attention = Attention(config, BlockSpec(dense, config.block_size, causal, anchored))
        mlp = GatedMLP(config.hidden_size, config.intermediate_size, config.hidden_act)
        if config.conv_kernel_size:
            return ConvolvedBlock(config, attention, mlp)
        return llama.Block(attention, mlp, lambda: rms_norm(config))

    def features(self, aux_hidden_states: Sequence[Tensor], hidden: Tensor) -> Tensor:
        taps = [*aux_hidden_states, hidden] if self.config.reads_final_state else list(aux_hidden_states)
        return self.fc(torch.cat(taps, -1))

    def store_context(self, features: Tensor, batch: ForwardBatch) -> None:
        context = self.hidden_norm(features)
        for attention in (module for module in self.layers.modules() if isinstance(module, Attention)):
            attention.attention.store(*attention.keys_and_values(context), batch)

    def embed(self, input_ids: Tensor) -> Tensor:
        x, scale = self.embed_tokens.lookup(input_ids), self.config.input_embedding_scale
        return x if scale == 1 else x * scale

    def logits(self, hidden: Tensor) -> Tensor:
        logits, scale = self.lm_head(hidden), self.config.output_multiplier
        return self.soft_cap(logits if scale == 1 else logits * scale)

    def draft(self, anchors: Tensor, batch: ForwardBatch, count: int, pick: Pick) -> Round:
        ids = F.pad(anchors[:, None], (0, self.block_size - 1), value=self.config.mask_token_id)
        x = self.embed(ids.flatten())
        for layer in self.layers:
            x = layer(x, batch)
        rows = x.unflatten(0, ids.shape).narrow(1, self.first_draft_row, count)
        y = self.norm(rows.transpose(0, 1).flatten(0, 1))
        logits, shape = self.logits(y), (count, len(anchors))
        if walk := self.markov_head or self.candidate_selector:
            tokens = walk(y.unflatten(0, shape), logits.unflatten(0, shape), anchors, pick)
        else:
            tokens = pick(logits, 0).view(shape)
        if not self.has_confidence:
            return Round(tokens)
        if self.markov_head and self.config.confidence_head_with_markov:
            y = torch.cat([y, self.markov_head.markov_w1(torch.cat([anchors, tokens[:-1].flatten()]))], -1)
        return Round(tokens, self.confidence_head(y).float().sigmoid().view(shape))
