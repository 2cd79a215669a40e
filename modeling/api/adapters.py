"""A model's loaded PEFT adapters by name, each with the tokenizer, processor and EOS ids that it brings."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any, TypeAlias, cast

import torch

from modeling import checks
from modeling.api.change_gate import ChangeGate
from modeling.api.text.prompts import PromptEncoder
from modeling.cache.layout import format_bytes
from modeling.engine.engine import Engine
from modeling.engine.multimodal.inputs import image_encoder, vision_tower
from modeling.errors import ModelingError, unknown
from modeling.loading.generation import config_eos, stored_eos
from modeling.loading.heads import ValueHead, read_value_head
from modeling.loading.sentence_transformers import MODULES, EmbeddingRecipe, read_recipe
from modeling.loading.source import Source
from modeling.loading.targets import describe_unused
from modeling.loading.tokenizers.tokenizer import load_tokenizer, tokenize_alike, with_chat_files
from modeling.loading.vision.processor import PROCESSOR_FILES, StoredProcessor, has_processor
from modeling.lora.adapter import build_adapter, merged_bytes
from modeling.lora.files import AdapterFiles, names_same_model, open_adapter
from modeling.lora.folders import AS_ADAPTER, trained_files
from modeling.lora.merge import merge_into
from modeling.lora.tensors import place_adapter
from modeling.options.loading import LoadOptions


class Active(Enum):
    """The default of `adapter=`, since None means the base."""

    ADAPTER = "the active adapter"

    def __repr__(self) -> str:
        return "ACTIVE"


ACTIVE = Active.ADAPTER
AdapterChoice: TypeAlias = Active | str | Sequence[str | None] | None


@dataclass
class _Entry:
    slot: int
    vocabulary: int
    tokenizer: Any
    """None for an adapter that uses the base's."""
    eos: tuple[int, ...]
    """The EOS ids of the adapter's config files."""
    description: str = ""
    processor: Any = None
    """The folder's `StoredProcessor`, or the user's processor. None for an adapter that uses the base's."""
    recipe: EmbeddingRecipe | ModelingError | None = None
    value_head: ValueHead | None = None


def _recipe(source: Source | None) -> EmbeddingRecipe | ModelingError | None:
    return read_recipe(source) if source and MODULES in source else None


class NamedAdapters:
    """Loads, activates and unloads adapters.

    The name None is the base model. Calls get an adapter as the prompt encoder for it, since an adapter may bring
    tokens of its own.
    """

    def __init__(
        self, engine: Engine, tokenizer: Any, source: Source | None, base_name: str, options: LoadOptions
    ) -> None:
        self._engine, self._base_name = engine, base_name
        self.options = options
        """The options that the model was loaded with."""
        eos = config_eos(engine.model.config, tokenizer)
        base = _Entry(0, engine.model.vocab_size, tokenizer, eos, processor=self.stored_processor(source))
        base.recipe, base.value_head = _recipe(source), read_value_head(source, engine.model)
        self._entries: dict[str | None, _Entry] = {None: base}
        self.active: str | None = None
        self.gate = ChangeGate()

    @property
    def names(self) -> list[str]:
        return [name for name in list(self._entries) if name is not None]

    def describe(self) -> list[str]:
        return [f"adapter {n!r}{' (active)' * (n == self.active)}: {self._entries[n].description}" for n in self.names]

    def set_tokenizer(self, tokenizer: Any) -> None:
        with self.gate.change():
            entry = self._entries[self.active]
            (entry if entry.tokenizer is not None else self._entries[None]).tokenizer = tokenizer

    def processor(self, name: str | None) -> Any:
        processor = self._entry(name).processor or self._entries[None].processor
        return processor.build(self.one(name).tokenizer) if isinstance(processor, StoredProcessor) else processor

    def set_processor(self, processor: Any) -> None:
        with self.gate.change():
            entry = self._entries[self.active]
            (entry if entry.processor else self._entries[None]).processor = processor

    def stored_processor(self, source: Source | None) -> StoredProcessor | None:
        vision = self._engine.model.vision
        return (
            StoredProcessor(source, vision.raw["model_type"]) if vision and source and has_processor(source) else None
        )

    def _need_processor(self, name: str | None) -> Any:
        if (processor := self.processor(name)) is None:
            raise ModelingError(f"The model's folder has no {' or '.join(PROCESSOR_FILES)}. Set lm.processor.")
        return processor

    def embedding_recipe(self, adapter: AdapterChoice) -> EmbeddingRecipe:
        """That of the adapter's folder, or else of the base's."""
        names = adapter if isinstance(adapter, list | tuple) else [self.active if adapter is ACTIVE else adapter]
        recipe, *others = [self._entry(name).recipe or self._entries[None].recipe for name in names or [None]]
        if isinstance(recipe, ModelingError):
            raise ModelingError(str(recipe))
        if any(other is not recipe for other in others):
            raise ModelingError(f"An adapter with a {MODULES} of its own needs a call of embed to itself.")
        return recipe or EmbeddingRecipe()

    def set_base_eos(self, eos: tuple[int, ...]) -> None:
        self._entries[None].eos = eos

    def value_heads(self) -> dict[int, ValueHead | None]:
        """By slot: that of the adapter's folder, or else of the base's."""
        return {
            entry.slot: entry.value_head or self._entries[None].value_head for entry in list(self._entries.values())
        }

    def set_base_value_head(self, value_head: ValueHead | None) -> None:
        self._entries[None].value_head = value_head

    def one(self, adapter: AdapterChoice = ACTIVE) -> PromptEncoder:
        if isinstance(adapter, list | tuple):
            return self.each(adapter, 1)[0]
        entry = self._entry(name := cast(str | None, self.active if adapter is ACTIVE else adapter))
        tokenizer = self._entries[None].tokenizer if entry.tokenizer is None else entry.tokenizer
        images = (image_encoder(self._engine), partial(self._need_processor, name))
        return PromptEncoder(tokenizer, entry.vocabulary, self._engine.context, entry.slot, entry.eos, *images)

    def each(self, adapter: AdapterChoice, count: int) -> list[PromptEncoder]:
        """The prompt encoders of `count` requests. Requests with the same adapter get the same object."""
        if not isinstance(adapter, list | tuple):
            return [self.one(adapter)] * count
        if len(adapter) != count:
            raise ModelingError(f"adapter has {len(adapter)} names for {count} requests.")
        for name in adapter:
            self._entry(name)
        encoders = {name: self.one(name) for name in dict.fromkeys(adapter)}
        return [encoders[name] for name in adapter]

    def activate(self, name: str | None) -> None:
        with self._engine.exclusive():
            self._entry(name)
            self.active = name

    def locate(
        self, given: str | os.PathLike[str] | Mapping[str, Any], revision: str | None, subfolder: str | os.PathLike[str]
    ) -> Source | Mapping[str, Any]:
        """Tensors as they are, or a folder or hub id with the token and cache that the model was loaded with."""
        where = LoadOptions(revision=revision, subfolder=subfolder)
        if not isinstance(given, Mapping):
            return Source(given, where.revision, where.subfolder, **self.options.hub)
        if revision or subfolder:
            raise ModelingError("revision and subfolder apply to a folder or hub id, and not to tensors.")
        return given

    def load(self, adapter: Source | Mapping[str, Any], name: str, config: Any, merge: bool) -> None:
        if isinstance(adapter, Source) and config is None:
            adapter = trained_files(adapter, self.options.hub, AS_ADAPTER)
        files = open_adapter(adapter, config)
        self.add(files, name, merge)
        trained_on = files.config.base
        if files.source and self._base_name and trained_on and not names_same_model(str(trained_on), self._base_name):
            warnings.warn(
                f"{files.source} was trained on {trained_on}, but is applied to {self._base_name}.", stacklevel=3
            )

    def add(self, files: AdapterFiles, name: str, merge: bool = False, own_tokenizer: bool = True) -> None:
        """Nothing changes unless the whole adapter fits. Without `own_tokenizer`, that of its folder is not read."""
        if not isinstance(name, str) or not name:
            raise ModelingError(f"An adapter's name must be a non-empty string, not {name!r}.")
        engine = self._engine
        with self.gate.change(), engine.exclusive(), torch.inference_mode(False):
            engine.notice_weights()
            with engine.fail_together("load_adapter"):
                tensors = place_adapter(engine.model, files.config, files.tensors, vision_tower(engine))
                processor = self.stored_processor(files.source) if own_tokenizer else None
                needs_tokenizer = own_tokenizer or tensors.classifier is not None
                stored = load_tokenizer(files.source, engine.model.config) if needs_tokenizer and files.source else None
                tokenizer = self._adapter_tokenizer(files.source, stored) if own_tokenizer and files.source else None
                tensors.pad_token_id = getattr(stored, "pad_token_id", None)  # TRL gives a classifier this padding.
                value_head = read_value_head(files.source, engine.model)
                eos, recipe = (*self._entries[None].eos, *stored_eos(files.source)), _recipe(files.source)
                size = merged_bytes(engine.model, tensors) if checks.flag("merge", merge) else 0
                if size and size > engine.device.free_memory():
                    raise ModelingError(
                        f"merge=True keeps a merged copy of each targeted weight, {format_bytes(size)} in all, which "
                        "does not fit. Lower memory_fraction, or leave the adapter unmerged."
                    )
            adapter = build_adapter(engine.model, tensors, merge)
            description = (
                f"{len(tensors.factors)} LoRA weight(s), {'merged' if merge else 'unmerged'}; "
                f"{len(tensors.replaced) + len(tensors.tokens)} replaced; from {files.source or 'memory'}"
                f"{'; reaches the vision tower' * (tensors.tower is not None)}"
                f"{'; with a classification head' * (tensors.classifier is not None)}"
                f"{'; with its own tokenizer' * (tokenizer is not None)}"
                f"{f'; {describe_unused(tensors.unused)}' if tensors.unused else ''}"
            )
            old = self._entries.get(name)
            slot = engine.add_adapter(adapter)
            self._entries[name] = _Entry(
                slot, tensors.vocabulary, tokenizer, eos, description, processor, recipe, value_head
            )
            self.active = name
            if old:
                engine.remove_adapter(old.slot)

    def merge_into_base(self, files: AdapterFiles) -> None:
        """Make the adapter a part of the base, with its tokenizer, processor and EOS ids. No other may be loaded."""
        assert files.source
        engine, base, tower = self._engine, self._entries[None], vision_tower(self._engine)
        with engine.exclusive(), torch.inference_mode(False):
            with engine.fail_together("load_adapter"):
                tensors = place_adapter(engine.model, files.config, files.tensors, tower)
                stored = load_tokenizer(files.source, engine.model.config)
                base.tokenizer = self._adapter_tokenizer(files.source, stored) or base.tokenizer
                base.value_head = read_value_head(files.source, engine.model) or base.value_head
                base.processor = self.stored_processor(files.source) or base.processor
                base.eos, base.vocabulary = (*base.eos, *stored_eos(files.source)), tensors.vocabulary
            merge_into(engine.model, tower, tensors, str(files.source))
            engine.grow_vocabulary(tensors.vocabulary)
            engine.notice_weights(changed=True)

    def unload(self, name: str) -> None:
        with self.gate.change(), self._engine.exclusive():
            if name is None:
                raise unknown("adapter", name, self.names)
            slot = self._entry(name).slot
            self.active = None if self.active == name else self.active
            del self._entries[name]
            self._engine.remove_adapter(slot)

    def _adapter_tokenizer(self, source: Source, tokenizer: Any) -> Any:
        """What an adapter tokenises with, given its folder's `tokenizer`. None where the base's does the same."""
        base = self._entries[None].tokenizer
        if tokenizer is None:
            tokenizer = with_chat_files(base, source)
        elif not tokenizer.chat_template and base is not None:
            tokenizer.chat_template = base.chat_template
        return None if tokenizer is base or tokenize_alike(tokenizer, base) else tokenizer

    def _entry(self, name: Any) -> _Entry:
        if not isinstance(name, str | None) or name not in self._entries:
            raise unknown("adapter", name, self.names)
        return self._entries[name]
