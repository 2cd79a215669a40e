"""Finds the base that an adapter was trained on."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from modeling.errors import ModelingError
from modeling.loading.quantised.formats import declaration_in, parse_format
from modeling.loading.source import Source
from modeling.loading.weight_files import is_adapter
from modeling.lora.files import open_adapter, read_config
from modeling.lora.folders import FilteredSource, full_weights, has_full_weights, trained_files
from modeling.lora.provenance import Provenance, read_provenance
from modeling.options.loading import LoadOptions

MAX_STAGES = 16


class Base(NamedTuple):
    """Full weights, the adapters of earlier stages that are merged into them, and how they are then quantised."""

    weights: Source
    merged: tuple[Source, ...] = ()
    quantize: str | None = None
    rounding: Mapping[str, Any] | None = None
    """Set where the weights are only rounded as `quantize` says, and stay unpacked. See `Provenance.rounding`."""

    @property
    def folders(self) -> tuple[Source, ...]:
        """From the last stage back to the full weights."""
        return (*self.merged[::-1], self.weights)

    def __str__(self) -> str:
        return " + ".join(map(str, (self.weights, *self.merged)))

    def equals(self, other: "Base | None") -> bool:
        return other is not None and [*map(real_path, self.folders)] == [*map(real_path, other.folders)]

    def options(self, options: LoadOptions) -> LoadOptions:
        """The options that load it. The user's `quantize` wins."""
        return options.replace(quantize=options.quantize or (None if self.rounding else self.quantize))


def real_path(source: Source) -> str:
    return os.path.realpath(source.folder)


def model_or_adapter(name: str | os.PathLike[str], options: LoadOptions) -> Source:
    """The files that loading `name` takes."""
    source = trained_files(Source.with_options(name, options), options.hub, options.base)
    if options.base is not None and not is_adapter(source):
        raise ModelingError(f"base= is for adapters, but {source} has no adapter_config.json.")
    return source


def as_base(source: Source, hub: Mapping[str, Any], depth: int = 0) -> Base:
    """A model as it is, or an adapter merged into its own base."""
    if not is_adapter(source := trained_files(source, hub)):
        return Base(source)
    if depth == MAX_STAGES:
        raise ModelingError(f"{source} leads through over {MAX_STAGES} adapters to its base. Do they name each other?")
    base = find_base(source, LoadOptions(**hub), depth=depth + 1)
    return base._replace(merged=(*base.merged, source))


def find_base(
    adapter: Source,
    options: LoadOptions,
    candidates: Sequence[Base] = (),
    provenance: Provenance | None = None,
    depth: int = 0,
) -> Base:
    """`base=`, or the model that the adapter names, or if its trainer's record says so, one of the `candidates`."""
    provenance = provenance or read_provenance(adapter)
    if options.base is not None:
        named = Source(options.base, **options.hub)
        is_own_folder = real_path(named) == real_path(adapter) and has_full_weights(named)
        base = Base(full_weights(named)) if is_own_folder else as_base(named, options.hub, depth)
        if doubt := doubt_about(base, provenance):
            warnings.warn(f"{adapter}: {doubt}", stacklevel=3)
    elif isinstance(adapter, FilteredSource) and adapter.base_weights:
        base = Base(adapter.base_weights)
    else:
        base = _confirmed(adapter, provenance, _named_base(adapter, options, depth), candidates)
    return quantised_as_trained(adapter, provenance, base, options)


def quantised_as_trained(adapter: Source, provenance: Provenance, base: Base, options: LoadOptions) -> Base:
    plain = base._replace(quantize=None, rounding=None)
    config = base.weights.json("config.json") if "config.json" in base.weights else {}
    try:
        is_quantised = parse_format(declaration_in(config), str(base.weights))
    except ModelingError as error:
        raise ModelingError(
            f"The base of {adapter} cannot be loaded. {error} An adapter from QLoRA also fits the model that was "
            "quantised: name that one with base= (--base on the command line)."
        ) from error
    if is_quantised or options.quantize:
        return plain
    if provenance.rounding and not base.merged:
        return plain._replace(quantize=provenance.quantize, rounding=provenance.rounding)
    if provenance.quantize in (None, "nf4", "nf4_double", "int8"):
        return plain._replace(quantize=provenance.quantize)
    if options.base is None:
        raise ModelingError(
            f"{adapter} was trained on {base} quantised as {provenance.quantize}, which is not implemented. Choose "
            "another format with quantize=, or name the plain weights with base=."
        )
    return plain


def doubt_about(base: Base, provenance: Provenance) -> str | None:
    """For a base that the user has named."""
    if not provenance.weights or provenance.fits(base.weights, [open_adapter(stage) for stage in base.merged]):
        return None
    return f"The trainer's record shows other frozen weights than those of {base}, so this is not the trained model."


def _named_base(adapter: Source, options: LoadOptions, depth: int) -> Base:
    config = read_config(adapter)
    try:
        source = Source(config.base or "", config.revision, **options.hub)
    except ModelingError as error:
        raise ModelingError(
            f"{adapter} is an adapter for the base {config.base!r}, which cannot be found. {error} "
            "Say where it is with base= (--base on the command line)."
        ) from error
    return as_base(source, options.hub, depth)


def _confirmed(adapter: Source, provenance: Provenance, named: Base, candidates: Sequence[Base]) -> Base:
    """An adapter names where its base was loaded from, even if another was merged into it afterwards."""
    for base in (named, *candidates) if provenance.weights else ():
        if provenance.fits(base.weights, [open_adapter(stage) for stage in base.merged]):
            return base
    if provenance.weights:
        raise ModelingError(
            f"{adapter} names the base {named}, but was trained on other weights, as when an earlier adapter was "
            "merged into them. Name that adapter with base= (--base on the command line). If that stage had such a "
            "base too, save the merged model, and name that."
        )
    return named
