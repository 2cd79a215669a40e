"""Output text against what each family of tokenizers decodes for prompt and output together."""

import io

import numpy as np
import pytest
import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

from modeling.api.text.detokenizer import Continuation, Detokenizer
from modeling.api.text.stop_filter import StopStringFilter
from modeling.loading.tokenizers.vocabularies import SentencePieces, VocabularyTokenizer
from tests.support.chat import script
from tests.support.setups import load

LINES = ["the quick brown fox, it's 12 times", "你好 世界 é", "a lazy dog .\n  indented"] * 20
SPECIAL = ["<unk>", "<s>", "</s>"]


def trained(model, trainer, pre_tokenizer, decoder):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoder
    tokenizer.train_from_iterator(LINES, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def sentencepiece_model():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=model,
        vocab_size=310,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
    )
    return VocabularyTokenizer(
        SentencePieces(model.getvalue()), [1], unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )


def byte_fallback():
    pieces = [*SPECIAL, *(f"<0x{b:02X}>" for b in "\n你é".encode()), "▁", "▁▁", "▁fox", "▁the", "a", "."]
    return LlamaTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=[])


OPTIONS = {"vocab_size": 70, "special_tokens": SPECIAL, "show_progress": False}
FAMILIES = {
    "byte-level": lambda: trained(
        models.BPE(), trainers.BpeTrainer(**OPTIONS), pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    ),
    "metaspace": lambda: trained(
        models.Unigram(), trainers.UnigramTrainer(**OPTIONS), pre_tokenizers.Metaspace(), decoders.Metaspace()
    ),
    "wordpiece": lambda: trained(
        models.WordPiece(), trainers.WordPieceTrainer(**OPTIONS), pre_tokenizers.Whitespace(), decoders.WordPiece()
    ),
    "word suffix": lambda: trained(
        models.BPE(),
        trainers.BpeTrainer(**OPTIONS, end_of_word_suffix="</w>"),
        pre_tokenizers.Whitespace(),
        decoders.BPEDecoder(),
    ),
    "byte fallback": byte_fallback,
    "sentencepiece": sentencepiece_model,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_output_text_is_what_follows_the_prompt(family):
    tokenizer, random, compared = FAMILIES[family](), np.random.default_rng(0), 0
    usual = np.array([1, 2, *tokenizer(" ".join(LINES[:3]))["input_ids"], *range(len(tokenizer))[-12:], *range(3, 9)])

    def decode(ids):
        return tokenizer.decode(ids.tolist(), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    for _ in range(150):
        ids, cut = random.choice(usual, 20), random.integers(1, 10)
        prompt, output = ids[:cut], ids[cut:]
        if not decode(ids).startswith(decode(prompt)):
            continue
        expected, compared = decode(ids)[len(decode(prompt)) :], compared + 1
        assert Continuation(tokenizer, prompt).text(output) == expected
        for stop in [], [expected[:2] or "x"], [expected[5:8] or "x"]:
            if "\ufffd" in "".join(stop):
                continue
            watch, sent = Detokenizer(tokenizer, stop, prompt), ""
            for count in range(1, len(output) + 1):
                stopped = watch(output[:count])
                assert watch.certain.startswith(sent)
                sent = watch.certain
                if stopped:
                    break
            whole = decode(ids[: cut + count])[len(decode(prompt)) :]
            assert watch.text == (whole.split(stop[0])[0] if stop else expected) and watch.text.startswith(sent)
            assert stopped == bool(stop and stop[0] in whole)
            if stop:
                lazy, may_stop = Detokenizer(tokenizer, stop, prompt), StopStringFilter(tokenizer, stop, len(tokenizer))
                ends = (end for end in np.flatnonzero(may_stop(output)) + 1 if lazy(output[:end]))
                assert next(ends, None) == (count if stopped else None) and (not stopped or lazy.text == watch.text)
    assert compared > 80


def test_few_tokens_could_complete_a_stop_string():
    tokenizer = byte_fallback()
    passed = np.flatnonzero(StopStringFilter(tokenizer, ["a.", "ox"], len(tokenizer))(np.arange(len(tokenizer))))
    assert {token for token in tokenizer.convert_ids_to_tokens(passed) if token[:3] != "<0x"} == {"▁fox", "."}


def test_the_first_space_and_a_character_that_the_prompt_began_are_kept(llama):
    lm = load(llama.folder)
    lm.tokenizer = tokenizer = byte_fallback()
    the, fox, *character = tokenizer.convert_tokens_to_ids(["▁the", "▁fox", "<0xE4>", "<0xBD>", "<0xA0>"])
    for prompt, output, text in ([the], [fox, the], " fox the"), ([the, *character[:2]], [character[2], fox], "你 fox"):
        script(lm, output * 3)
        assert lm.complete([prompt], max_new_tokens=2)[0].text == text
        assert "".join(lm.stream(prompt, max_new_tokens=2)) == text
        assert lm.complete([prompt], max_new_tokens=2, stop=" fox")[0].text == text.split(" fox")[0]
