import pytest
from transformers import AutoTokenizer

from modeling.api.text.tokenising import tokenise


@pytest.mark.parametrize("special_tokens", [True, False])
def test_the_ids_are_those_of_a_call_whatever_an_earlier_one_has_left(llama, special_tokens):
    tokenizer, oracle = (AutoTokenizer.from_pretrained(llama.folder) for _ in range(2))
    tokenizer.pad_token = oracle.pad_token = tokenizer.eos_token
    texts = ["", "a", f"Grüße, {tokenizer.eos_token} and more"]
    expected = oracle(texts, add_special_tokens=special_tokens)["input_ids"]
    for earlier in ({}, {"truncation": True, "max_length": 2}, {"padding": True}, {"split_special_tokens": True}):
        tokenizer(texts, **earlier)
        assert tokenise(tokenizer, texts, special_tokens) == expected


def test_a_subclass_keeps_its_own_call(llama):
    tokenizer = AutoTokenizer.from_pretrained(llama.folder)

    class Shouting(type(tokenizer)):
        def __call__(self, texts, **options):
            return super().__call__([text.upper() for text in texts], **options)

    expected = tokenizer(["QUIET"])["input_ids"]
    tokenizer.__class__ = Shouting
    assert tokenise(tokenizer, ["quiet"], True) == expected
