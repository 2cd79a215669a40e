"""Random sequences that are fed to a backend step by step, as the runtime would feed them."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, cumsum_from_zero, ranges
from modeling.attention import Backend, Capture, ForwardBatch, LastTokens, LayerState, Plan, Spec
from modeling.testing.layer import Layer
from modeling.testing.pages import Pages, Step, step_of

TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}
"""The bound on a token's error, relative to the length of its exact output."""


class Mismatch(AssertionError):
    pass


class _Graph(NamedTuple):
    """What a CUDA graph keeps of its first step: the addresses of tensors, and every other value as it was then."""

    tensors: dict[str, Tensor]
    plans: dict[Spec, Any]
    captured: dict[Spec, Any]


def _captured(plan: Any) -> Any:
    frozen = copy.copy(plan)
    if isinstance(plan, Plan):
        vars(frozen).update({name: _captured(value) for name, value in vars(plan).items() if isinstance(value, Plan)})
    return frozen


def _addresses(plan: Any) -> Iterator[int]:
    for value in vars(plan).values() if isinstance(plan, Plan) else ():
        yield from [value.data_ptr()] if isinstance(value, Tensor) else _addresses(value)


def _host_arrays(batch: ForwardBatch) -> list[list[int]]:
    tables = (batch.table.starts_host, batch.window_table.starts_host)
    return [x.tolist() for x in (batch.q_lens_host, batch.kv_lens_host, batch.rows_host, *tables)]


class Scenario:
    """One layer for each of `specs`. Layers with equal specs share each step's plan.

    The first `shared` tokens of the first `sharing` sequences, or of all, are the same and lie in the same pages.
    """

    def __init__(
        self,
        backend: Backend,
        specs: Spec | Sequence[Spec],
        device: torch.device,
        dtype: torch.dtype,
        lengths: Sequence[int],
        page_size: int,
        shared: int = 0,
        sharing: int | None = None,
        first_page: int = 1,
    ) -> None:
        specs = [specs] if isinstance(specs, Spec) else list(specs)
        self.backend, self.device, self.dtype, self._shared = backend, device, dtype, shared
        self.num_computed, self.worst = np.zeros(len(lengths), np.int64), 0.0
        self.outputs: dict[int, Tensor] = {}
        """The last layer's outputs by token, if it is batch-invariant."""
        self._specs = list(dict.fromkeys(specs))
        self._graphs = dict[int, _Graph]()
        backend.prepare(specs, device, dtype)

        lifetimes = [part.lifetime for spec in specs for part in backend.state(spec)]
        window = max((lifetime.count for lifetime in lifetimes if isinstance(lifetime, LastTokens)), default=0)
        sharing = sharing or len(lengths)
        self._bounds = cumsum_from_zero(np.array(lengths))
        self._pages = Pages(np.array(lengths), page_size, window, shared, sharing, first_page, device)
        self._tokens = np.arange(self._bounds[-1])
        """All sequences end to end, as indices into each layer's inputs."""
        for start in self._bounds[1:sharing]:
            self._tokens[start : start + shared] = self._tokens[:shared]
        count = len(self._tokens)
        self.layers = [
            Layer(index, spec, backend, self._pages, count, device, dtype) for index, spec in enumerate(specs)
        ]
        for sequence in range(len(lengths)):
            self._define(sequence)

    @property
    def state(self) -> LayerState:
        return self.layers[0].state

    @state.setter
    def state(self, state: LayerState) -> None:
        self.layers[0].state = state

    @property
    def capture(self) -> Capture:
        return min(map(self.backend.capture, self._specs))

    @property
    def verifies(self) -> bool:
        return not any(map(self.backend.approximates, self._specs))

    @property
    def recurrent(self) -> list[Tensor]:
        return [part for layer in self.layers for part in layer.recurrent()]

    @property
    def overlaps(self) -> bool:
        """Whether the runtime would let the device's positions run ahead of the host's."""
        return self.verifies and not self.recurrent and all(map(self.backend.follows_positions, self._specs))

    def _define(self, sequence: int) -> None:
        indices = np.arange(*self._bounds[sequence : sequence + 2])
        for layer in self.layers:
            layer.define(self._tokens[indices], indices)

    def resume(self, *sequences: int) -> None:
        """Start `sequences` from the prefix cache, with a snapshot of the first sequence's recurrent state."""
        for sequence in sequences:
            self.num_computed[sequence] = self._shared
            for part in self.recurrent:
                part[self._pages.rows[sequence]] = part[self._pages.rows[0]]

    def replace(self, sequence: int) -> None:
        """Another request takes over the row and the pages of `sequence`."""
        tokens = slice(*self._bounds[sequence : sequence + 2])
        self._tokens[tokens], self.num_computed[sequence] = self._tokens[tokens][::-1].copy(), 0
        self._define(sequence)

    def verify(self, counts: Sequence[int], accepted: Sequence[int], **options: Any) -> Any:
        """A step whose tokens past the `accepted` ones are wrong drafts. Recurrent state is then rolled back."""
        before, saved = self.num_computed, [part.clone() for part in self.recurrent]
        plan = self.step(counts, accepted=accepted, verify=True, decode=False, **options)
        again = np.where(np.less(accepted, counts), accepted, 0)
        if saved and again.any():
            rows = self._pages.rows[np.flatnonzero(again)].tolist()
            for part, old in zip(self.recurrent, saved, strict=True):
                part[rows] = old[rows]
            self.num_computed = np.where(again > 0, before, self.num_computed)
            self.step(again.tolist(), padding=[2, 1], decode=False)
        return plan

    def step(
        self,
        counts: Sequence[int],
        into: Any = None,
        *,
        padding: Sequence[int] = (),
        backwards: bool = False,
        accepted: Sequence[int] | None = None,
        behind: Sequence[int] | None = None,
        **fields: Any,
    ) -> Any:
        """Advance each sequence by its count and compare. Returns the first layer's plan.

        `into` is the plan of an earlier `static` step, whose graph is replayed. `padding` has the lengths of padding
        requests. The host's lengths are `behind` the device's by so many tokens. `fields` are those of the batch.
        """
        new = np.array(counts)
        kept = new if accepted is None else np.array(accepted)
        step = step_of(self.num_computed, new, padding, backwards)
        host_step = step if behind is None else step_of(self.num_computed - behind, new, padding, backwards)
        fields = {"decode": bool((step.counts == 1).all()), **fields}
        modes = [name for name in ("decode", "verify", "shared", "static") if fields.get(name)] or ["prefill"]
        lengths = (str(x[:8].tolist())[:-1] + (", ...]" if len(x) > 8 else "]") for x in (step.counts, step.first))
        where = "in a {} step of {} tokens after {}".format(", ".join(modes), *lengths)

        self._pages.reserve(self.num_computed, self.num_computed + new)
        batch, graph = self._plan(step, host_step, into, fields)
        not_padding = ranges(0 * step.counts, step.counts) < np.append(kept, 0)[step.sequences].repeat(step.counts)
        indices = np.where(not_padding, ranges(self._bounds[step.sequences] + step.first, step.counts), 0)
        tokens = np.where(not_padding, self._tokens[indices], np.arange(len(indices)) % len(self._tokens))
        for layer in self.layers:
            location = f"in layer {layer.state.layer}, {where}"
            self._run(layer, graph.captured[layer.spec], tokens, not_padding, indices[not_padding], location)
        arrays = self._pages.arrays(step)
        if _host_arrays(batch) != _host_arrays(self._pages.batch(host_step, graph.tensors, **fields)) or any(
            not np.array_equal(tensor.cpu(), arrays[name]) for name, tensor in graph.tensors.items()
        ):
            raise Mismatch(f"the batch was overwritten {where}")
        if self._pages.overwritten():
            raise Mismatch(f"the block table was overwritten {where}")

        self.num_computed = self.num_computed + kept
        released = self._pages.release(self.num_computed)
        for layer in self.layers:
            layer.poison(released)
        plan = graph.plans[self._specs[0]]
        if batch.static and into is None:
            self._graphs[id(plan)] = graph._replace(captured={spec: _captured(p) for spec, p in graph.plans.items()})
        return plan

    def _plan(self, step: Step, host_step: Step, into: Any, fields: dict[str, Any]) -> tuple[ForwardBatch, _Graph]:
        if into is None:
            self._pages.upload()
            tensors = {name: torch.from_numpy(x).to(self.device) for name, x in self._pages.arrays(step).items()}
            batch = self._pages.batch(host_step, tensors, **fields)
            plans = {spec: self.backend.plan(spec, batch) for spec in self._specs}
            return batch, _Graph(tensors, plans, plans)

        def refill(values: Step) -> None:
            for name, x in self._pages.arrays(values).items():
                if graph.tensors[name].shape != x.shape:
                    raise ValueError(f"The step's {name} had another shape when its graph was captured.")
                graph.tensors[name].copy_(torch.from_numpy(x))

        graph = self._graphs[id(into)]
        refill(host_step)
        batch = self._pages.batch(host_step, graph.tensors, **fields)
        for spec, plan in graph.plans.items():
            if self.backend.plan(spec, batch, into=plan) is not plan:
                raise Mismatch("plan did not return the plan that it was to refill")
            if self.capture and list(_addresses(plan)) != list(_addresses(graph.captured[spec])):
                raise Mismatch("a refresh replaced a tensor of the plan, which a captured graph would not see")
        # The graph itself brings the device's pages and positions up to date, so a refresh cannot read them.
        self._pages.upload()
        refill(step)
        return batch, graph if self.capture else graph._replace(captured=graph.plans)

    def _run(self, layer: Layer, plan: Any, tokens: Array, not_padding: Array, indices: Array, where: str) -> None:
        assert layer.exact is not None
        inputs, input_tensors = layer.inputs(tokens)
        before = [x.clone() for x in input_tensors]
        shape = (len(tokens), *layer.exact.shape[1:])
        out = self.backend.run(layer.spec, inputs, layer.state, plan)
        if (out.shape, out.dtype, out.device) != (shape, self.dtype, input_tensors[0].device):
            actual = f"{out.dtype} {list(out.shape)} on {out.device}"
            raise Mismatch(f"the output is {actual}, not {self.dtype} {list(shape)} on {input_tensors[0].device}")
        out, exact = out.cpu()[not_padding].flatten(1), layer.exact[indices].flatten(1)
        if not all(map(torch.equal, input_tensors, before)):
            raise Mismatch(f"the inputs were overwritten {where}")
        for x in input_tensors:  # The runtime uses their memory again.
            x.zero_()
        defined = ~exact[:, 0].isnan()
        errors = (out - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-30)
        error = float(torch.where(defined, errors, 0 * out.double().sum(1)).max())
        if not error <= TOLERANCE[self.dtype] * layer.cases.tolerance_factor(layer.spec):
            raise Mismatch(f"error {error:.1e} {where}")
        self.worst = max(self.worst, error)
        if layer.spec.traits.invariant:
            self.outputs |= dict(zip(indices.tolist(), out, strict=True))

    def check_storage(self) -> None:
        for layer in self.layers:
            if problem := layer.storage_problem(finished=bool(self.num_computed.any())):
                raise Mismatch(problem)
