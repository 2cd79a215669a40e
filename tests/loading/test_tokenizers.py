"""Tokenizers built from a bare vocabulary file, against the library that made the file."""

import base64
import io
import json
import shutil

import pytest
import sentencepiece
import tiktoken
from tiktoken._educational import bpe_train

from modeling import ModelingError
from modeling.loading.config import parse_config
from modeling.loading.model_config import ModelConfig
from modeling.loading.source import Source
from modeling.loading.tokenizers.tokenizer import load_tokenizer
from modeling.loading.tokenizers.vocabularies import GPT4_SPLIT
from tests.support.families import GOLDEN, read, write
from tests.support.setups import load
from tests.support.tiny import GPT2, save_tokenizer

LINES = ["people sop up philosophy", "the quick brown fox, 12345 times", "你好 世界", "it's a lazy dog's life"] * 20
TEXTS = ["people sop up philosophy", "  two  spaces\n\nand lines ", "你好, unseen 🙂 1234567", "it's"]
SIZE = 320


@pytest.fixture(scope="module")
def pieces():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=model,
        vocab_size=SIZE,
        model_type="bpe",
        byte_fallback=True,
        user_defined_symbols=["<reserved_1>", "<reserved_2>"],
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def tokenizer_in(folder):
    source = Source(folder)
    return load_tokenizer(source, parse_config(ModelConfig.of_checkpoint(source).raw, "config")[1])


def build(folder, family, vocabulary, changes=None, **files):
    (folder / "config.json").write_text(json.dumps(read(GOLDEN / family)[0] | (changes or {})))
    (folder / "tokenizer.model").write_bytes(vocabulary)
    remote = {"auto_map": {"AutoTokenizer": ["tokenization.Remote", None]}, "tokenizer_class": "Remote"}
    for name, content in (files | {"tokenizer_config": remote | files.get("tokenizer_config", {})}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return tokenizer_in(folder)


def added(names):
    return {str(i): {"content": name, "special": True, "normalized": False} for i, name in names.items()}


def assert_same(tokenizer, oracle, prefix):
    for text in TEXTS:
        ids = tokenizer(text)["input_ids"]
        assert ids == prefix + oracle.encode(text)
        assert tokenizer(text, add_special_tokens=False)["input_ids"] == oracle.encode(text)
        assert tokenizer.decode([*ids, len(tokenizer) + 5], skip_special_tokens=True) == text


@pytest.mark.parametrize(
    ("family", "settings", "prefix"),
    [
        ("baichuan2_alibi", {"add_bos_token": False, "eos_token": {"__type": "AddedToken", "content": "</s>"}}, []),
        ("internlm2", {}, [1]),
        ("grok1", {}, [1]),
        ("chatglm3", {}, [SIZE + 1, SIZE + 3]),
    ],
)
def test_sentencepiece(family, settings, prefix, pieces, tmp_path):
    tokenizer = build(tmp_path, family, pieces.serialized_model_proto(), tokenizer_config=settings)
    assert_same(tokenizer, pieces, prefix)
    assert tokenizer.eos_token_id == 2
    tokenizer.save_pretrained(tmp_path)
    assert_same(tokenizer_in(tmp_path), pieces, prefix)


def test_chatglm3_roles_and_its_start_marker(pieces, tmp_path):
    settings = {
        "added_tokens_decoder": added({SIZE + 1: "[gMASK]", SIZE + 3: "sop", SIZE + 6: "<|user|>"}),
        "chat_template": "[gMASK]sop{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}<|assistant|>",
    }
    tokenizer = build(tmp_path, "chatglm3", pieces.serialized_model_proto(), tokenizer_config=settings)
    text = tokenizer.apply_chat_template([{"role": "user", "content": TEXTS[0]}], tokenize=False)
    expected = [SIZE + 1, SIZE + 3, SIZE + 6, *pieces.encode(TEXTS[0]), SIZE + 7]
    assert tokenizer(text, add_special_tokens=False)["input_ids"] == tokenizer(text)["input_ids"] == expected


@pytest.mark.parametrize("name", ["THUDM/chatglm2-6b", "runs/my-model"])
def test_chatglm2_has_no_roles(name, pieces, tmp_path):
    if "chatglm2" not in name:
        (tmp_path / "tokenization_chatglm.py").write_text('prompt = "[Round {}]"')
    tokenizer = build(tmp_path, "chatglm3", pieces.serialized_model_proto(), {"_name_or_path": name})
    assert tokenizer("<|user|>")["input_ids"] == [SIZE + 1, SIZE + 3, *pieces.encode("<|user|>")]


def test_internlm2_renames_pieces(pieces, tmp_path):
    settings = {"added_tokens_decoder": added({1: "<s>", 3: "<|im_end|>", 4: "<|im_start|>"})}
    tokenizer = build(tmp_path, "internlm2", pieces.serialized_model_proto(), tokenizer_config=settings)
    ids = tokenizer("<s><|im_start|>fox \n<|im_end|>")["input_ids"]
    assert ids == [1, 4, *pieces.encode("fox \n"), 3]
    assert tokenizer.decode(ids) == "<s><|im_start|>fox \n<|im_end|>"


def test_baichuan_marks_turns_by_id(pieces, tmp_path):
    turns = {"user_token_id": 3, "assistant_token_id": 4}
    tokenizer = build(tmp_path, "baichuan2_alibi", pieces.serialized_model_proto(), generation_config=turns)
    said = {"system": "quick", "user": "fox", "assistant": "dog"}
    messages = [{"role": role, "content": said[role]} for role in ("system", "user", "assistant", "user")]
    quick, fox, dog = pieces.encode(list(said.values()))
    found = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert found == [*quick, 3, *fox, 4, *dog, 3, *fox, 4]


@pytest.mark.parametrize(("start", "newline"), [(b"", b"\n"), (b"\xef\xbb\xbf", b"\r\n")])
def test_glm4_reads_a_rank_file(start, newline, tmp_path):
    ranks = bpe_train(" ".join(LINES), 286, GPT4_SPLIT, visualise=None)
    ranks |= {digits: len(ranks) + i for i, digits in enumerate([b"12", b"123", b"1234", b"45"])}
    content = start + b"".join(b"%s %d%s" % (base64.b64encode(token), rank, newline) for token, rank in ranks.items())
    tokenizer = build(tmp_path, "chatglm3", content)
    oracle = tiktoken.Encoding("", pat_str=GPT4_SPLIT, mergeable_ranks=ranks, special_tokens={})
    assert_same(tokenizer, oracle, [292, 294])
    assert tokenizer.eos_token_id == 290 and tokenizer("[gMASK]<sop><|user|>")["input_ids"] == [292, 294, 297]
    assert tokenizer.tokenize("12345") == ["123", "45"]


@pytest.mark.parametrize("family", ["deepseek_moe", "exaone3"])
def test_tokenizer_json_is_taken_as_it_is(family, tmp_path):
    """DeepSeek names Llama's tokenizer class, which would put its own word splitting in place of the file's."""
    oracle = save_tokenizer(tmp_path)
    shutil.copy(GOLDEN / family / "config.json", tmp_path)
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert tokenizer_in(tmp_path)(TEXTS)["input_ids"] == oracle(TEXTS)["input_ids"]


@pytest.mark.parametrize("content", [b"", b"not a model", b"IQ== 0\nIg== 2\n", b"version https://git-lfs.github.com"])
def test_a_damaged_vocabulary_is_named(content, tmp_path):
    with pytest.raises(ModelingError, match="tokenizer of"):
        build(tmp_path, "internlm2", content)


def test_a_vocabulary_needs_its_merges(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GPT2))
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}))
    with pytest.raises(ModelingError, match=r"no merges\.txt"):
        tokenizer_in(tmp_path)
    (tmp_path / "merges.txt").write_bytes(b"\xef\xbb\xbf#version: 0.2\r\na b\r\n")
    assert tokenizer_in(tmp_path)("aba").input_ids == [2, 0]


def test_text_works_as_well_as_ids(pieces, tmp_path):
    config, weights = read(GOLDEN / "chatglm3")
    weights = {
        name: value.repeat(3, 1) if len(value) == 128 and "layers" not in name else value
        for name, value in weights.items()
    }
    (write(tmp_path, config | {"padded_vocab_size": 384}, weights) / "tokenizer.model").write_bytes(
        pieces.serialized_model_proto()
    )
    with load(tmp_path) as lm:
        ids = [SIZE + 1, SIZE + 3, *pieces.encode("the quick")]
        by_text, by_ids = lm.complete(["the quick", ids], max_new_tokens=6, ignore_eos=True)
        assert by_text.token_ids == by_ids.token_ids
        assert "".join(lm.stream("the quick", max_new_tokens=6, ignore_eos=True)) == by_text.text
        whole = pieces.encode("the quick brown fox")
        by_text, by_ids = lm.score([("the quick", " brown fox"), (ids, whole[len(ids) - 2 :])])
        assert by_text.logprob == pytest.approx(by_ids.logprob)
