"""The processor of any image-text type, set up for its tiny config and saved beside it."""

import json
import string

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForImageTextToText, PreTrainedTokenizerFast

from modeling import ModelingError
from modeling.fallback.tiny_configs import as_saved
from modeling.loading.vision.processor import make_processor
from tests.support.any_type import save_any
from tests.support.vision import QWEN_PROCESSOR, TEMPLATE, TinyVision

SQUARE = {"size": {"height": 16, "width": 16}}
TILED = SQUARE | {"crop_to_patches": True, "max_patches": 3}
CROPPED = {"size": {"shortest_edge": 16}, "crop_size": 16}
PINPOINTS = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]]}
CLIP = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
GLM = {"patch_size": 4, "size": {"shortest_edge": 128, "longest_edge": 3200}}
QWEN = QWEN_PROCESSOR | {"image_processor_type": "Qwen2VLImageProcessor"}
SETTINGS = {
    "apertus1p5": ({"size": {"min_pixels": 256, "max_pixels": 1024}}, {}),
    "aria": ({}, {"size_conversion": {980: 4}}),
    "aya_vision": (TILED, {"patch_size": 8, "img_size": 16}),
    "cohere2_vision": (TILED | {"patch_size": 2}, {}),
    "cosmos3_omni": (QWEN, {"processor_class": "Qwen3VLProcessor"}),
    "deepseek_ocr2": ({"size": {"height": 192, "width": 192}}, {"patch_size": 4}),
    "deepseek_vl": (SQUARE | {"min_size": 2}, {"num_image_tokens": 16}),
    "deepseek_vl_hybrid": (SQUARE | {"min_size": 2, "high_res_size": SQUARE["size"]}, {"num_image_tokens": 16}),
    "emu3": ({"min_pixels": 256, "max_pixels": 1024}, {}),
    **dict.fromkeys(("glm46v", "glm4v", "glm4v_moe"), (GLM, {})),
    "glm_ocr": (GLM | {"image_processor_type": "Glm46VImageProcessor"}, {"processor_class": "Glm46VProcessor"}),
    "glmga": (GLM, {"processor_class": "Glm46VProcessor"}),
    "got_ocr2": ({"size": {"height": 256, "width": 256}}, {}),
    "granite4_vision": (CROPPED | PINPOINTS, {"patch_size": 4, "downsample_rate": "1/2"}),
    "granite_docling": (TILED, {"image_seq_len": 1}),
    "idefics2": ({"size": {"shortest_edge": 8, "longest_edge": 16}}, {"image_seq_len": 4}),
    **dict.fromkeys(("internvl", "qianfan_ocr"), (TILED, {"image_seq_length": 4})),
    "janus": (SQUARE | {"min_size": 2}, {"num_image_tokens": 16, "use_default_system_prompt": True}),
    "kimi_k25": ({"patch_size": 4, "max_patches": 40}, {}),
    "lighton_ocr": ({"size": {"longest_edge": 16}, "patch_size": 4}, {"patch_size": 4}),
    **dict.fromkeys(("llava_next", "llava_next_video"), (CROPPED | PINPOINTS, CLIP)),
    "llava_onevision": (SQUARE | PINPOINTS, {"num_image_tokens": 16, "vision_feature_select_strategy": "full"}),
    "llava_onevision1_5": (QWEN | {"temporal_patch_size": 1}, {}),
    "muse_spark": ({"patch_size": 4, "max_image_tokens": 12}, {}),
    "pp_chart2table": (SQUARE, {}),
    "qwen2_5_omni_thinker": (QWEN, {"processor_class": "Qwen2_5OmniProcessor"}),
    "qwen3_omni_moe_thinker": (QWEN, {"processor_class": "Qwen3OmniMoeProcessor"}),
    "step3p7": (SQUARE | {"patch_size": 16, "vision_patch_size": 4}, {}),
    "video_llama_3": (QWEN_PROCESSOR | {"merge_size": 2}, {}),
    **dict.fromkeys(("video_llava", "vipllava"), (CROPPED, CLIP)),
}
"""Those of the image processor and of the processor, where Qwen's do not fit."""
PLACEHOLDERS = {
    "aya_vision": "<|IMG_PATCH|>",
    "cohere_compass": "<|IMAGE_PAD|>",
    "got_ocr2": "<imgpad>",
    "step3p7": "<im_patch>",
}
MARKERS = {"aya_vision": "<image>", "qianfan_ocr": "<image>"}
"""What the chat template writes for an image, where that is not its placeholder."""
_NAMED = "video audio boi eoi boa eoa eol eof image_wrapper image_boundary img_line_break start_image end_image"
_NAMED += " image_break image_end vision_bos vision_eos audio_bos audio_eos"


def _tokenizer(config):
    """One token a character, and the placeholder where the config has it."""
    name = config.model_type
    placeholder, opening = PLACEHOLDERS.get(name, "<pixels>"), getattr(config, "vision_start_token_id", None)
    named = {f"{kind}_token": f"<{kind}>" for kind in _NAMED.split()}
    special = ["<pad>", "<s>", "</s>", "<turn>", "<start>", "<end_of_utterance>", *named.values()]
    words = [*special, *string.digits, *string.ascii_letters, *string.punctuation, "Ġ", "Ċ"]
    words += [f"<unused{i}>" for i in range(len(words), config.get_text_config().vocab_size)]
    words[config.image_token_id] = placeholder
    if opening:
        words[4], words[opening] = words[opening], words[4]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([*special, placeholder])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        chat_template=TEMPLATE % MARKERS.get(name, f"<start>{placeholder}<eoi>"),
        extra_special_tokens=named | dict.fromkeys(("image_token", "context_image_token"), placeholder),
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
    )


def _config(name):
    """The tiny config, with the sizes that the processor has built in."""
    config = as_saved(name)
    if name == "aria":
        config.vision_config.image_size, config.vision_config.patch_size = 980, 28
        config.projector_patch_to_query_dict = {35 * 35: 4}
    if name == "emu3":
        config.vq_config.channel_multiplier = [1, 1, 1, 2]
    if name == "got_ocr2":
        config.vision_config.image_size = 256
    if name == "deepseek_ocr2":
        config.vision_config.sam_config.image_size = 192
    return config


def save_with_processor(folder, name):
    tiny = save_any(folder, config := _config(name), AutoModelForImageTextToText)
    image_settings, settings = SETTINGS.get(name, (QWEN_PROCESSOR, {}))
    (tokenizer := _tokenizer(config)).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(settings | {"image_processor": image_settings}))
    try:
        processor = make_processor(name, settings, image_settings, tokenizer)
    except ModelingError as error:
        if "only for torchvision" in str(error):
            pytest.skip("needs torchvision")
        raise
    processor.chat_template = tokenizer.chat_template
    if name == "cosmos3_edge":  # Its model fails without them.
        processor.return_mm_token_type_ids = True
    return TinyVision(folder, tiny.oracle, processor)
