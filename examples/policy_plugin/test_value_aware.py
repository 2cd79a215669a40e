import modeling

CONFIG = {"model_type": "llama", "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def test_a_request_runs_longer_than_the_cache() -> None:
    options = {"policy": "value_aware", "budget": 48}
    lm = modeling.from_config(CONFIG, attention="eviction", attention_options=options, max_cache_tokens=128)
    assert lm.complete([[5] * 200], max_new_tokens=100, ignore_eos=True)[0].output_tokens == 100
