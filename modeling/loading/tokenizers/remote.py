"""What the remote tokenizer classes of Baichuan, ChatGLM, InternLM2 and Grok add to their vocabulary file."""

from typing import Any

from tokenizers import AddedToken

from modeling import checks
from modeling.loading.source import Source
from modeling.loading.tokenizers.vocabularies import (
    GlmTokenizer,
    RankedTokens,
    Vocabulary,
    VocabularyTokenizer,
    read_vocabulary,
)
from modeling.models.baichuan import is_second_generation
from modeling.models.chatglm import is_chatglm2
from modeling.user_files import refuse_lfs_pointer, text_encoding

GLM_MARKERS = ("[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>")
GLM_ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
_NAMED = ("bos_token", "eos_token", "unk_token", "pad_token")


def _optional(source: Source, file: str) -> dict[str, Any]:
    return source.json(file) if file in source else {}


def _special(content: str) -> AddedToken:
    return AddedToken(content, special=True, normalized=False)


def _listed_tokens(source: Source, stored: dict[str, Any]) -> dict[int, AddedToken]:
    """The folder's added tokens. One may rename a piece of the vocabulary."""
    special = stored.get("additional_special_tokens") or ()
    older = _optional(source, "added_tokens.json").items()
    tokens = {int(i): AddedToken(text, special=text in special, normalized=False) for text, i in older}
    for i, entry in stored.get("added_tokens_decoder", {}).items():
        tokens[int(i)] = AddedToken(**{key: value for key, value in entry.items() if key != "__type"})
    return tokens


def _glm(vocabulary: Vocabulary, config: Any, settings: dict[str, Any]) -> VocabularyTokenizer:
    """The special ids follow the last piece."""
    names = [*GLM_MARKERS, *(() if is_chatglm2(config) else GLM_ROLES)]
    if isinstance(vocabulary, RankedTokens):
        names.insert(0, "<|endoftext|>")
        settings = {"eos_token": names[0], "pad_token": names[0]} | settings
    first = len(vocabulary.pieces)
    settings["added_tokens_decoder"] |= {first + i: _special(name) for i, name in enumerate(names)}
    return GlmTokenizer(vocabulary, [first + names.index(name) for name in ("[gMASK]", "<sop>")], **settings)


def _baichuan_turns(vocabulary: Vocabulary, config: Any, generation: dict[str, Any], settings: dict[str, Any]) -> None:
    """Baichuan's chat models have no template: their generation config names the two ids that open a turn."""
    ids = [checks.integer(key, generation.get(key), least=0) for key in ("user_token_id", "assistant_token_id")]
    user, assistant = (vocabulary.pieces[i] for i in ids)
    settings["added_tokens_decoder"] |= {i: _special(vocabulary.pieces[i]) for i in ids}
    ending = "" if is_second_generation(config) else " + eos_token"
    settings.setdefault(
        "chat_template",
        "{% for m in messages %}"
        f"{{% if m.role == 'user' %}}{{{{ {user!r} + m.content }}}}"
        f"{{% elif m.role == 'assistant' %}}{{{{ {assistant!r} + m.content{ending} }}}}"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}"
        f"{{% if add_generation_prompt %}}{{{{ {assistant!r} }}}}{{% endif %}}",
    )


def from_vocabulary_file(source: Source, config: Any) -> VocabularyTokenizer:
    refuse_lfs_pointer(path := source.fetch("tokenizer.model"))
    vocabulary = read_vocabulary(path)
    stored = _optional(source, "special_tokens_map.json") | _optional(source, "tokenizer_config.json")
    named = {
        key: value["content"] if isinstance(value, dict) else value for key in _NAMED if (value := stored.get(key))
    }
    settings: dict[str, Any] = {**vocabulary.named, **named, "added_tokens_decoder": _listed_tokens(source, stored)}
    settings |= {key: stored[key] for key in ("chat_template", "padding_side", "model_max_length") if stored.get(key)}
    if "chat_template.jinja" in source:
        settings["chat_template"] = (file := source.fetch("chat_template.jinja")).read_text(text_encoding(file))
    elif isinstance(templates := settings.get("chat_template"), list):
        settings["chat_template"] = {entry["name"]: entry["template"] for entry in templates}

    if config.model_type == "chatglm":
        return _glm(vocabulary, config, settings)
    if config.model_type == "baichuan" and "user_token_id" in (turns := _optional(source, "generation_config.json")):
        _baichuan_turns(vocabulary, config, turns, settings)
    if checks.flag("add_eos_token", stored.get("add_eos_token", False)):
        raise ValueError("add_eos_token is not implemented, since it would end every prompt")
    # transformers leaves add_bos_token out when it saves a tokenizer, so the setting is kept under a second name.
    add_bos = checks.flag("add_bos_token", stored.get("add_bos_token", stored.get("starts_with_bos", True)))
    tokenizer = VocabularyTokenizer(vocabulary, [], starts_with_bos=add_bos, **settings)
    if add_bos and tokenizer.bos_token_id is not None:
        tokenizer.prefix = [tokenizer.bos_token_id]
    return tokenizer
