"""Leads an adapter's tensors to their places in a model, and notices whatever does not fit."""

import re
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from modeling.errors import ModelingError
from modeling.layers import CausalLM, Drop, Embedding, Experts, Rename, Transpose
from modeling.loading.targets import Target, Targets
from modeling.loading.vision.tower import Tower
from modeling.loading.weight_files import Stored
from modeling.lora.config import AdapterConfig
from modeling.lora.factors import Factors
from modeling.lora.layers import is_normed_embedding
from modeling.lora.names import role_of, unwrapped, weight_name
from modeling.lora.tower import TowerAdapter, split_off_tower
from modeling.parallel.expert_parallel import is_expert_parallel
from modeling.parallel.shards import Shard

_CLASSIFIER = re.compile(r"score(\.modules_to_save\.[^.]+)?\.weight")
_STACKED = ("gate_up_proj", "down_proj")


@dataclass
class AdapterTensors:
    """Copies on the model's device, under the model's names. Nothing here is computed from the base weights."""

    factors: list[Factors] = field(default_factory=list)
    replaced: list[tuple[Target, Tensor]] = field(default_factory=list)
    tokens: list[tuple[str, list[int], Tensor]] = field(default_factory=list)
    """A parameter, some of its rows, and their new values."""
    tied_to: dict[str, str] = field(default_factory=dict)
    """Tied parameters that take whatever replaces the other one."""
    vocabulary: int = 0
    classifier: Tensor | None = None
    """The adapter's classification head: float32 [labels, hidden]."""
    pad_token_id: int | None = None
    """What a classifier was trained to pass over, if its folder says."""
    tower: TowerAdapter | None = None
    unused: list[str] = field(default_factory=list)
    """Stored tensors for parts that logits never use, such as a value head or an audio tower."""


def is_embedding(model: CausalLM, parameter: str) -> bool:
    return isinstance(model.get_submodule(parameter.rpartition(".")[0]), Embedding | nn.Embedding)


def is_stacked(model: CausalLM, parameter: str) -> bool:
    path, _, attribute = parameter.rpartition(".")
    return attribute in _STACKED and isinstance(model.get_submodule(path), Experts)


def _held_factors(roles: dict[str, Tensor], shard: Shard) -> dict[str, Tensor]:
    """A rank that holds some of a weight's outputs needs those of the factors, and likewise for inputs."""
    if shard.axis == 0:
        return {role: tensor if role == "down" else shard.take(tensor).clone() for role, tensor in roles.items()}
    bias = {"bias": shard._replace(axis=None).take(roles["bias"])} if "bias" in roles else {}
    return roles | bias | {"down": shard.take(roles["down"]).contiguous()}


def _add_once(roles: dict[str, Stored], role: str, stored: Stored) -> None:
    if (duplicate := roles.setdefault(role, stored)) is not stored:
        raise ModelingError(f"{stored.origin}: {stored.name} and {duplicate.name} are the same weight.")


def place_adapter(
    model: CausalLM, config: AdapterConfig, tensors: list[Stored], tower: Tower | None = None
) -> AdapterTensors:
    matcher = _TensorMatcher(model, config)
    matcher.placed.tower, text_tensors = split_off_tower(tower, config, tensors)
    return matcher.place(text_tensors)


class _TensorMatcher:
    def __init__(self, model: CausalLM, config: AdapterConfig) -> None:
        self.model, self.config, self.targets = model, config, Targets(model)
        self.placed = AdapterTensors(vocabulary=model.vocab_size)
        self._device = next(model.parameters()).device
        self._finite: list[tuple[Stored, Tensor]] = []
        self._untied: set[str] = set()
        self._covered: set[str] = set()
        # Factors are [out, rank] and [rank, in] even where the checkpoint stores its weights as [in, out].
        self._rules = tuple(rule for rule in model.weight_rules if not isinstance(rule, Transpose))
        self._naming_rules = tuple(rule for rule in model.weight_rules if isinstance(rule, Drop | Rename))

    def place(self, tensors: list[Stored]) -> AdapterTensors:
        modules: dict[str, dict[str, Stored]] = {}
        stacks: dict[tuple[str, int], dict[str, Stored]] = {}
        whole = []
        for stored in tensors:
            name = unwrapped(stored.name)
            module, role = role_of(name) or ("", "")
            if self.config.classifies and _CLASSIFIER.fullmatch(name):
                self._classifier(stored)
            elif self.targets.is_dropped(f"{module}.weight" if role else name):
                if self.config.classifies and name.startswith("score.") and ".original_module." not in name:
                    self._target(name, stored)
                self.placed.unused.append(stored.name)
            elif role and self._targeted_stacks(module):
                # peft wraps the module once for each of its parameters, so their names differ only in depth.
                _add_once(stacks.setdefault((module, stored.name.count(".base_layer")), {}), role, stored)
            elif role:
                _add_once(modules.setdefault(module, {}), role, stored)
            elif weight := weight_name(name):
                whole.append(stored._replace(name=weight))
        if not (modules or stacks or whole or self.placed.tower) and self.placed.classifier is None:
            raise ModelingError(f"The adapter of {self.config.origin} holds no tensors that this model uses.")
        self._whole(whole)
        for module, roles in modules.items():
            if "tokens" in roles:
                self._tokens(module, roles.pop("tokens"))
            if roles:
                self._factors(module, roles)
        for (module, _), roles in stacks.items():
            self._stacked_factors(module, roles)
        self._check_complete([module for module, roles in modules.items() if roles], [s.name for s in whole])
        self._check_finite()
        return self.placed

    def _copy(self, stored: Stored, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        if not tensor.is_floating_point() and not (dtype and not dtype.is_floating_point):
            raise ModelingError(f"{stored.origin}: the tensor {stored.name} is stored as {tensor.dtype}.")
        copy = tensor.detach().to(self._device, dtype, copy=True, memory_format=torch.contiguous_format)
        self._finite.append((stored, copy))
        return copy

    def _check_finite(self) -> None:
        floats = [copy for _, copy in self._finite if copy.is_floating_point()]
        peaks = torch._foreach_norm(floats, torch.inf) if floats else ()
        if peaks and not torch.stack(peaks).isfinite().all():
            stored = next(stored for stored, copy in self._finite if not copy.isfinite().all())
            raise ModelingError(f"{stored.origin}: the tensor {stored.name} holds NaN or infinity.")

    def _has_a_row_per_token(self, target: Target) -> bool:
        by_token = target.parameter.startswith("lm_head.") or is_embedding(self.model, target.parameter)
        return by_token and len(target.held(self.model)) == self.model.vocab_size

    def _shape(self, target: Target) -> tuple[int, ...]:
        shape = target.stored_shape(self.model)
        return (self.placed.vocabulary, *shape[1:]) if self._has_a_row_per_token(target) else shape

    def _target(self, name: str, stored: Stored) -> Target:
        if name not in self.targets.by_name:
            raise ModelingError(
                f"{stored.origin}: the tensor {stored.name} has no place in this model. Was it trained on another base?"
            )
        target = self.targets.by_name[name]
        if is_expert_parallel(self.model.get_submodule(target.parameter.rpartition(".")[0])):
            raise ModelingError(
                f"{stored.origin}: {stored.name} changes routed experts, which under expert_parallel also serve other "
                "ranks' requests. Merge the adapter with peft, or use tensor_parallel."
            )
        return target

    def _check_shape(self, stored: Stored, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
        if tuple(shape) != tuple(expected):
            raise ModelingError(
                f"{stored.origin}: the tensor {stored.name} has shape {list(shape)}, "
                f"but this model and the adapter's config ask for {list(expected)}."
            )

    def _whole(self, tensors: list[Stored]) -> None:
        weights: dict[str, tuple[Stored, Target, Tensor]] = {}
        for stored in tensors:
            for name, tensor in self.targets.translate(stored).items():
                # With a resized vocabulary, peft stores a saved embedding under two names.
                if name in weights and not torch.equal(weights[name][2], tensor):
                    raise ModelingError(f"{stored.origin} holds the weight {stored.name} twice.")
                weights[name] = (stored, target := self._target(name, stored), tensor)
                if self._has_a_row_per_token(target) and tensor.dim() and len(tensor) != self.model.vocab_size:
                    self.placed.vocabulary = len(tensor)
                if any(stored.name.rpartition(".")[0].endswith(saved) for saved in self.config.saved):
                    self._untied.add(name)
        for second, first in self.targets.tied_to.items():
            for name, other in ((second, first), (first, second)):
                if name not in weights and (other not in self._untied or self.config.keeps_ties):
                    self.placed.tied_to[name] = other
        for stored, target, tensor in weights.values():
            self._check_shape(stored, tensor.shape, self._shape(target))
            copy = self._copy(stored, target.take(tensor), self.model.get_parameter(target.parameter).dtype)
            if target.shard or not torch.equal(copy, target.held(self.model)):  # Ranks must not decide by their shards.
                self.placed.replaced.append((target, copy))
            else:  # peft also stores the frozen embedding beside its factors.
                self._finite.pop()
        for name, target in self.targets.by_name.items() if self.placed.vocabulary != self.model.vocab_size else ():
            if (
                name not in weights
                and self.placed.tied_to.get(name) not in weights
                and self._has_a_row_per_token(target)
            ):
                raise ModelingError(
                    f"The adapter of {self.config.origin} resizes the vocabulary from {self.model.vocab_size} to "
                    f"{self.placed.vocabulary}, but holds no {name} of that size."
                )

    def _classifier(self, stored: Stored) -> None:
        self._check_shape(stored, stored.tensor.shape, (*stored.tensor.shape[:1], self.model.config.hidden_size))
        self.placed.classifier = self._copy(stored, stored.tensor, torch.float32)

    def _targeted_stacks(self, module: str) -> dict[str, str]:
        """If `module` is routed experts: its target_parameters, with our name for each."""
        keys = filter(self.config.targets_parameter, (f"{module}.{weight}" for weight in _STACKED))
        probes = (Stored("", key, torch.empty(0, device="meta")) for key in keys)
        names = {probe.name: name for probe in probes for name in self.targets.translate(probe, self._naming_rules)}
        return {key: name for key, name in names.items() if name in self.targets.by_name}

    def _stacked_factors(self, module: str, roles: dict[str, Stored]) -> None:
        """peft stores [experts * rank, in] and [out, rank * experts]. Their shapes tell which weight they are for."""
        any_tensor = next(iter(roles.values()))
        if roles.keys() != {"down", "up"}:
            raise ModelingError(
                f"{any_tensor.origin} must hold a lora_A and a lora_B, and nothing else, beside {any_tensor.name}."
            )
        down, up = roles["down"], roles["up"]
        for key, name in self._targeted_stacks(module).items():
            target = self._target(name, any_tensor)
            (count, outputs, inputs), rank = self._shape(target), self.config.rank(key)
            is_split = self.config.groups_by_expert(key) and up.tensor.shape[1:] == (count, rank)  # Newer Unsloth's.
            shapes = (down.tensor.shape, up.tensor.flatten(1).shape if is_split else up.tensor.shape)
            fits = shapes == ((count * rank, inputs), (outputs, rank * count))
            may_be_swapped = self.config.keeps_expert_axes and not self.targets.is_stored_transposed(key)
            swapped = may_be_swapped and shapes == ((count * rank, outputs), (inputs, rank * count))
            if fits or swapped:
                break
        else:
            raise ModelingError(
                f"{any_tensor.origin}: the factors of {module} have the shapes {list(down.tensor.shape)} and "
                f"{list(up.tensor.shape)}, which fit none of its target_parameters."
            )
        if name in self._covered:
            raise ModelingError(f"{any_tensor.origin} holds the factors of {key} twice.")
        downs = self._copy(down, down.tensor).view(count, rank, -1)
        ups = self._copy(up, up.tensor)
        ups = ups.view(-1, count, rank) if self.config.groups_by_expert(key) else ups.view(-1, rank, count).mT
        ups = ups.transpose(0, 1)
        downs, ups = (ups.mT, downs.mT) if swapped else (downs, ups)
        ups = self.targets.translate(Stored(up.origin, key, ups), self._rules)[name]
        if target.shard:
            downs, ups = (downs, target.take(ups)) if target.shard.axis == 1 else (target.take(downs), ups)
        self.placed.factors.append(Factors(target, downs, ups, self.config.scale(key), None, None))
        self._covered.add(name)

    def _tokens(self, module: str, stored: Stored) -> None:
        rows = self.config.trained_tokens(module)
        for name in self._names(module):
            count, width = self._shape(self._target(name, stored))
            if is_normed_embedding(self.model.get_submodule(name.rpartition(".")[0])):
                raise ModelingError(
                    f"{self.config.origin}: trainable_token_indices is not implemented for this model, since peft "
                    f"then leaves out the norm of {module}. Train with modules_to_save."
                )
            self._check_shape(stored, stored.tensor.shape, (len(rows), width))
            if max(rows) >= count:
                raise ModelingError(
                    f"{self.config.origin}: the trainable token {max(rows)} is outside the vocabulary of {count}. "
                    "Save the adapter with save_embedding_layers=True."
                )
            self.placed.tokens.append((name, rows, self._copy(stored, stored.tensor)))

    def _names(self, module: str) -> list[str]:
        """Our names for a module's weight, as far as they can be told without its shape."""
        name = f"{module}.weight"
        try:
            return list(self.targets.translate(Stored("", name, torch.empty(0, 0, device="meta")), self._rules))
        except (ModelingError, ArithmeticError):
            return []

    def _factors(self, module: str, roles: dict[str, Stored]) -> None:
        config, any_tensor = self.config, next(iter(roles.values()))
        embedding = "lora_embedding" in "".join(stored.name for stored in roles.values())
        wanted = {"down": "lora_A", "up": "lora_B"} | ({"magnitude": "use_dora"} if config.dora else {})
        wanted |= {"bias": "lora_bias"} if config.lora_bias and not embedding else {}
        if lacking := [name for role, name in wanted.items() if role not in roles]:
            raise ModelingError(f"{any_tensor.origin} lacks the tensor for {lacking[0]} of {module}.")
        if extra := [stored.name for role, stored in roles.items() if role not in wanted]:
            raise ModelingError(f"{any_tensor.origin} holds {extra[0]}, which {config.origin} does not call for.")

        as_parameter = config.targets_parameter(f"{module}.weight")
        key = f"{module}.weight" if as_parameter else module
        rank, down, up = config.rank(key), roles["down"], roles["up"]
        outputs, inputs = (*up.tensor.shape, 0)[0], (0, *down.tensor.shape)[-1]
        for role, stored in roles.items():
            shape = {"down": (rank, inputs), "up": (outputs, rank)}.get(role, (outputs,))
            self._check_shape(stored, stored.tensor.shape, shape)
        copies = {role: self._copy(stored, stored.tensor) for role, stored in roles.items()}
        for name, rows in self._rows(module, up, outputs, inputs).items():
            held = {role: copy if rows is None or role == "down" else copy[rows] for role, copy in copies.items()}
            target = self._target(name, any_tensor)
            expected = self._shape(target)[:: -1 if embedding else 1]
            if len(expected) != 2 or embedding != is_embedding(self.model, target.parameter):
                raise ModelingError(
                    f"{any_tensor.origin}: {any_tensor.name} does not suit the kind of layer that {module} is."
                )
            self._check_shape(down, down.tensor.shape, (rank, expected[1]))
            self._check_shape(up, held["up"].shape, (expected[0], rank))
            held = _held_factors(held, target.shard) if target.shard else held
            self.placed.factors.append(
                Factors(target, held["down"], held["up"], config.scale(key), held.get("magnitude"), held.get("bias"))
            )
            self._covered.add(name)
        if config.targets(module) is False and not (config.keeps_ties or as_parameter):
            raise ModelingError(
                f"{any_tensor.origin} holds {any_tensor.name}, but {config.origin} does not target {module}."
            )

    def _rows(self, module: str, up: Stored, outputs: int, inputs: int) -> dict[str, Tensor | None]:
        """Which of the stored rows each of our weights takes; None for all, in order.

        It is found by sending a matrix of row numbers through the rules, which may only sort and share out rows.
        """

        def through_rules(probe: Tensor) -> dict[str, Tensor]:
            return self.targets.translate(Stored(up.origin, f"{module}.weight", probe), self._rules)

        rows = through_rules(probe := torch.arange(float(outputs), device="cpu")[:, None].expand(outputs, inputs))
        if not rows:
            self._target("", up)
        if all(result is probe for result in rows.values()):
            return dict.fromkeys(rows)
        columns = torch.arange(float(inputs), device="cpu").expand(outputs, inputs)
        only_rows = all(
            result.shape[1:] == (inputs,) and (result == columns[0]).all() for result in through_rules(columns).values()
        )
        if not only_rows or not torch.equal(torch.cat(list(rows.values()))[:, 0].sort().values, probe[:, 0]):
            raise ModelingError(
                f"{up.origin}: LoRA on {module} is not implemented, since this family transforms that weight as it "
                "loads. Merge the adapter with peft, and load the full weights."
            )
        return {name: result[:, 0].long().to(self._device) for name, result in rows.items()}

    def _check_complete(self, modules: list[str], whole: list[str]) -> None:
        """Look for what the config calls for and the file lacks, among the siblings of the modules that it has."""
        layers = range(getattr(self.model.config, "num_hidden_layers", 0))
        patterns = {re.sub(r"\.\d+\.", ".{}.", module, count=1) for module in modules}
        patterns |= {
            f"{pattern.rpartition('.')[0]}.{name}" for pattern in patterns for name in self.config.target_names
        }
        for module in sorted(
            {pattern.replace("{}", str(layer)) for pattern in patterns for layer in layers} - set(modules)
        ):
            names = self._names(module) if self.config.targets(module) else []
            if any(name in self.targets.by_name and name not in self._covered for name in names):
                raise ModelingError(
                    f"{self.config.origin} targets {module}, but the adapter holds no tensors for it. "
                    "Was it trained on a base with fewer layers?"
                )
        for name in self.targets.by_name.keys() - self._covered if self.config.parameters else ():
            if self.config.targets_parameter(name) and not self._covered & set(self.targets.pieces.get(name, ())):
                raise ModelingError(
                    f"{self.config.origin} has {name} among its target_parameters, but the adapter holds no tensors "
                    "for it. Was it trained on a base with fewer layers?"
                )
        if self.placed.classifier is not None:
            whole = [*whole, "score"]
        elif self.config.classifies and "score.weight" not in self.targets.by_name:
            raise ModelingError(f"{self.config.origin} is for SEQ_CLS, but neither it nor the base has a score.weight.")
        for saved in self.config.saved:
            exists = any(f".{name}".endswith(f".{saved}.weight") for name in self.targets.by_name)
            if exists and not any(saved in name for name in whole):
                raise ModelingError(f"{self.config.origin} lists {saved} in modules_to_save, but no tensor is for it.")
