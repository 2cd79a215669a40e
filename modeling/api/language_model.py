"""The object that `from_pretrained` returns."""

import copy
import gc
import os
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn, Self, TypeVar, Unpack, cast

import torch

from modeling import checks
from modeling.api import calls, completion, scoring
from modeling.api.adapters import ACTIVE, AdapterChoice, NamedAdapters
from modeling.api.async_calls import AsyncCalls, AsyncStream
from modeling.api.calls import Call
from modeling.api.classification import classify, refuse_classifiers
from modeling.api.completion import Completion
from modeling.api.embedding import chosen_prompt, embed
from modeling.api.explain import acceptance_lines
from modeling.api.hf.forward import forward
from modeling.api.hf.generate import generate
from modeling.api.hf.generation_config import GenerateSettings, config_values
from modeling.api.hf.images import take_image_inputs
from modeling.api.hf.module import ModuleMethods
from modeling.api.hf.padding import Padded, integer_matrix, unpad
from modeling.api.hf.unimplemented import refuse_unimplemented
from modeling.api.perplexity import Perplexity, perplexity
from modeling.api.scoring import Score
from modeling.api.streams import Stream, StreamedText
from modeling.api.text.boundary import encode_pairs
from modeling.api.text.chat_template import Messages, is_messages, take_template_variables
from modeling.api.text.prompts import Prompt, PromptEncoder, as_list, encode_each
from modeling.arrays import Array
from modeling.engine.engine import Engine
from modeling.engine.limits import check_fits
from modeling.engine.multimodal.inputs import vision_tower
from modeling.engine.multimodal.prompt import find_images
from modeling.engine.request import Request
from modeling.engine.scheduling.scheduler import Stats
from modeling.errors import ModelingError, cannot_pickle, unknown
from modeling.interrupts import interruptible
from modeling.layers import CausalLM
from modeling.layers.model import is_classifier
from modeling.loading.generation import token_ids
from modeling.loading.heads import read_value_head
from modeling.loading.quantised.formats import format_of
from modeling.loading.source import Source
from modeling.loading.targets import describe_unused
from modeling.loading.update import Update
from modeling.options.sampling import ChatKeywords, CompletionKeywords

T = TypeVar("T")


class LockedModel(NamedTuple):
    """A model that no other thread can change. Calls name `adapter`, since the active one may still be switched."""

    adapter: str | None
    prompts: PromptEncoder
    check_cache: Callable[[Array, int], None]
    """Refuses a prompt that, with so many new tokens, does not fit in the KV cache."""
    check_unchanged: Callable[[], None]
    """Raises if the weights were written to directly, which nothing can hold back."""
    requests: Callable[[Sequence[Array], Mapping[str, Any]], list[Request]]
    """The requests that `complete` would make of encoded prompts and options, for a caller that steps the engine."""


class Internals:
    """What evaluation, batch jobs and the integrations use of a `LanguageModel` beyond its public calls.

    It is not released. `complete`, `chat`, `embed` and `classify` give the `Call` behind the method of that name.
    """

    def __init__(self, lm: "LanguageModel") -> None:
        self.engine, self.adapters = lm._engine, lm._adapters
        self.complete, self.chat, self.embed, self.classify = lm._complete, lm._chat, lm._embed, lm._classify
        self.async_calls, self._requests = lm._async_calls, lm._requests

    @contextmanager
    def hold(self) -> Iterator[LockedModel]:
        """Meanwhile, a thread that would change the weights, the loaded adapters or the tokenizer waits."""

        def check_cache(prompt: Array, new_tokens: int) -> None:
            check_fits(Request(prompt, new_tokens, images=find_images(prompt, prompts.images)), self.engine.layout)

        def weights_version() -> int:
            with self.engine.exclusive():
                self.engine.notice_weights()
                return self.engine.weights_version

        def check_unchanged() -> None:
            if weights_version() != version:
                raise ModelingError("The model's weights were changed during the evaluation. Run it again.")

        def requests(encoded: Sequence[Array], options: Mapping[str, Any]) -> list[Request]:
            return self._requests([prompts] * len(encoded), encoded, options)

        with self.adapters.gate.hold():
            name, version = self.adapters.active, weights_version()
            prompts = self.adapters.one(name)
            yield LockedModel(name, prompts, check_cache, check_unchanged, requests)


def internals(lm: "LanguageModel") -> Internals:
    """Raises unless the model is open and has an LM head."""
    _ = lm._engine_with_head
    return Internals(lm)


class LanguageModel(ModuleMethods):
    """A loaded model with its KV cache. Make one with `from_pretrained` or `from_config`. Any thread may call it.

    `adapter=` takes a name, None for the base, or a list with one of these for each request. Left out, it means the
    active adapter. `progress=True` shows a progress bar.
    """

    def __init__(self, engine: Engine, adapters: NamedAdapters, generation_config: Any, report: str, name: str) -> None:
        self.config, self.generation_config = engine.model.config, generation_config
        self.device, self.dtype = engine.device.torch, engine.layout.dtype
        self.name_or_path = name
        vision = engine.model.vision
        self.input_modalities = ("image", "text") if vision and not vision.refusal else ("text",)
        self._open_engine: Engine | None = engine
        self._adapters = adapters
        self._async_calls = AsyncCalls(engine)
        self._stats = engine.stats
        self._report = report
        self._updated: list[str] = []

    @property
    def _engine_even_asleep(self) -> Engine:
        if self._open_engine is None:
            raise ModelingError("This model has been closed.")
        return self._open_engine

    @property
    def _engine(self) -> Engine:
        self._engine_even_asleep.memory.check_awake()
        return self._engine_even_asleep

    @property
    def _engine_with_head(self) -> Engine:
        """The engine, for a call that needs logits."""
        if self._engine.model.lm_head is None:
            use = "classify or embed" if is_classifier(self.config) else "embed"
            raise ModelingError(f"{self.name_or_path} stores no lm_head.weight, so it can only {use}.")
        return self._engine

    @property
    def model(self) -> CausalLM:
        """The `nn.Module` of the base model, without any adapter."""
        self._engine.expect_untracked_writes()
        return self._engine.model

    @property
    def tokenizer(self) -> Any:
        """A transformers tokenizer, or None if the folder has none. It may be replaced."""
        return self._adapters.one().tokenizer

    @tokenizer.setter
    @interruptible
    def tokenizer(self, tokenizer: Any) -> None:
        if tokenizer is not None and not (callable(tokenizer) and hasattr(tokenizer, "decode")):
            raise ModelingError(f"tokenizer must be a transformers tokenizer or None, not {tokenizer!r:.60}.")
        self._adapters.set_tokenizer(tokenizer)

    @property
    def processor(self) -> Any:
        """A transformers processor for images, or None if the model or its folder has none. It may be replaced."""
        return self._adapters.processor(self._adapters.active)

    @processor.setter
    @interruptible
    def processor(self, processor: Any) -> None:
        if self._engine.model.vision is None or not hasattr(processor, "image_processor"):
            raise ModelingError("processor must be a transformers processor, and the model one that takes images.")
        self._adapters.set_processor(processor)

    @property
    def stats(self) -> Stats:
        """Counts of requests, tokens, cache hits, preemptions and drafts since loading."""
        return copy.copy(self._stats)

    def explain(self) -> str:
        """What was loaded, what runs each group of layers, why, and in how much memory."""
        return "\n".join([self._report, *acceptance_lines(self.stats), *self._updated, *self._adapters.describe()])

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        *,
        adapter: AdapterChoice = ACTIVE,
        **options: Any,
    ) -> Any:
        """`.logits` and `.loss`, shaped as in transformers. Positions are taken from the mask."""
        images = take_image_inputs(self._engine, options)
        options = refuse_unimplemented(options)
        batch = self._unpad(input_ids, attention_mask, adapter, images)
        return forward(self._engine_with_head, batch, labels, self.dtype, options)

    __call__ = forward

    def generate(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        *,
        adapter: AdapterChoice = ACTIVE,
        **options: Any,
    ) -> Any:
        """Prompt plus output, as in transformers, following `generation_config`."""
        input_ids = options.pop("inputs", None) if input_ids is None else input_ids
        images = take_image_inputs(self._engine, options)
        settings = GenerateSettings(self.generation_config, options)
        if attention_mask is None and settings.pad_shows_padding:
            attention_mask = integer_matrix("input_ids", input_ids) != settings.pad
        batch = self._unpad(input_ids, attention_mask, adapter, images)
        return generate(self._engine_with_head, batch, settings, self.tokenizer)

    def complete(
        self,
        prompts: Sequence[Prompt],
        *,
        adapter: AdapterChoice = ACTIVE,
        progress: bool = False,
        **options: Unpack[CompletionKeywords],
    ) -> list[Completion]:
        """Continue each prompt, given as text or ids. Greedy unless `temperature` is set."""
        return self._run(self._complete(prompts, adapter, options), progress)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        *,
        adapter: AdapterChoice = ACTIVE,
        progress: bool = False,
        **options: Unpack[ChatKeywords],
    ) -> Any:
        """The assistant's next message, through the chat template: a `Completion`, or for several a list of them.

        If the last message is the assistant's, it is continued, and the result holds only what was added.
        """
        return self._run(self._chat(messages, adapter, options), progress)

    def stream(
        self, prompt: Prompt | Messages, *, adapter: AdapterChoice = ACTIVE, **options: Unpack[ChatKeywords]
    ) -> Stream:
        """Pieces of text as they come. At the end, the stream has a `.completion`. Dropping it ends the request."""
        return Stream(self._engine, self._streamed_text(prompt, adapter, options))

    @checks.keywords
    def score(
        self,
        pairs: Sequence[tuple[Prompt, Prompt]],
        *,
        adapter: AdapterChoice = ACTIVE,
        boundary: str = "joint",
        progress: bool = False,
    ) -> list[Score]:
        """The log-probability of each (context, continuation), given as text or ids.

        With `boundary="joint"` a token that spans the join is scored. "lm-eval" follows that harness instead.
        """
        return self._run(self._score(pairs, adapter, boundary), progress)

    async def acomplete(
        self,
        prompts: Sequence[Prompt],
        *,
        adapter: AdapterChoice = ACTIVE,
        progress: bool = False,
        **options: Unpack[CompletionKeywords],
    ) -> list[Completion]:
        """`complete` for asyncio. Concurrent calls share their steps, and cancelling one ends its requests."""
        return await self._arun(self._complete(prompts, self._pinned(adapter), options), progress)

    async def achat(
        self,
        messages: Messages | Sequence[Messages],
        *,
        adapter: AdapterChoice = ACTIVE,
        progress: bool = False,
        **options: Unpack[ChatKeywords],
    ) -> Any:
        """`chat` for asyncio."""
        return await self._arun(self._chat(messages, self._pinned(adapter), options), progress)

    def astream(
        self, prompt: Prompt | Messages, *, adapter: AdapterChoice = ACTIVE, **options: Unpack[ChatKeywords]
    ) -> AsyncStream:
        """`stream` for `async for`."""
        return AsyncStream(self._async_calls, partial(self._streamed_text, prompt, self._pinned(adapter), options))

    async def ascore(
        self,
        pairs: Sequence[tuple[Prompt, Prompt]],
        *,
        adapter: AdapterChoice = ACTIVE,
        boundary: str = "joint",
        progress: bool = False,
        **unknown_options: Any,
    ) -> list[Score]:
        """`score` for asyncio."""
        for name in unknown_options:
            raise unknown("option", name, ["adapter", "boundary", "progress"])
        return await self._arun(self._score(pairs, self._pinned(adapter), boundary), progress)

    @checks.keywords
    def perplexity(
        self,
        texts: Sequence[Prompt],
        window: int | None = None,
        stride: int | None = None,
        *,
        adapter: AdapterChoice = ACTIVE,
        progress: bool = False,
    ) -> Perplexity:
        """Each token is scored once, after at most `window` others. Windows advance by `stride` tokens.

        All of a text is scored, from the BOS on. Of a list of ids, the first is only context.
        """
        texts = as_list(texts, "texts")
        encoders = self._encoders(adapter, len(texts))
        return self._run(perplexity(self._engine_with_head, encoders, texts, window, stride), progress)

    @checks.keywords
    def embed(
        self,
        texts: Sequence[Prompt],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        adapter: AdapterChoice = ACTIVE,
        progress: bool = False,
    ) -> torch.Tensor:
        """Float32 [texts, dimensions]: what sentence-transformers gives for its folders, and for others the last
        token's final hidden state at length 1. A text follows `prompt`, or the folder's prompt of `prompt_name`.
        """
        return self._run(self._embed(texts, adapter, prompt, prompt_name), progress)

    @checks.keywords
    def classify(
        self, inputs: Sequence[Prompt | Messages], *, adapter: AdapterChoice = ACTIVE, progress: bool = False
    ) -> torch.Tensor:
        """A reward model's or classifier's logits for texts, ids or conversations: float32 [inputs, labels]."""
        return self._run(self._classify(inputs, adapter), progress)

    @property
    def adapters(self) -> list[str]:
        """The names of the loaded adapters."""
        return self._adapters.names

    @property
    def active_adapter(self) -> str | None:
        return self._adapters.active

    @interruptible
    @checks.keywords
    def load_adapter(
        self,
        path_or_mapping: str | os.PathLike[str] | Mapping[str, torch.Tensor],
        name: str | None = None,
        config: Any = None,
        merge: bool = False,
        *,
        revision: str | None = None,
        subfolder: str = "",
    ) -> str:
        """Load and activate a PEFT adapter, replacing any of that name. Returns the name: "default" if none is given.

        Tensors need `config`. With `merge`, the adapter costs no time, but holds a copy of each weight that it targets.
        """
        name = "default" if name is None else name
        self._adapters.load(self._adapters.locate(path_or_mapping, revision, subfolder), name, config, merge)
        return name

    @interruptible
    @checks.keywords
    def set_adapter(self, name: str | None) -> None:
        """Choose the adapter for calls that name none. None is the base."""
        self._adapters.activate(name)

    @interruptible
    @checks.keywords
    def unload_adapter(self, name: str) -> None:
        """Free an adapter. If it was active, the base is now."""
        self._adapters.unload(name)

    @interruptible
    @checks.keywords
    def update_weights(
        self,
        folder_or_mapping: str | os.PathLike[str] | Mapping[str, torch.Tensor],
        *,
        revision: str | None = None,
        subfolder: str = "",
    ) -> None:
        """Overwrite the base weights, all or nothing. A mapping may be partial. Loaded adapters stay on top."""
        engine = self._engine
        with self._adapters.gate.change(), engine.exclusive():
            with engine.fail_together("update_weights"):
                engine.memory.check_awake()
                if not isinstance(folder_or_mapping, str | os.PathLike | Mapping):
                    raise ModelingError(
                        "update_weights takes a folder, a hub id or a mapping such as model.state_dict(), "
                        f"not a {type(folder_or_mapping).__name__}."
                    )
                weights = self._adapters.locate(folder_or_mapping, revision, subfolder)
                update = Update(engine.model, weights, engine.device, vision_tower(engine))
                value_head = read_value_head(weights, engine.model)
            try:
                engine.overwrite_weights(update.apply, weights.keys() if isinstance(weights, Mapping) else None)
                engine.memory.missing_weights &= update.untouched
                if value_head or isinstance(weights, Source):
                    self._adapters.set_base_value_head(value_head)
            finally:
                self._updated = [f"weights: updated from {weights if isinstance(weights, Source) else 'memory'}"]
                self._updated += [describe_unused(update.unused)] if update.unused else []

    @interruptible
    def flush_cache(self) -> None:
        """Forget all that was computed from the weights, such as cached prefixes."""
        with self._engine.exclusive():
            self._engine.notice_weights(changed=True)

    @interruptible
    @checks.keywords
    def sleep(self, keep_weights: bool = True) -> None:
        """Give the device's memory back until `wake`. The weights wait on the host, and cached prefixes are lost.

        Without `keep_weights` they are dropped, and `update_weights` must bring all of them after waking.
        """
        engine = self._engine_even_asleep
        if not checks.flag("keep_weights", keep_weights) and format_of(self.config):
            raise ModelingError("update_weights cannot refill a quantised checkpoint, so sleep must keep its weights.")
        with self._adapters.gate.change(), engine.exclusive(), engine.fail_together("sleep"):
            engine.sleep(keep_weights)

    @interruptible
    def wake(self) -> None:
        """Take the memory again. No kernel is compiled; CUDA graphs are captured anew as they are needed."""
        engine = self._engine_even_asleep
        with engine.exclusive(), engine.fail_together("wake"):
            engine.memory.restore()

    @interruptible
    def close(self) -> None:
        """Return the memory of the weights, the KV cache and the CUDA graphs. The model is unusable afterwards."""
        if engine := self._open_engine:
            engine.close()
            self._open_engine = None
            gc.collect()
            engine.device.release()

    def __reduce__(self) -> NoReturn:
        raise cannot_pickle("A LanguageModel")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, call: Call[T], progress: bool) -> T:
        return calls.run(self._engine, call, checks.flag("progress", progress))

    async def _arun(self, call: Call[T], progress: bool) -> T:
        return await self._async_calls.run(call, checks.flag("progress", progress))

    def _pinned(self, adapter: AdapterChoice) -> AdapterChoice:
        """The adapter that is active now, for a call that another thread starts later."""
        return self._adapters.active if adapter is ACTIVE else adapter

    def _complete(self, prompts: Any, adapter: AdapterChoice, options: Mapping[str, Any]) -> Call[list[Completion]]:
        prompts = as_list(prompts, "prompts")
        encoders = self._encoders(adapter, len(prompts))
        encoded = yield from encode_each(encoders, prompts, [f"prompt {i}" for i in range(len(prompts))])
        return (yield from completion.complete(encoders, self._requests(encoders, encoded, options)))

    def _chat(self, messages: Any, adapter: AdapterChoice, options: Mapping[str, Any]) -> Call[Any]:
        variables = take_template_variables(options := dict(options))
        several = isinstance(messages, list | tuple) and bool(messages) and isinstance(messages[0], list | tuple)
        conversations = cast(Sequence[Messages], messages if several else [messages])
        encoders = self._encoders(adapter, len(conversations))
        for encoder in dict.fromkeys(encoders):
            encoder.prepare_images(
                messages for other, messages in zip(encoders, conversations, strict=True) if other is encoder
            )
        names = [f"conversation {i}" for i in range(len(conversations))] if several else ["the conversation"]
        encoded = yield from encode_each(encoders, conversations, names, variables)
        requests = self._requests(encoders, encoded, options)
        completions = yield from completion.complete(encoders, requests, variables.get("tools"))
        return completions if several or len(completions) > 1 else completions[0]

    def _streamed_text(self, prompt: Any, adapter: AdapterChoice, options: Mapping[str, Any]) -> StreamedText:
        (encoder,) = self._encoders(adapter, 1)
        variables = take_template_variables(options := dict(options))
        if is_messages(prompt):
            tokens = encoder.conversation(prompt, variables, "the conversation")
        elif variables:
            raise ModelingError(f"{next(iter(variables))} goes to the chat template, so it needs a list of messages.")
        else:
            tokens = encoder.prompt(prompt, "the prompt")
        (request,) = self._requests([encoder], [tokens], options, stream=True)
        return StreamedText(request, encoder.tokenizer, variables.get("tools"))

    def _score(self, pairs: Any, adapter: AdapterChoice, boundary: str) -> Call[list[Score]]:
        pairs = as_list(pairs, "pairs")
        encoders = self._encoders(adapter, len(pairs))
        sequences = encode_pairs(encoders, pairs, boundary)
        images = dict(ChainMap(*(encoder.images for encoder in set(encoders))))
        return (yield from scoring.score(self._engine_with_head, sequences, images))

    def _embed(self, texts: Any, adapter: AdapterChoice, prompt: str | None, name: str | None) -> Call[torch.Tensor]:
        texts = as_list(texts, "texts")
        encoders, recipe = self._adapters.each(adapter, len(texts)), self._adapters.embedding_recipe(adapter)
        return (yield from embed(self._engine, encoders, texts, recipe, chosen_prompt(recipe, prompt, name)))

    def _classify(self, inputs: Any, adapter: AdapterChoice) -> Call[torch.Tensor]:
        inputs = as_list(inputs, "inputs")
        return (
            yield from classify(
                self._engine, self._adapters.each(adapter, len(inputs)), inputs, self._adapters.value_heads()
            )
        )

    def _encoders(self, adapter: AdapterChoice, count: int) -> list[PromptEncoder]:
        """The prompt encoders of `count` requests that need the logits of tokens."""
        encoders = self._adapters.each(adapter, count)
        refuse_classifiers(self._engine, encoders)
        return encoders

    def _unpad(self, input_ids: Any, attention_mask: Any, adapter: AdapterChoice, images: Mapping[str, Any]) -> Padded:
        ids = integer_matrix("input_ids", input_ids)
        return unpad(self._engine, self._encoders(adapter, len(ids)), ids, attention_mask, images)

    def _requests(
        self,
        encoders: Sequence[PromptEncoder],
        encoded: Sequence[Any],
        options: Mapping[str, Any],
        stream: bool = False,
    ) -> list[Request]:
        eos = token_ids(config_values(self.generation_config).get("eos_token_id"), "eos_token_id")
        return completion.make_requests(self._engine_with_head, encoders, encoded, eos, options, stream)
