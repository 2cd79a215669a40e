import torch
from modeling_numpy.kernels.norm import normalise

import modeling

CONFIG = {"model_type": "qwen3", "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def test_its_kernel_gives_the_logits_of_the_cpu() -> None:
    on_numpy, on_cpu = (modeling.from_config(CONFIG, device=device) for device in ("numpy", "cpu"))
    assert on_numpy.model.norm.normalise is normalise
    ids = torch.arange(40)[None]
    torch.testing.assert_close(on_numpy(ids).logits, on_cpu(ids).logits)
