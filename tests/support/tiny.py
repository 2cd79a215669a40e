"""Tiny random checkpoints, made and judged by transformers."""

import copy
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

LLAMA = {
    "model_type": "llama",
    "vocab_size": 260,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GPT2 = {"model_type": "gpt2", "vocab_size": 260, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 128}
GPT2 |= {"bos_token_id": 1, "eos_token_id": 2}


@dataclass
class Tiny:
    folder: Path
    oracle: torch.nn.Module

    @torch.no_grad()
    def logits(self, ids, dtype=torch.float32, device="cpu"):
        """[tokens, vocabulary] in float32, from one unpadded pass in `dtype`."""
        model = self.oracle if dtype == torch.float32 else load_oracle(self.folder, dtype, self.oracle.config)
        model = model if device == "cpu" or dtype == torch.float32 else model.to(device)
        return model(torch.tensor([list(ids)], device=model.device), use_cache=False).logits[0].float().cpu()

    def logprobs(self, context, continuation, dtype=torch.float32, device="cpu"):
        rows = self.logits([*context, *continuation], dtype, device)[len(context) - 1 : -1].log_softmax(-1)
        return rows.gather(1, torch.tensor(list(continuation))[:, None])[:, 0]

    def greedy(self, prompt, count):
        ids = list(prompt)
        for _ in range(count):
            ids.append(int(self.logits(ids)[-1].argmax()))
        return ids[len(prompt) :]


def auto_class(config):
    return (
        AutoModelForImageTextToText
        if config.model_type in ("glm5_next", "muse_glimmer", "qwen2_vl")
        else AutoModelForCausalLM
    )


def load_oracle(folder, dtype=torch.float32, config=None):
    options = {} if config is None else {"config": copy.deepcopy(config)}
    auto = auto_class(config or AutoConfig.from_pretrained(folder))
    model = auto.from_pretrained(folder, dtype=dtype, attn_implementation="eager", **options)
    return as_trained(model).eval()


def as_trained(model):
    """Mends what transformers 5.27 mends in Mamba-2 layers: one norm for all groups, and a floor on the time step."""
    if model.config.model_type in ("bamba", "granitemoehybrid", "mamba2", "nemotron_h"):
        from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

        for mixer in (module for module in model.modules() if hasattr(module, "A_log")):
            mixer.time_step_limit = model.config.time_step_limit
            if not hasattr(norm := mixer.norm, "group_size"):
                norm.__class__, norm.group_size = Zamba2RMSNormGated, len(norm.weight) // mixer.n_groups
    return model


@torch.no_grad()
def randomise(model, seed):
    """Weights large enough for attention to be far from uniform, and norms and biases that are not neutral."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.copy_(parameter + 0.2 * noise if parameter.dim() == 1 else 0.2 * noise)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.copy_(0.2 * torch.randn(buffer.shape, generator=generator))
        elif name.endswith("layer_scalar"):
            buffer.uniform_(0.7, 1.3, generator=generator)


def require_type(model_type):
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {model_type}")


def save_tiny(folder, config, seed=0, **save_options):
    require_type(config["model_type"])
    torch.manual_seed(seed)
    parsed = AutoConfig.for_model(**copy.deepcopy(config))
    model = auto_class(parsed).from_config(parsed, attn_implementation="eager")
    randomise(model, seed)
    model.save_pretrained(folder, **save_options)
    return Tiny(Path(folder), as_trained(model).eval())


def save_tokenizer(folder):
    """One token a byte, so that characters span tokens, after <pad>, <s>, </s> and <turn>. It adds a BOS."""
    special = ["<pad>", "<s>", "</s>", "<turn>"]
    vocabulary = {token: i for i, token in enumerate(special + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(special)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>")
    wrapped.chat_template = (
        "<s>{% for m in messages %}<turn>{{ m.role }}: {{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
    )
    wrapped.save_pretrained(folder)
    return wrapped


def tokens(count, seed, vocabulary=128):
    return torch.randint(4, vocabulary, (count,), generator=torch.Generator().manual_seed(seed)).tolist()
