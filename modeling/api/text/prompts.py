"""From what users pass, text, messages or ids, to checked token arrays."""

import array
import re
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from modeling.api.images.reader import ImageReader, ids_with_placeholders, image_parts, with_keys
from modeling.api.text.chat_template import (
    Messages,
    assistant_tokens,
    at_next_token,
    end_of_turn,
    is_messages,
    marked_tokens,
    plain_roles,
    refuse_unread,
    render,
    render_marked,
    render_plain,
    start_of_user_turn,
)
from modeling.api.text.message_keys import with_template_keys
from modeling.api.text.tokenising import tokenise
from modeling.api.text.tool_calls import tool_call_parser
from modeling.arrays import Array
from modeling.engine.multimodal.encoder import ImageEncoder, usable
from modeling.engine.multimodal.prompt import Image, token_ids
from modeling.errors import ModelingError

Prompt: TypeAlias = str | Sequence[int] | Array | torch.Tensor
_BATCH = 1024
_PIECE = 1 << 16
"""Characters. A longer prompt is measured piece by piece, as tokenising takes over 100 bytes a character."""
SURROGATE = re.compile(r"[\ud800-\udfff]")


def as_list(values: Any, name: str) -> list[Any]:
    if isinstance(values, str):
        raise ModelingError(f"{name} must be a list, not a bare string. For one text, pass [text].")
    scalar = getattr(values, "ndim", None) == 0
    table = hasattr(values, "columns")
    if scalar or table or isinstance(values, bytes | Mapping | set | frozenset) or not isinstance(values, Iterable):
        raise ModelingError(f"{name} must be a list, not a {type(values).__name__}.")
    return list(values)


def _as_array(values: Any) -> Array:
    if isinstance(values, list | tuple) and values and type(values[0]) is int:
        with suppress(TypeError, OverflowError):  # Three times as fast as numpy, and the device waits meanwhile.
            return np.frombuffer(array.array("q", values), np.int64)
    return np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values)


def checked_ids(values: Any, vocabulary: int, what: str, or_text: bool = False) -> Array:
    try:
        ids = _as_array(values)
    except (ValueError, TypeError, RuntimeError):
        ids = np.asarray(None)
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu") or isinstance(values, bytearray):
        raise ModelingError(
            f"{what} must be {'text or ' * or_text}a flat list of integer token ids, not {values!r:.60}."
        )
    if len(ids) and np.maximum.reduce(ids.astype(np.uint64)) >= vocabulary:  # Negative ids wrap around.
        idx = int(((ids < 0) | (ids >= vocabulary)).argmax())
        raise ModelingError(
            f"{what} has the token id {ids[idx]} at position {idx}, outside the vocabulary of {vocabulary}."
        )
    return ids.astype(np.int32)


class PromptEncoder:
    """The prompt encoder of one call, for the base or for one adapter. `what` names the argument in errors."""

    def __init__(
        self,
        tokenizer: Any,
        vocabulary: int,
        context: int,
        adapter: int = 0,
        declared_eos: Sequence[int] = (),
        image_encoder: ImageEncoder | None = None,
        processor: Callable[[], Any] = lambda: None,
    ) -> None:
        self.tokenizer, self.vocabulary, self.context, self.adapter = tokenizer, vocabulary, context, adapter
        self._declared_eos = declared_eos
        self._prepared: dict[tuple[str, bool], Array] = {}
        self.image_encoder = image_encoder
        self._reader = image_encoder and ImageReader(image_encoder, processor)
        self.images: dict[int, Image] = {}
        """The images of the prompts encoded so far, by their keys."""

    @property
    def eos_ids(self) -> list[int]:
        """The ids that end output besides those of the generation config. Fine-tunes often tell only one file."""
        turn = (end_of_turn(self.tokenizer), start_of_user_turn(self.tokenizer))
        known = (*self._declared_eos, getattr(self.tokenizer, "eos_token_id", None), *turn)
        return [i for i in dict.fromkeys(known) if i is not None]

    @property
    def tool_call_end_ids(self) -> list[int]:
        """The ids that end output where the model waits for its tools."""
        return [] if self.tokenizer is None else tool_call_parser(self.tokenizer).end_ids

    def prepare(self, prompts: Iterable[Prompt], special_tokens: bool = True) -> None:
        """Tokenise the distinct texts among `prompts` ahead of `encode`, in batches, which use every core."""
        texts = list(dict.fromkeys(text for text in prompts if isinstance(text, str) and not SURROGATE.search(text)))
        texts = [text for text in texts if (text, special_tokens) not in self._prepared]
        for start in range(0, len(texts) if self.tokenizer is not None else 0, _BATCH):
            batch = texts[start : start + _BATCH]
            lists, bos = tokenise(self.tokenizer, batch, special_tokens), [self.tokenizer.bos_token_id] * 2
            arrays = [np.frombuffer(array.array("i", ids), np.int32) for ids in lists]
            if np.concatenate(arrays).max(initial=0) < self.vocabulary:  # Else `encode` has more to do, as for two BOS.
                pairs = zip(batch, lists, arrays, strict=True)
                self._prepared |= {(text, special_tokens): found for text, ids, found in pairs if ids[:2] != bos}

    def share_prepared(self, other: "PromptEncoder", texts: Iterable[str], special_tokens: bool) -> None:
        """Take the ids that `other`, which has the same tokenizer and vocabulary, has prepared for `texts`."""
        keys = ((text, special_tokens) for text in texts)
        self._prepared |= {key: other._prepared[key] for key in keys if key in other._prepared}

    def forget(self) -> None:
        """Drop what `prepare` has kept."""
        self._prepared.clear()

    def opening(self, what: str) -> Array:
        """The token that stands before a text that has no context: BOS, or failing that EOS."""
        tokenizer = self.need_tokenizer(f"Text, as in {what},")
        if (first := tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id) is None:
            raise ModelingError(f"The first token of {what} needs one before it, and there is neither BOS nor EOS.")
        return self.ids([first], what)

    @cached_property
    def appended(self) -> int:
        """How many special tokens the tokenizer puts after a text."""
        marked, bare = (self.tokenizer("a", add_special_tokens=special)["input_ids"] for special in (True, False))
        return next((n for n in range(len(marked)) if marked[: len(marked) - n][-1:] == bare[-1:]), 0)

    def need_tokenizer(self, purpose: str) -> Any:
        if self.tokenizer is None:
            raise ModelingError(f"{purpose} needs a tokenizer, and this model has none. Token ids work without one.")
        return self.tokenizer

    def encode(self, prompt: Prompt, what: str, special_tokens: bool = True) -> Array:
        """The ids of a prompt, with no check of length. Text gets the tokenizer's special tokens, but no second BOS."""
        if isinstance(prompt, str):
            if (ids := self._prepared.get((prompt, special_tokens))) is not None:
                return ids
            tokenizer = self.need_tokenizer(f"Text, as in {what},")
            if lone := SURROGATE.search(prompt):
                raise ModelingError(f"{what} is not valid Unicode: it has a lone surrogate at {lone.start()}.")
            ids = np.array(tokenise(tokenizer, [prompt], special_tokens)[0])
            doubled = special_tokens and len(ids) > 1 and ids[0] == ids[1] == tokenizer.bos_token_id
            if doubled and ids.tolist() != tokenise(tokenizer, [prompt], False)[0]:
                ids = ids[1:]
            prompt = ids
        return self.ids(prompt, what)

    def unclosed(self, prompt: Prompt, what: str) -> Array:
        """As `encode`, but without the EOS that some tokenizers put after a text."""
        ids = self.encode(prompt, what)
        return ids[: len(ids) - self.appended] if isinstance(prompt, str) else ids

    def ids(self, values: Any, what: str) -> Array:
        if is_messages(values):
            raise ModelingError(f"{what} is a list of messages. Those go to chat or stream.")
        return checked_ids(values, self.vocabulary, what, or_text=True)

    def fitting(self, ids: Array, what: str) -> Array:
        """`ids`, unless they are empty or longer than the context."""
        if not len(ids):
            raise ModelingError(f"{what} is empty: the model needs at least one token.")
        if len(ids) > self.context:
            raise ModelingError(
                f"{what} has {len(ids)} tokens, more than the model's context length of {self.context}."
            )
        return ids

    def refuse_oversized(self, prompt: Any, what: str) -> None:
        """Refuse a text that is far too long for the context without tokenising all of it."""
        if not isinstance(prompt, str) or len(prompt) <= max(_PIECE, self.context) or SURROGATE.search(prompt):
            return
        count = 0
        for start in range(0, len(prompt) - _PIECE, _PIECE):
            # A cut through a word adds a few tokens.
            count += len(self.encode(prompt[start : start + _PIECE], what, special_tokens=False)) - 64
            if count > self.context:
                raise ModelingError(
                    f"{what} has {len(prompt):,} characters, and more tokens than the model's context length of "
                    f"{self.context}."
                )

    def prompt(self, prompt: Prompt, what: str, special_tokens: bool = True) -> Array:
        """The ids of a prompt that the model can take."""
        if isinstance(prompt, str) and not prompt:
            raise ModelingError(f"{what} is empty.")
        self.refuse_oversized(prompt, what)
        return self.fitting(self.encode(prompt, what, special_tokens), what)

    def prompts(self, prompts: Sequence[Prompt], names: Sequence[str]) -> list[Array]:
        """As `prompt` for each, with the texts tokenised in batches."""
        self.prepare(text for text in prompts if isinstance(text, str) and len(text) <= _PIECE)
        try:
            return [self.prompt(prompt, what) for prompt, what in zip(prompts, names, strict=True)]
        finally:
            self.forget()

    def conversation(self, messages: Messages, variables: Mapping[str, Any], what: str = "the conversation") -> Array:
        """The ids of a conversation, up to the assistant's next token. `variables` go to the chat template."""
        return self.encode_rendered(self.render_conversations([messages], variables, [what]), [what])[0]

    def render_conversations(
        self, conversations: Sequence[Messages], variables: Mapping[str, Any], names: Sequence[str]
    ) -> Sequence[str | Array]:
        """The text of each conversation, or with images its ids."""
        tokenizer, roles = self.need_tokenizer("Chat"), list(map(plain_roles, conversations))
        if all(roles):
            for index in map(roles.index, dict.fromkeys(roles)):
                self._checked(conversations[index], variables, names[index])
            texts = render_plain(tokenizer, conversations, add_generation_prompt=True, **variables)
            if texts and max(map(len, texts)) <= _PIECE:
                return texts
        return [
            self._rendered(self._checked(messages, variables, what), what, **ending, **variables)
            for (messages, ending), what in zip(map(at_next_token, conversations), names, strict=True)
        ]

    def encode_rendered(self, rendered: Sequence[Any], names: Sequence[str]) -> list[Array]:
        tokenizer, encoded = self.tokenizer, []
        self.prepare(rendered if rendered[1:] else (), special_tokens=False)
        for text, what in zip(rendered, names, strict=True):
            ids = self.encode(text, what, special_tokens=False) if isinstance(text, str) else text
            if self.image_encoder and (bos := tokenizer.bos_token_id) is not None and ids[:1].tolist() != [bos]:
                # Unlike a tokenizer, a processor opens a conversation as any text, if the template has not.
                ids = np.insert(ids, 0, bos) if tokenizer("a")["input_ids"][0] == bos else ids
            encoded.append(self.fitting(ids, what))
        self.forget()
        return encoded

    def render_whole(self, messages: Messages, what: str) -> str | Array:
        """The text of a finished conversation, or with images its ids."""
        return self._rendered(self._checked(messages, {}, what), what)

    def _checked(self, messages: Messages, variables: Mapping[str, Any], what: str) -> Messages:
        messages = with_template_keys(self.need_tokenizer("Chat"), messages, variables, what)
        refuse_unread(self.tokenizer, variables)
        return messages

    def messages(self, messages: Messages, what: str, /, **arguments: Any) -> Array:
        """The ids of `messages`, rendered with the `arguments` of `apply_chat_template`, at any length."""
        text = self._rendered(messages, what, **arguments)
        return self.encode(text, what, special_tokens=False) if isinstance(text, str) else text

    def _rendered(self, messages: Messages, what: str, /, **arguments: Any) -> str | Array:
        """The text of `messages`, or with images their ids."""
        if not (parts := image_parts(messages, what)):
            text = render(self.need_tokenizer("Chat"), messages, **arguments)
            self.refuse_oversized(text, what)
            return self._reader.opening + text if self._reader else text
        text, images = self._expanded(partial(render, messages=messages, **arguments), parts, what)
        return self.keyed(ids_with_placeholders(self.tokenizer, text, images[0].token_id), images, what)

    def marked_messages(self, messages: Messages, what: str, /, **arguments: Any) -> tuple[Array, Array]:
        """As `messages`, with a mask of the tokens that lie within the template's generation markers."""
        if not (parts := image_parts(messages, what)):
            self.refuse_oversized(render(self.tokenizer, messages, **arguments), what)
            ids, marks = assistant_tokens(self.tokenizer, messages, **arguments)
            return self.ids(ids, what), np.array(marks, bool)
        text, images = self._expanded(partial(render_marked, messages=messages, **arguments), parts, what)
        found, mask = marked_tokens(self.tokenizer, text)
        return self.keyed(found, images, what), mask

    def _expanded(
        self, rendered: Callable[[Any], str], parts: Sequence[Mapping[str, Any]], what: str
    ) -> tuple[str, list[Image]]:
        usable(self.image_encoder, what)
        assert self._reader
        text = rendered(self.need_tokenizer("Chat"))
        if SURROGATE.search(text):
            raise ModelingError(f"{what} is not valid Unicode: it has a lone surrogate.")
        self.refuse_oversized(text, what)
        return self._reader.expand(text, parts, what)

    def prepare_images(self, conversations: Iterable[Any]) -> None:
        if self._reader and self.image_encoder and not self.image_encoder.refusals:
            self._reader.prepare(conversations)

    def keyed(self, ids: Array, images: Sequence[Image], what: str) -> Array:
        """`ids` with the keys of `images` in place of their placeholder tokens."""
        checked_ids(np.where(ids == images[0].token_id, 0, ids), self.vocabulary, what)
        self.images |= {image.key: image for image in images}
        return with_keys(ids, images, what)

    def token_ids(self, tokens: Array) -> Array:
        """Encoded `tokens` with placeholder tokens in place of image keys, as the tokenizer knows them."""
        return token_ids(tokens, self.images)


class Texts(NamedTuple):
    """What a call is about to encode. Whoever runs many calls may have it tokenised with theirs, in another thread."""

    encoder: PromptEncoder
    inputs: Sequence[Any]
    special_tokens: bool

    @property
    def short_ones(self) -> list[str]:
        return [text for text in self.inputs if isinstance(text, str) and len(text) <= _PIECE]


def prepare_together(of_calls: Iterable[Texts]) -> None:
    groups: dict[tuple[int, int, bool], list[Texts]] = {}
    for texts in of_calls:
        groups.setdefault((id(texts.encoder.tokenizer), texts.encoder.vocabulary, texts.special_tokens), []).append(
            texts
        )
    for (_, _, special_tokens), group in groups.items():
        first = group[0].encoder
        first.prepare((text for texts in group for text in texts.short_ones), special_tokens)
        for texts in group[1:]:
            texts.encoder.share_prepared(first, texts.short_ones, special_tokens)


def prepare_each(encoders: Sequence[PromptEncoder], inputs: Sequence[Any], special_tokens: bool = True) -> None:
    """Tokenise the texts among `inputs` in batches, each ahead of its encoder's `encode`."""
    for encoder in dict.fromkeys(encoders):
        given = [text for owner, text in zip(encoders, inputs, strict=True) if owner is encoder]
        encoder.prepare(Texts(encoder, given, special_tokens).short_ones, special_tokens)


def encode_each(
    encoders: Sequence[PromptEncoder],
    inputs: Sequence[Any],
    names: Sequence[str],
    variables: Mapping[str, Any] | None = None,
) -> Generator[Texts, None, list[Array]]:
    """The ids of each prompt, or with the chat template's `variables` of each conversation. They go in batches."""
    indices: dict[PromptEncoder, list[int]] = {}
    for index, encoder in enumerate(encoders):
        indices.setdefault(encoder, []).append(index)
    encoded: dict[int, Array] = {}
    for encoder, of_encoder in indices.items():
        for start in range(0, len(of_encoder), _BATCH):
            batch = of_encoder[start : start + _BATCH]
            given, what = [inputs[i] for i in batch], [names[i] for i in batch]
            texts = given if variables is None else encoder.render_conversations(given, variables, what)
            if any(isinstance(text, str) for text in texts):
                yield Texts(encoder, texts, special_tokens=variables is None)
            ids = encoder.prompts(texts, what) if variables is None else encoder.encode_rendered(texts, what)
            encoded.update(zip(batch, ids, strict=True))
    return [encoded[index] for index in range(len(inputs))]
