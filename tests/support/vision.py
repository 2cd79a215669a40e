"""Tiny vision-language checkpoints with their processors, made and judged by transformers."""

import copy
import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from modeling.loading.vision.processor import make_processor
from tests.support.setups import assert_idle
from tests.support.stateful import CONFIGS, GLM_TOWER, HYBRIDS
from tests.support.tiny import LLAMA, randomise, require_type

TEXT = LLAMA | {"vocab_size": 320, "pad_token_id": 0, "max_position_embeddings": 2048}
VIT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
QWEN = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4}
QWEN3 = QWEN | {"num_position_embeddings": 16}
QWEN_PROCESSOR = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1600}}
QWEN_MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
WINDOWS = {"head_dim": 16, "sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA_TOKENS = {"boi_token": "<boi>", "image_token": "<image>", "eoi_token": "<eoi>"}
DELTA_NET = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}


def mrope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections), **more}}


@dataclass
class Family:
    text: dict
    tower: dict
    image_processor: dict
    placeholder: str = "<image>"
    marker: str = "<image>"
    """What the chat template writes for an image."""
    outer: dict | None = None
    processor: dict | None = None
    tokens: dict | None = None


IDEFICS = Family(
    {}, VIT | {"image_size": 16, "patch_size": 4}, TILES, outer={"scale_factor": 2}, processor={"image_seq_len": 4}
)
FAMILIES = {
    "idefics3": IDEFICS,
    "smolvlm": IDEFICS,
    "llava": Family(
        {"model_type": "qwen2"},
        VIT | {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 4},
        {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 16}, "crop_size": 16},
        processor={"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
    ),
    "mistral3": Family(
        {"model_type": "mistral", "head_dim": 16},
        VIT | {"model_type": "pixtral", "image_size": 40, "patch_size": 4, "head_dim": 16},
        {"size": {"longest_edge": 40}, "patch_size": 4},
        "[IMG]",
        "[IMG]",
        processor={"patch_size": 4, "spatial_merge_size": 2},
    ),
    "qwen2_5_vl": Family(
        {"model_type": "qwen2_5_vl_text"} | mrope(2, 3, 3),
        QWEN | {"window_size": 16, "fullatt_block_indexes": [1]},
        QWEN_PROCESSOR,
        "<|image_pad|>",
        QWEN_MARKER,
    ),
    "qwen3_vl": Family(
        {"model_type": "qwen3_vl_text", "head_dim": 16, "num_hidden_layers": 3} | mrope(4, 2, 2),
        QWEN3 | {"deepstack_visual_indexes": [0, 1]},
        QWEN_PROCESSOR,
        "<|image_pad|>",
        QWEN_MARKER,
    ),
    "qwen3_5": Family(
        {"model_type": "qwen3_5_text", "head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
        | DELTA_NET
        | {"linear_num_value_heads": 4}
        | mrope(3, 3, 2, partial_rotary_factor=0.5),
        QWEN3,
        QWEN_PROCESSOR,
        "<|image_pad|>",
        QWEN_MARKER,
    ),
    "gemma3": Family(
        {"model_type": "gemma3_text", "query_pre_attn_scalar": 16} | WINDOWS,
        VIT | {"image_size": 24, "patch_size": 4},
        {"size": {"height": 24, "width": 24}},
        marker="<boi>",
        outer={"mm_tokens_per_image": 9},
        processor={"image_seq_length": 9},
        tokens=GEMMA_TOKENS,
    ),
    "gemma4": Family(
        {"model_type": "gemma4_text", "use_bidirectional_attention": "vision", "global_head_dim": 32}
        | WINDOWS
        | {"num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2, "num_kv_shared_layers": 2}
        | {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 8},
        VIT | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "pooling_kernel_size": 2},
        {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
        tokens=GEMMA_TOKENS | {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"},
    ),
    "mllama": Family(
        {"model_type": "mllama_text_model", "num_hidden_layers": 3, "cross_attention_layers": [1]},
        {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "attention_heads": 2}
        | {"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 64}
        | {"image_size": 16, "patch_size": 4},
        {"size": {"height": 16, "width": 16}},
        "<|image|>",
        "<|image|>",
    ),
}
EXPERTS = {"model_type": "qwen3_5_moe_text", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES["qwen3_5_moe"] = replace(
    FAMILIES["qwen3_5"], text=FAMILIES["qwen3_5"].text | EXPERTS | {"shared_expert_intermediate_size": 32}
)
for _name in ("qwen4", "qwen4_moe", "qwen4_exp"):
    _text = {key: value for key, value in CONFIGS[f"{_name}_text"].items() if key not in ("vocab_size", "eos_token_id")}
    FAMILIES[_name] = replace(FAMILIES["qwen3_5"], text=_text | {"model_type": f"{_name}_text"})
FAMILIES["qwen3_vl_moe"] = replace(
    FAMILIES["qwen3_vl"],
    text=FAMILIES["qwen3_vl"].text
    | EXPERTS
    | {"model_type": "qwen3_vl_moe_text", "moe_intermediate_size": 24, "mlp_only_layers": [1]},
)
FAMILIES["lfm3_vl"] = Family(
    {"model_type": "lfm3", "num_hidden_layers": 3} | WINDOWS | {"layer_types": ["conv", *WINDOWS["layer_types"]]},
    VIT | {"num_key_value_heads": 1, "patch_size": 4, "layer_types": ["conv", "full_attention"]},
    QWEN_PROCESSOR,
    "<|image_pad|>",
    QWEN_MARKER,
    outer={"projector_hidden_size": 48},
)
FAMILIES["glm5_next"] = Family(
    {key: value for key, value in HYBRIDS["glm5_next"].items() if key not in ("vocab_size", "vision_config")}
    | {"model_type": "glm5_next_text"},
    GLM_TOWER,
    {"patch_size": 4, "min_image_tokens": 2, "max_image_tokens": 20},
    "<|image|>",
    "<|image|>",
)
FAMILIES["muse_glimmer"] = Family(
    {"model_type": "muse_glimmer_text", "final_logit_softcapping": 4.0, "qk_scale_factor": 1.5, "post_norm_eps": 0.1}
    | WINDOWS,
    VIT | {"patch_size": 4, "pos_emb_height": 4, "pos_emb_width": 4},
    QWEN_PROCESSOR | {"image_processor_type": "Qwen2VLImageProcessor"},  # Its own needs torchvision.
    "<|patch|>",
    "<|patch|>",
    outer={"out_hidden_size": 128, "projector_hidden_size": 48},
)
WITHOUT_A_FILE = {
    "qwen2_vl": replace(
        FAMILIES["qwen2_5_vl"],
        text={"model_type": "qwen2_vl_text"} | mrope(2, 3, 3),
        tower={"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 4},
    ),
    "llava_next": replace(
        FAMILIES["llava"],
        image_processor={"size": {"shortest_edge": 16}, "crop_size": 16, "image_grid_pinpoints": [[16, 32], [32, 16]]},
        outer={"image_grid_pinpoints": [[16, 32], [32, 16]]},
    ),
}
_ALL = FAMILIES | WITHOUT_A_FILE
SPECIAL = ["<pad>", "<s>", "</s>", "<turn>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
SPECIAL += ["[IMG_BREAK]", "[IMG_END]", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>", "<|video|>"]
SPECIAL += ["<|image_start|>", "<|image_end|>"]
SPECIAL += ["<boi>", "<eoi>", "<audio>", "<boa>", "<eoa>", *(f"<row_{i}_col_{j}>" for i in (1, 2) for j in (1, 2))]
TEMPLATE = (
    "<s>{%% for m in messages %%}<turn>{{ m.role }}: {%% if m.content is string %%}{{ m.content }}{%% else %%}"
    "{%% for p in m.content %%}{%% if p.type == 'image' %%}%s{%% else %%}{{ p.text }}{%% endif %%}{%% endfor %%}"
    "{%% endif %%}{%% endfor %%}{%% if add_generation_prompt %%}<turn>assistant:{%% endif %%}"
)


def picture(width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def user(*parts):
    """A conversation of one message, from texts and images."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return [{"role": "user", "content": content}]


WIDE, TALL, SMALL = picture(48, 20, 1), picture(18, 40, 2), picture(14, 14, 3)
CONVERSATIONS = [
    user("Look: ", WIDE, " and ", TALL, SMALL, " What differs?"),
    user("No picture here."),
    user(TALL, "And this?"),
    user("Look: ", WIDE, " Again?"),
    user("Look: ", picture(48, 20, 4), " Again?"),
]


def _tokenizer(name, family):
    """One token a byte. Mllama's placeholder lies past the last logit, as in the published one."""
    words = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    words += [f"<unused{i}>" for i in range(TEXT["vocab_size"] - len(words) - (name != "mllama"))]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate([*words, family.placeholder])}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL, family.placeholder])
    named = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": family.tokens or {}}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE % family.marker, **named)


def config_of(name):
    family, placeholder = _ALL[name], TEXT["vocab_size"] - (name != "mllama")
    parts = {"text_config": TEXT | family.text, "vision_config": family.tower, **(family.outer or {})}
    return copy.deepcopy({"model_type": name, "image_token_id": placeholder, "tie_word_embeddings": False, **parts})


@dataclass
class TinyVision:
    folder: Path
    oracle: torch.nn.Module
    processor: object

    def inputs(self, *conversations, **options):
        options = {
            "add_generation_prompt": True,
            "processor_kwargs": {"padding": True, "padding_side": "left"},
        } | options
        batch = [[dict(message) for message in own] for own in conversations]
        return self.processor.apply_chat_template(
            batch, tokenize=True, return_dict=True, return_tensors="pt", **options
        )

    @torch.no_grad()
    def logits(self, conversation):
        return self.oracle(**self.inputs(conversation), use_cache=False).logits[0]

    @torch.no_grad()
    def greedy(self, conversation, count):
        """The tokens, and their log-probabilities."""
        options = {"do_sample": False, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
        output = self.oracle.generate(**self.inputs(conversation), max_new_tokens=count, **options)
        return output.sequences[0, -count:].tolist(), torch.cat(output.logits).log_softmax(1).amax(1).tolist()


def assert_chats(lm, expected, conversations=CONVERSATIONS):
    """`expected` has the result of `TinyVision.greedy` for each conversation."""
    found = lm.chat(conversations, max_new_tokens=len(expected[0][0]), ignore_eos=True, logprobs=True)
    assert [output.token_ids for output in found] == [tokens for tokens, _ in expected]
    for output, (_, logprobs) in zip(found, expected, strict=True):
        assert output.logprobs == pytest.approx(logprobs, abs=1e-4)
    assert_idle(lm)


def load_oracle(folder, dtype=torch.float32):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()


def save_vision(folder, name, seed=0, config=None):
    config = config or config_of(name)
    require_type(config["model_type"])
    torch.manual_seed(seed)
    family, folder = _ALL[name], Path(folder)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**config))
    randomise(model, seed)
    for key, parameter in model.state_dict().items():
        if name == "mllama" and "gate" in key.rpartition(".")[2]:  # Mllama's start shut.
            parameter.fill_(0.7)
        elif name == "gemma4" and key.endswith("q_norm.weight"):  # It has no other scale for its scores.
            parameter.mul_(0.25)
        elif key.endswith("A_log"):  # Heads that remember for long, so that a lost state shows.
            parameter.uniform_(-5, -1)
    model.save_pretrained(folder)
    (tokenizer := _tokenizer(name, family)).save_pretrained(folder)
    processor = make_processor(name, family.processor or {}, family.image_processor, tokenizer)
    processor.image_processor.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(family.processor or {}))
    return TinyVision(folder, load_oracle(folder), processor)
