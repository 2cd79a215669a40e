"""Published chat templates, read where TRL ships them, with tiny tokenizers that know their markers."""

import importlib.util
import itertools
import re
from pathlib import Path

import pytest
import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from modeling.speculation import Drafter, Drafts
from tests.support.tiny import LLAMA, save_tiny

MARKER = r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<\w+_of_turn>|\[/?(?:INST|THINK|TOOL_CALLS|ARGS)\]|<\|\"\|>"
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "add",
            "description": "Add.",
            "parameters": {"type": "object", "properties": {"a": {"type": "integer", "description": "A."}}},
        },
    }
]


def published_template(name):
    if (trl := importlib.util.find_spec("trl")) is None:
        pytest.skip("needs TRL")
    return (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def chat_tokenizer(name, eos="</s>"):
    """One token a byte. As in the real ones, role markers are special tokens and <think> is an ordinary added token."""
    template = published_template(name)
    special = ["<pad>", "<s>", "</s>"]
    vocabulary = {token: i for i, token in enumerate(special + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(special + sorted(set(re.findall(MARKER, template))))
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token=eos, chat_template=template
    )


def save_chat_model(folder, name, eos="</s>", **config):
    tiny = save_tiny(folder, LLAMA | {"vocab_size": 320, "max_position_embeddings": 4096} | config)
    chat_tokenizer(name, eos).save_pretrained(folder)
    return tiny


def script(lm, ids):
    """Make `lm` write `ids`, a token a step, in every row of its next call."""
    logits, steps = type(lm.model).logits, iter(ids)

    def scripted(hidden):
        forced = torch.zeros_like(logits(lm.model, hidden))
        forced[:, next(steps, 5)] = 9
        return forced

    lm.model.logits = scripted


def save_reciting_model(folder, *texts, template="qwen2_5", **config):
    """A model that follows each token of `texts` with the next one there, whatever came before."""
    tiny = save_chat_model(folder, template, tie_word_embeddings=False, **config)
    tokenizer, model = chat_tokenizer(template), tiny.oracle
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        embedding = model.get_input_embeddings().weight
        embedding.normal_(generator=torch.Generator().manual_seed(0))
        following = {a: b for text in texts for a, b in itertools.pairwise(tokenizer.encode(text))}
        for token, successor in following.items():
            model.lm_head.weight[successor] += embedding[token] / embedding[token].norm() * 4
    model.save_pretrained(folder)
    return folder


class Wishful(Drafter):
    wishes = ()

    def propose(self, requests):
        (request,) = requests
        return Drafts.from_lists([self.wishes[len(request.tokens) :][: request.limit]])


def wishing(lm, prompt, text):
    """Make `lm` prefer the tokens of `text` after `prompt`, and after those its EOS."""
    wishes = [*prompt, *lm.tokenizer.encode(text, add_special_tokens=False), *[lm.tokenizer.eos_token_id] * 99]
    lm.model.forward = lambda ids, batch: batch.positions[:, None]
    lm.model.logits = lambda places: torch.nn.functional.one_hot(torch.tensor(wishes)[places[:, 0] + 1], 320).float()
    Wishful.wishes = wishes
