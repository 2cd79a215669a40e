"""The causal depthwise convolution of recurrent layers, over padded requests."""

from torch import Tensor


def causal_conv1d(inputs: Tensor, conv_weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inputs [N, conv_kernel - 1 + L, C] (float32) start with the history; conv_weight [C, conv_kernel]."""
    conv_kernel = conv_weight.shape[1]
    length = inputs.shape[1] - conv_kernel + 1
    out = inputs[:, :length] * conv_weight[:, 0].float()
    for tap in range(1, conv_kernel):
        out.addcmul_(inputs[:, tap : tap + length], conv_weight[:, tap].float())
    return out if bias is None else out.add_(bias)
