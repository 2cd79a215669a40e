"""`embed` against sentence-transformers, on the folders that it saves."""

import json
import shutil

import pytest
import torch
from tokenizers import processors
from transformers import AutoTokenizer

from modeling import ModelingError
from tests.support.setups import GPU_FLOAT32, QUEUED, TORCH, load

st = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")

TEXTS = ["A Short one", "b", "Something rather longer, " * 4, "A Short one, and more"]
PROMPTS = {"prompts": {"query": "Q: ", "passage": "This is a passage: "}, "default_prompt_name": "query"}
ALL = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def save(tiny, folder, pooling, *later, chat=False, text=None, side="right", **settings):
    torch.manual_seed(0)
    base = shutil.copytree(tiny.folder, folder / "base")
    tokenizer = AutoTokenizer.from_pretrained(base, truncation_side=side)
    tokenizer.pad_token = tokenizer.eos_token
    around = [(tokenizer.bos_token, tokenizer.bos_token_id), (tokenizer.eos_token, tokenizer.eos_token_id)]
    single = f"{tokenizer.bos_token} $A {tokenizer.eos_token}"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single=single, special_tokens=around)
    (base / "chat_template.jinja").unlink()
    tokenizer.chat_template = tokenizer.chat_template if chat else None
    tokenizer.save_pretrained(base)
    parts = [modules.Transformer(str(base)), modules.Pooling(64, **pooling), *(make() for make in later)]
    st.SentenceTransformer(modules=parts, device="cpu", **settings).save(str(folder / "st"), create_model_card=False)
    edit(folder / "st" / "sentence_bert_config.json", lambda stored: stored | (text or {}))
    return folder / "st"


def assert_equal(folder, lm=None, **options):
    expected = st.SentenceTransformer(str(folder), device="cpu").encode(TEXTS, convert_to_tensor=True, **options)
    torch.testing.assert_close((lm or load(folder)).embed(TEXTS, **options).cpu(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("setup", [TORCH, QUEUED, GPU_FLOAT32])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_across_steps(llama, tmp_path, setup, include_prompt):
    folder = save(llama, tmp_path, {"pooling_mode": ALL, "include_prompt": include_prompt}, **PROMPTS)
    lm = load(folder, setup, chunk_tokens=16)
    for options in ({}, {"prompt_name": "passage"}, {"prompt": "Mine: "}, {"prompt": ""}):
        assert_equal(folder, lm, **options)
    assert lm.embed([]).shape == (0, 6 * 64)


def test_modules_after_the_pooling(llama, tmp_path):
    later = (
        lambda: modules.Dense(64, 32, use_residual=True),
        lambda: modules.Dropout(0.5),
        lambda: modules.LayerNorm(32),
        lambda: modules.Dense(32, 32, bias=False, activation_function=torch.nn.PReLU(init=0.4), use_residual=True),
        modules.Normalize,
    )
    assert_equal(save(llama, tmp_path, {"pooling_mode": "mean"}, *later, truncate_dim=8))


@pytest.mark.parametrize(("chat", "side"), [(False, "right"), (False, "left"), (True, "right")])
def test_texts_are_prepared_as_the_folder_says(llama, tmp_path, chat, side):
    text = {"max_seq_length": 48, "do_lower_case": True}
    assert_equal(save(llama, tmp_path, {"pooling_mode": ALL}, chat=chat, text=text, side=side, **PROMPTS))


def test_the_files_of_older_releases(llama, tmp_path):
    folder = save(llama, tmp_path, {"pooling_mode": "lasttoken"}, modules.Normalize)
    flags = {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}
    edit(folder / "1_Pooling" / "config.json", lambda _: flags)
    edit(folder / "sentence_bert_config.json", lambda _: {"max_seq_length": 20, "do_lower_case": False})
    short = "sentence_transformers.models.{}".format
    edit(folder / "modules.json", lambda listed: [m | {"type": short(m["type"].split(".")[-1])} for m in listed])
    shutil.rmtree(folder / "2_Normalize")
    assert_equal(folder)


def test_an_adapter_brings_its_pooling(llama, tmp_path):
    from peft import LoraConfig

    base = save(llama, tmp_path, {"pooling_mode": "lasttoken"})
    model = st.SentenceTransformer(modules=[modules.Transformer(str(base)), modules.Pooling(64, "mean")], device="cpu")
    model.add_adapter(LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    model.save(str(tmp_path / "tuned"), create_model_card=False)
    assert_equal(tmp_path / "tuned")
    with pytest.raises(ModelingError, match="a call of embed to itself"):
        load(tmp_path / "tuned").embed(["a", "b"], adapter=["default", None])


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (
            "modules.json",
            lambda listed: [*listed, {"type": "mine.Normalize", "path": ""}],
            "mine.Normalize as module 3",
        ),
        ("modules.json", lambda listed: listed[:1], "then a Pooling"),
        ("modules.json", lambda listed: [listed[0], listed[1] | {"path": "../base"}], "not inside"),
        ("modules.json", lambda _: [1], "malformed"),
        ("1_Pooling/config.json", lambda _: {"pooling_mode": "median"}, "median"),
        ("1_Pooling/config.json", lambda _: {"pooling_mode": ["max", "mean"]}, "do not fit"),
        ("2_Dense/config.json", lambda stored: stored | {"activation_function": "os.abort"}, "os.abort"),
        (
            "sentence_bert_config.json",
            lambda _: {"processing_kwargs": {"text": {"max_length": 3}}},
            "processing_kwargs",
        ),
        ("config_sentence_transformers.json", lambda _: {"default_prompt_name": "gone"}, "gone"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(llama, tmp_path, file, change, message):
    folder = save(llama, tmp_path, {"pooling_mode": "mean"}, lambda: modules.Dense(64, 8))
    edit(folder / file, change)
    lm = load(folder)
    with pytest.raises(ModelingError, match=message):
        lm.embed(TEXTS)
