"""Qwen Sparse Attention (QSA): gated attention over the groups of tokens that an indexer selects."""

from torch import Tensor, nn

from modeling.attention import AttentionInputs, ForwardBatch, StatefulLayer
from modeling.attention.specs.qsa import QSAInputs, QSASpec
from modeling.kernels.reference.gate import sigmoid_gate
from modeling.kernels.reference.index_keys import IndexInputs
from modeling.layers.dispatch import KernelOp
from modeling.layers.linear import Linear, Size, Whole
from modeling.layers.norm import Norm, RMSNorm


class QSA(nn.Module):
    """Each head of q_proj is [q | gate], and the indexer's projection is [its queries | its key]."""

    sigmoid_gate = KernelOp(sigmoid_gate)

    def __init__(self, hidden: int, spec: QSASpec, eps: float, bias: bool = False) -> None:
        super().__init__()
        dense, indexer = spec.dense, spec.indexer
        size = dense.head_dim
        segments: dict[str, Size] = {"q_proj": (dense.heads, 2 * size)}
        segments |= dict.fromkeys(("k_proj", "v_proj"), (dense.kv_heads, size))
        index_width = (indexer.heads + 1) * indexer.size
        norms = {name: RMSNorm(indexer.size, eps, offset=1.0) for name in ("q_layernorm", "k_layernorm")}
        self.indexer = nn.ModuleDict(norms)
        if bias:  # The indexer has none, so it cannot share their product.
            self.indexer["index_qk_proj"] = Linear(hidden, index_width)
        else:
            segments["indexer.index_qk_proj"] = Whole(index_width)
        self.qkv_proj = Linear(hidden, segments, "column", bias)
        self.q_norm, self.k_norm = (RMSNorm(size, eps, offset=1.0) for _ in "qk")
        self.attention = StatefulLayer(spec)
        self.o_proj = Linear((dense.heads, size), hidden, "row", bias)

    def forward(
        self, x: Tensor, batch: ForwardBatch, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        spec, indexer = self.attention.spec, self.indexer
        q, k, v, *packed = self.qkv_proj.split(self.qkv_proj(x, norm))
        index = (packed[0] if packed else indexer["index_qk_proj"](x, norm)).unflatten(1, (-1, spec.indexer.size))
        q, gate = q.unflatten(1, (spec.dense.heads, 2, -1)).unbind(2)
        k, v = (heads.unflatten(1, (spec.dense.kv_heads, -1)) for heads in (k, v))
        norms = (indexer[name].operands() for name in ("q_layernorm", "k_layernorm"))  # type: ignore[operator]
        inputs = QSAInputs(
            AttentionInputs(self.q_norm(q), self.k_norm(k), v), IndexInputs(index[:, :-1], index[:, -1], *norms)
        )
        return self.o_proj(self.sigmoid_gate(self.attention.run(inputs, batch), gate).flatten(1), residual=residual)
