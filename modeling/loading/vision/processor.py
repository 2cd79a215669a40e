"""A folder's processor, for images alone: transformers' own, with Pillow's backend where torchvision is missing."""

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from typing import Any

from modeling.errors import ModelingError
from modeling.loading.source import Source

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_VIDEO_FILE = "video_preprocessor_config.json"
_SAME_FOR_IMAGES = {"smolvlm": "idefics3"}
"""SmolVLM's processor differs only for video, but cannot do without its dependencies for that."""
_IMPORT_TORCHVISION = {"PixtralProcessor": "pixtral", "Gemma4Processor": "gemma4"}
"""Processors that import a helper from the torchvision backend, though the Pillow backend has it too."""


def need_extra() -> None:
    if importlib.util.find_spec("PIL") is None:
        raise ModelingError("Images need the package Pillow: install the extra `images`.")


def has_processor(source: Source) -> bool:
    return any(file in source for file in PROCESSOR_FILES)


class StoredProcessor:
    """A folder's settings, which are read at once. They are judged only when an image comes."""

    def __init__(self, source: Source, model_type: str) -> None:
        self._origin, self._model_type, self._built = str(source), model_type, None
        self._settings: list[dict[str, Any]] | ModelingError
        try:
            self._settings = [source.json(file) if file in source else {} for file in (*PROCESSOR_FILES, _VIDEO_FILE)]
        except ModelingError as error:
            self._settings = error

    def build(self, tokenizer: Any) -> Any:
        need_extra()
        if isinstance(self._settings, ModelingError):
            raise self._settings
        if tokenizer is None:
            raise ModelingError(f"The processor of {self._origin} needs a tokenizer, and the model has none.")
        if self._built is None or self._built.tokenizer is not tokenizer:
            settings, older, video = self._settings
            settings = settings | {"video_processor": settings.get("video_processor") or video}
            try:
                self._built = make_processor(
                    self._model_type, settings, settings.get("image_processor") or older, tokenizer
                )
            except Exception as error:  # transformers validates settings with errors of many kinds
                raise ModelingError(f"The processor of {self._origin} cannot be loaded: {error}") from error
        return self._built


def make_processor(
    model_type: str, settings: Mapping[str, Any], image_settings: Mapping[str, Any], tokenizer: Any
) -> Any:
    """transformers' processor. Its parts for video and audio only keep their settings, so that it can be saved."""
    from modeling.loading.vision.unused_processor import UnusedProcessor

    whole = _processor_class(model_type, settings.get("processor_class") or image_settings.get("processor_class"))
    parts = {"image_processor": _image_processor(model_type, image_settings), "tokenizer": tokenizer}
    lenient: Any = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})
    template = getattr(tokenizer, "image_chat_template", tokenizer.chat_template)
    parts = {
        name: parts[name]
        if name in parts
        else UnusedProcessor(settings.get(name) or parts["image_processor"].to_dict())
        for name in whole.get_attributes()
    }
    settings = {**settings, "chat_template": template}
    if hasattr(lenient, "from_dict"):
        processor = lenient.from_dict(settings, **parts)
    else:  # transformers 5.17
        processor = lenient.from_args_and_dict([*parts.values()], settings)
    processor.__class__ = whole
    return processor


def _processor_class(model_type: str, named: str | None) -> Any:
    import transformers
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    usual = PROCESSOR_MAPPING_NAMES.get(_SAME_FOR_IMAGES.get(model_type, model_type))
    if not (name := named if named in _IMPORT_TORCHVISION else usual or named):
        raise ModelingError("its settings name no processor_class.")
    if name not in _IMPORT_TORCHVISION or transformers.utils.is_torchvision_available():
        return getattr(transformers, name)
    family = _IMPORT_TORCHVISION[name]
    package = f"transformers.models.{family}"
    missing = f"{package}.image_processing_{family}"
    sys.modules[missing] = importlib.import_module(f"{package}.image_processing_pil_{family}")
    try:
        return getattr(importlib.import_module(f"{package}.processing_{family}"), name)
    finally:
        del sys.modules[missing]


def _image_processor(model_type: str, settings: Mapping[str, Any]) -> Any:
    """The image processor, on the backend that `AutoProcessor` would choose."""
    import transformers
    from transformers.models.auto import image_processing_auto as auto

    name = str(settings.get("image_processor_type")).removesuffix("Fast").removesuffix("Pil")
    if not hasattr(transformers, name):
        name = next(iter(auto.IMAGE_PROCESSOR_MAPPING_NAMES[model_type.removesuffix("_moe")].values()))
        name = name.removesuffix("Pil")
    takes_pil = (
        not transformers.utils.is_torchvision_available() or name in auto.DEFAULT_TO_PIL_BACKEND_IMAGE_PROCESSORS
    )
    if takes_pil and hasattr(transformers, f"{name}Pil"):
        name += "Pil"
    elif getattr(getattr(transformers, name), "is_dummy", False):
        raise ModelingError(f"transformers has {name} only for torchvision: install that.")
    # At the top level, some Pillow classes are stand-ins that ask for torchvision.
    module = importlib.import_module(getattr(transformers, name).__module__)
    return getattr(module, name).from_dict(dict(settings))
