"""The causal types of transformers 5.17 whose usual config the probes refuse. For display: loading always probes."""

_BY_REASON = {
    "it does not call the attention interface": (
        "big_bird bloom codegen cpmant falcon gpt_neo gpt_neox_japanese gptj megatron-bert mpt mvp openai-gpt "
        "prophetnet reformer rembert roformer trocr xglm xlm xlnet"
    ),
    "it keeps a recurrent or compressed state": (
        "falcon_mamba jamba mamba olmo_hybrid qwen4_exp qwen4_exp_text recurrent_gemma rwkv xlstm zamba zamba2 zaya"
    ),
    "it mixes tokens outside attention, or counts positions by itself": (
        "bart bigbird_pegasus blenderbot blenderbot-small camembert data2vec-text marian mbart minimax pegasus plbart "
        "roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl xmod"
    ),
    "it reads or builds its own mask, or its attention takes more than ours": (
        "axk2 blt doge git hy_v4 inkling_text minimax_m3_vl_text moshi"
    ),
    "it has an encoder, or drafts for another model": (
        "gemma4_assistant gemma4_unified_assistant musicgen musicgen_melody"
    ),
    "its vision tower needs timm; gemma3n_text runs": "gemma3n",
}
REFUSED = {name: reason for reason, names in _BY_REASON.items() for name in names.split()}
