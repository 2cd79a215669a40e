import torch

import modeling

CONFIG = {"model_type": "llama", "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2}
PAGES_OF_8 = {"device": "cpu", "attention": "flat_paged", "attention_options": {"page_size": 8}, "chunk_tokens": 16}


def test_it_gives_the_logits_of_the_built_in_pool() -> None:
    head_major, paged = (modeling.from_config(CONFIG, kv_pool=pool, **PAGES_OF_8) for pool in ("head_major", "paged"))
    assert head_major.model.layers[0].self_attn.attention.state["keys"].transpose(1, 2).is_contiguous()
    ids = torch.arange(40)[None]
    torch.testing.assert_close(head_major(ids).logits, paged(ids).logits)
