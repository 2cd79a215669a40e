"""The vision tower and projector: transformers' own modules, which take memory only once an image comes."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import init_empty_weights
from torch import Tensor, nn

from modeling.cache.layout import format_bytes
from modeling.devices import Device
from modeling.errors import ModelingError
from modeling.layers.vision import Vision
from modeling.loading.vision.packed_tower import speed_up
from modeling.loading.weight_files import Stored, read_weight_file

_WRAPPERS = re.compile(r"^((module|_orig_mod|pretrained_model)\.)+|(?<=\.)_orig_mod\.")
_COMPUTED = ("inv_freq", "position_ids")


def _cuts_patches(module: Any) -> bool:
    if not isinstance(module, nn.Conv2d | nn.Conv3d) or (module.padding != "valid" and any(module.padding)):
        return False
    return module.stride == module.kernel_size and module.groups == max(module.dilation) == 1


def _embed_patches(convolution: Any, x: Tensor) -> Tensor:
    """The convolution as one matrix product. cuDNN would round float32 to TF32, and is slow on Qwen's tiny inputs."""
    for axis, size in enumerate(convolution.kernel_size, 2):
        x = x.unfold(axis, size, size)
    channels = 1 + len(convolution.kernel_size)
    patches = x.movedim(1, channels).flatten(channels)
    return F.linear(patches, convolution.weight.flatten(1), convolution.bias).movedim(-1, 1)


class Tower:
    """A vision tower. Until it is loaded, its weights stay mapped from their files. Without `files` they are random."""

    def __init__(self, vision: Vision, files: Sequence[Path] | None, device: Device, dtype: torch.dtype) -> None:
        self.vision, self.device, self.dtype, self.loaded = vision, device, dtype, False
        self._random = files is None
        self._waiting: dict[str, Stored] = {}
        self._files: dict[str, tuple[Path, os.stat_result]] = {}
        self.follow(files or ())

    @cached_property
    def network(self) -> Any:
        """transformers' model without its language side. Its parameters are on the meta device until `load`."""
        try:
            with init_empty_weights(include_buffers=False), torch.inference_mode(False), torch.random.fork_rng([]):
                network = self.vision.build().eval()
        except (AttributeError, ArithmeticError, ImportError, LookupError, TypeError, ValueError) as error:
            raise ModelingError(f"The vision tower of {self.vision.origin} cannot be built: {error}") from error
        for module in filter(_cuts_patches, network.modules()):
            module.forward = partial(_embed_patches, module)
        if self.vision.packed:
            speed_up(network)
        return network

    def name_of(self, stored: str) -> str | None:
        """The name here of a checkpoint's tensor or module, or None if it is not the tower's."""
        return self.vision.name_of(_WRAPPERS.sub("", stored))

    def _dtype_of(self, name: str, tensor: Tensor) -> torch.dtype:
        if not tensor.is_floating_point():
            return tensor.dtype
        return torch.float32 if any(re.search(pattern, name) for pattern in self.vision.float32) else self.dtype

    def _tower_tensors(self, tensors: Iterable[Stored]) -> dict[str, Stored]:
        return {
            name: stored._replace(tensor=tensor)
            for stored in tensors
            for name, tensor in self.vision.tensors(_WRAPPERS.sub("", stored.name), stored.tensor).items()
            if not name.endswith(_COMPUTED)
        }

    def check(self, tensors: Iterable[Stored], whole: bool) -> dict[str, Stored]:
        """The tower's tensors among `tensors`, by their names here, with shapes and dtypes checked."""
        return self._checked(self._tower_tensors(tensors), whole)

    def _checked(self, weights: dict[str, Stored], whole: bool) -> dict[str, Stored]:
        state_dict = self.network.state_dict() if weights or whole else {}
        for name, (origin, stored_name, tensor, _) in weights.items():
            where = f"{origin}: the vision tower's tensor {stored_name}"
            if name not in state_dict:
                raise ModelingError(f"{where} has no place in the tower. A quantised tower is not implemented.")
            if tensor.shape != (shape := state_dict[name].shape):
                raise ModelingError(f"{where} has shape {list(tensor.shape)}, but the config asks for {list(shape)}.")
            if tensor.itemsize < 2 or tensor.is_floating_point() != state_dict[name].is_floating_point():
                raise ModelingError(f"{where} is stored as {tensor.dtype}. A quantised tower is not implemented.")
        if whole and (missing := sorted(state_dict.keys() - weights.keys())):
            raise ModelingError(f"The checkpoint lacks {len(missing)} of its vision tower's tensors: {missing[0]}.")
        return weights

    @torch.inference_mode(False)
    @torch.no_grad()
    def load(self) -> None:
        network, device = self.network, self.device.torch
        self._refuse_overwritten_files()
        weights = self._checked(self._waiting, whole=not self._random)
        size = sum(held.numel() * self._dtype_of(name, held).itemsize for name, held in network.named_parameters())
        if size > (free := self.device.free_memory()):
            raise ModelingError(
                f"The vision tower takes {format_bytes(size)}, but {self.device.name} has {format_bytes(free)} free. "
                "Lower memory_fraction."
            )
        generator, values = torch.Generator(device).manual_seed(0), {}
        for name, empty in network.state_dict().items():
            dtype = self._dtype_of(name, empty)
            if name in weights:
                values[name] = weights[name].tensor.to(device, dtype, copy=True)
            elif empty.is_meta:
                values[name] = torch.randn(empty.shape, generator=generator, dtype=dtype, device=device).mul_(0.02)
        network.load_state_dict(values, strict=False, assign=True)
        network.to(device).requires_grad_(False)
        self.loaded, self._waiting, self._files = True, {}, {}

    @torch.inference_mode(False)
    @torch.no_grad()
    def write(self, weights: Mapping[str, Stored]) -> None:
        """New values, as `check` returned them. A tower that is not loaded keeps a copy on the host."""
        state_dict: dict[str, Tensor] = self.network.state_dict() if self.loaded else {}
        for name, stored in weights.items():
            if self.loaded:
                state_dict[name].copy_(stored.tensor)
            else:
                self._waiting[name] = stored._replace(tensor=stored.tensor.to("cpu", copy=True))

    def follow(self, files: Sequence[Path]) -> None:
        """For a tower that is not loaded: take its weights from these files. A mapping outlives its file's name."""
        self._waiting = self._tower_tensors(stored for file in files for stored in read_weight_file(file))
        self._files = {str(file): (file.absolute(), file.stat()) for file in files}

    def weights(self) -> dict[str, Tensor]:
        """Its tensors in the dtypes that they run in, wherever they are now."""
        state_dict = self.network.state_dict() if self.loaded else {name: s.tensor for name, s in self._waiting.items()}
        return {name: tensor.to(self._dtype_of(name, tensor)) for name, tensor in state_dict.items()}

    def parameters(self) -> Iterator[nn.Parameter]:
        """The parameters that take memory: none until the tower is loaded."""
        return self.network.parameters() if self.loaded else iter(())

    def _refuse_overwritten_files(self) -> None:
        for origin in {stored.origin for stored in self._waiting.values()} & self._files.keys():
            file, then = self._files[origin]
            now = file.stat() if file.exists() else then
            if os.path.samestat(now, then) and (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
                raise ModelingError(
                    f"The vision tower is read when the first image comes, and {file} has been overwritten since the "
                    "model was loaded. Load the model again."
                )
