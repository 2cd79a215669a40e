"""One of our models inside a host engine: sharded over the host's ranks, on its attention, filled by its loader."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from modeling.attention import Backend, ForwardBatch
from modeling.attention.layer import stateful_layers
from modeling.errors import ModelingError
from modeling.integrations.hosted_files import HostedFiles
from modeling.loading.binding import materialise
from modeling.loading.model_config import ModelConfig
from modeling.loading.plan import plan_load
from modeling.loading.targets import Targets
from modeling.loading.weight_files import Stored
from modeling.loading.weights import untie
from modeling.lora.adapter import build_adapter
from modeling.lora.files import open_adapter
from modeling.lora.manager import Adapters
from modeling.lora.merge import merge_into
from modeling.lora.rounding import rounded_weights
from modeling.lora.tensors import AdapterTensors, place_adapter
from modeling.options.loading import LoadOptions
from modeling.parallel.process_group import HostRanks


@contextmanager
def _usual_defaults() -> Iterator[tuple[torch.device, torch.dtype]]:
    """Both hosts give a model's device and dtype as torch's defaults, which our loader expects to be unchanged."""
    device, dtype = torch.get_default_device(), torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu"):
            yield device, dtype
    finally:
        torch.set_default_dtype(dtype)


class HostedModel:
    """The model of the host's `config`. Its weights are those of `files` if given, or else random until they come.

    `group` is the host's tensor-parallel group. Its own all-reduce is used, which its CUDA graphs can hold. With
    `dummy`, the host loads no checkpoint, so whatever comes later is an update.
    """

    def __init__(
        self,
        config: Any,
        attention: Backend,
        group: Any,
        files: HostedFiles | None = None,
        kv_pool: str = "auto",
        dummy: bool = False,
    ) -> None:
        self._started, self._files, self._applied = dummy, files, ExitStack()
        with _usual_defaults() as (device, dtype):
            options = LoadOptions(device=device, dtype=dtype, attention=attention, kv_pool=kv_pool)
            options = options.replace(tensor_parallel=group.world_size, trust_remote_code=False)
            ranks = HostRanks(group.rank_in_group, group.world_size, group.all_reduce)
            if files and not dummy:
                plan = plan_load(files.config, files.base.options(options), ranks)
            else:
                plan = plan_load(ModelConfig(config.family_config), options, ranks)
            self.model, self._kernels = materialise(plan), plan.device.kernels
            self._targets = Targets(self.model)
            if files and not dummy:
                self._adapt(files, device, config.vocab_size)
        self._bindings = {layer.binding for layer in stateful_layers(self.model) if layer.binding}

    @property
    def capturable(self) -> bool:
        """Whether a step can run in a CUDA graph. Some of the kernels in plain torch wait for the device."""
        return self._kernels == "triton" and self.model.capturable

    def forward(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        batch = ForwardBatch.from_positions(positions)
        for binding in self._bindings:  # Kernels read their plans early, so these must not be computed just before.
            binding.plan(batch)
        return self.model(input_ids, batch)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """The first call brings the checkpoint. Later ones are updates of some or all of the weights, in place."""
        if self._files is None:
            self._write(weights, whole=not self._started)
        elif self._started:
            kind = "an adapter" if self._files.adapter else "not a plain checkpoint"
            raise ModelingError(
                f"The weights cannot be updated, because {self._files.adapter or self._files.base} is {kind}. "
                "Start the host on plain, full weights."
            )
        self._started = True

    def _adapt(self, files: HostedFiles, device: torch.device, vocabulary: int) -> None:
        """As in `from_pretrained`, the adapter is not merged: that would round away much of a small update."""
        model, base = self.model, files.base

        def placed(stage: Any) -> AdapterTensors:
            adapter = open_adapter(stage)
            return place_adapter(model, adapter.config, adapter.tensors)

        for stage in base.merged:
            merge_into(model, None, placed(stage), str(stage))
        for weight in rounded_weights(base.weights, base.rounding, device) if base.rounding else ():
            self._write(weight.items(), whole=False)
        if files.adapter:
            tensors, adapters = placed(files.adapter), Adapters(model, self._kernels)
            if tensors.classifier is not None or tensors.vocabulary != vocabulary:
                raise ModelingError(f"{files.adapter} gives other outputs than the {vocabulary} logits of its config.")
            self._applied.enter_context(adapters.applied(adapters.put(build_adapter(model, tensors, merge=False))))

    @torch.no_grad()
    def _write(self, weights: Iterable[tuple[str, Tensor]], whole: bool) -> None:
        """Write each tensor as it comes. A `whole` checkpoint must fill every parameter once; an update need not."""
        model, targets, seen, tied = self.model, self._targets, [], {}
        if next(model.parameters()).is_meta:
            raise ModelingError("The host has taken the parameters off the model, so an update would not reach them.")
        for stored_name, values in weights:
            stored = Stored("The checkpoint", stored_name, values)
            seen.append(stored._replace(tensor=values.to("meta")))
            for name, tensor in targets.place(stored):
                if name in targets.tied_to:
                    tied[name] = tensor.clone()
                else:
                    targets.by_name[name].view(model).copy_(tensor)
        filled = targets.check(seen)
        if whole and (missing := targets.missing(filled)):
            raise ModelingError(f"The checkpoint lacks tensors that the config calls for: {', '.join(missing[:3])}.")
        for name, tensor in tied.items():
            held, first = model.get_parameter(name), targets.tied_to[name]
            if first in filled and not torch.equal(held, tensor.to(held)):
                if not whole:  # The host's CUDA graphs know one address for both.
                    raise ModelingError(f"The update gives {first} and {name} other values, but this model ties them.")
                untie(model, name)
                self._targets = Targets(model)
            model.get_parameter(name).copy_(tensor)
