"""`modeling check-backend`: every kind's features, each under the conditions of the runtime, and then whole models."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import torch

from modeling import registry
from modeling.attention import Backend, Capture, Spec
from modeling.attention.kinds import layer_kinds
from modeling.errors import ModelingError
from modeling.options.loading import CACHE_DTYPES, LoadOptions
from modeling.testing import blocks, images, models, schedules
from modeling.testing.cases import Cases, cases_of
from modeling.testing.scenario import Mismatch
from modeling.testing.schedules import Harness

Schedule = Callable[[Harness], None]


@dataclass(frozen=True)
class Result:
    """The result of one case. `outcome` is "passed", "refused" or "failed". A refusal is no fault."""

    case: str
    outcome: str
    detail: str


@dataclass(frozen=True)
class Report:
    title: str
    results: tuple[Result, ...]

    @property
    def passed(self) -> bool:
        """No case failed, and not all were refused."""
        outcomes = {result.outcome for result in self.results}
        return "failed" not in outcomes and "passed" in outcomes

    def require(self) -> None:
        """Raise an AssertionError with the table, unless the backend passed."""
        if not self.passed:
            raise AssertionError(str(self))

    def __str__(self) -> str:
        width = max([24, *(len(result.case) for result in self.results)]) + 2
        return "\n".join([self.title, *(f"  {r.case:<{width}}{r.outcome:<9}{r.detail}" for r in self.results)])


class _Case(NamedTuple):
    name: str
    refusals: list[str]
    run: Callable[[], float]
    """Returns the largest error."""


@dataclass
class _Suite:
    make_backend: Callable[[], Backend]
    device_name: str
    device: torch.device
    dtype: torch.dtype
    other_dtypes: Sequence[torch.dtype]

    def _refusals(self, specs: Sequence[Spec], dtype: torch.dtype | None = None) -> list[str]:
        backend = self.make_backend()
        return list({why: 0 for spec in specs for why in backend.unsupported(spec, self.device, dtype or self.dtype)})

    def _asked(self, specs: Sequence[Spec], dtype: torch.dtype) -> Backend:
        """A new backend that has been asked whether it supports `specs`, which the engine always asks first."""
        backend = self.make_backend()
        for spec in specs:
            backend.unsupported(spec, self.device, dtype)
        return backend

    def _case(self, name: str, schedule: Schedule, specs: Sequence[Spec], dtype: torch.dtype | None = None) -> _Case:
        """A case that plays `schedule` on two layers of each spec."""

        @torch.inference_mode()
        def run() -> float:
            harness = Harness(self._asked(specs, dtype or self.dtype), [*specs] * 2, self.device, dtype or self.dtype)
            try:
                schedule(harness)
            finally:  # A stray write explains a wrong output better than the output does.
                for scenario in harness.started:
                    scenario.check_storage()
            return max(scenario.worst for scenario in harness.started)

        return _Case(name, self._refusals(specs, dtype), run)

    def _conditions(self, cases: Cases, spec: Spec, suffix: str) -> Iterator[_Case]:
        """The cases of `spec` under each condition that the engine could put this backend in."""
        backend = self._asked([spec], self.dtype)
        conditions: dict[str, tuple[Schedule, object]] = {
            "smallest pages": (partial(schedules.every_step, min_page=1), spec.page_size == 1),
            "pages of 48": (partial(schedules.every_step, min_page=48), spec.page_size == 1),
            "pages of 256": (partial(schedules.every_step, min_page=256), spec.kind == "dense"),
            "page boundaries": (schedules.page_boundaries, True),
            "tile boundaries": (partial(schedules.tile_boundaries, longest=cases.long_context // 8), True),
            "head-major cache": (partial(schedules.every_step, head_major=True), spec.kind == "dense"),
            "shared prefix": (schedules.shared_prefix, True),
            "reused rows and pages": (schedules.reused_rows, True),
            "verified drafts": (schedules.drafts, not backend.approximates(spec)),
            "plan refresh, decode": (schedules.decode_graph, backend.capture(spec) >= Capture.DECODE),
            "plan refresh, prefill": (schedules.prefill_graph, backend.capture(spec) >= Capture.ALWAYS),
            "many requests": (schedules.many_requests, True),
            "long context": (partial(schedules.long_context, length=cases.long_context), True),
        }
        yield from (self._case(name + suffix, play, [spec]) for name, (play, applies) in conditions.items() if applies)
        variants = [
            self._case(str(dtype).removeprefix("torch.") + suffix, schedules.every_step, [spec], dtype)
            for dtype in self.other_dtypes
        ]
        for name, cache_dtype in CACHE_DTYPES.items() if backend.precise else ():
            if changed := cases.with_precision(spec, cache_dtype, invariant=cache_dtype is None):
                play = schedules.every_step if cache_dtype else schedules.batch_invariance
                label = f"{name} cache" if cache_dtype else "deterministic"
                variants.append(self._case(label + suffix, play, [changed]))
        yield from (case for case in variants if not case.refusals)

    def _in_this_dtype(self, cases: Cases, named: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        return (item for item in named.items() if self.dtype == torch.float32 or item[0] not in cases.float32_only)

    def _of_kind(self, cases: Cases, accepted: list[Spec]) -> Iterator[_Case]:
        lifetimes: set[type] = set()
        for name, spec in self._in_this_dtype(cases, cases.features):
            yield (case := self._case(name, schedules.every_step, [spec]))
            if case.refusals:
                continue
            if not (spec_lifetimes := {type(part.lifetime) for part in spec.state()}) <= lifetimes or not lifetimes:
                lifetimes |= spec_lifetimes
                yield from self._conditions(cases, spec, f" ({name})" if accepted else "")
            elif name in cases.also_long:
                play = partial(schedules.long_context, length=cases.also_long[name])
                yield self._case(f"long context ({name})", play, [spec])
            accepted.append(spec)

    def cases(self) -> Iterator[_Case]:
        accepted: list[Spec] = []
        kinds = [cases_of(kind.spec) for name in layer_kinds.entries if (kind := layer_kinds[name]).cases]
        for cases in kinds:
            yield from self._of_kind(cases, accepted)
        for name, spec in images.FEATURES.items():
            backend = self.make_backend()
            refusals = backend.unsupported(spec, self.device, self.dtype) or backend.unsupported_images(spec)
            yield _Case(name, refusals, partial(images.check_images, backend, spec, self.device, self.dtype))
        for name, block in blocks.FEATURES.items():
            run = partial(blocks.check_blocks, self._asked([block], self.dtype), block, self.device, self.dtype)
            yield _Case(name, self._refusals([block]), run)
        for size in sorted({spec.page_size for spec in accepted}):
            if len(alike := [spec for spec in accepted if spec.page_size == size]) > 1:
                suffix = f" (pages of {size})" * (size > 1)
                yield self._case(f"unlike layers in one step{suffix}", schedules.unlike_layers, alike)
        for name, config in (model for cases in kinds for model in self._in_this_dtype(cases, cases.models)):
            run = partial(models.check_model, self.make_backend(), config, self.device_name, self.dtype)
            yield _Case(f"model: {name}", self._refusals(models.specs_of(config)), run)


def _result(case: _Case) -> Result:
    if case.refusals:
        return Result(case.name, "refused", "; ".join(case.refusals))
    try:
        return Result(case.name, "passed", f"error {case.run():.1e}")
    except schedules.PastBudget as reason:
        return Result(case.name, "refused", str(reason))
    except Exception as error:  # A backend under test may raise anything.
        return Result(case.name, "failed", str(error) if isinstance(error, Mismatch) else repr(error))


def check_backend(
    backend: str | Backend,
    device: str = "auto",
    dtype: Any = "auto",
    options: Mapping[str, Any] | None = None,
    only: str | Sequence[str] = "*",
) -> Report:
    """Run a backend on every case that it does not refuse, or on those whose names match a shell pattern of `only`.

    A backend that approximates is built with its `exact_options`, under the given ones.
    """
    settings = LoadOptions(attention=backend, device=device, dtype=dtype, attention_options=options)
    target, _ = registry.find_device(settings.device)
    compute_dtype, _ = target.choose_dtype(settings.dtype, torch.bfloat16)

    def make_backend() -> Backend:
        if isinstance(backend, Backend):
            return backend
        exact_options = registry.backends[backend].exact_options
        return registry.make_backend(backend, {**exact_options, **settings.attention_options})

    other_dtypes = [] if settings.dtype else [d for d in (torch.bfloat16, torch.float16) if d != compute_dtype]
    patterns = [only] if isinstance(only, str) else only
    with target.active():
        cases = list(_Suite(make_backend, settings.device, target.torch, compute_dtype, other_dtypes).cases())
        for pattern in patterns:
            if not any(fnmatchcase(case.name, pattern) for case in cases):
                raise ModelingError(f"No case of this backend matches {pattern!r}.")
        results = [_result(case) for case in cases if any(fnmatchcase(case.name, pattern) for pattern in patterns)]
    label = backend if isinstance(backend, str) else type(backend).__name__
    return Report(f"{label} on {target.name} in {str(compute_dtype).removeprefix('torch.')}", tuple(results))
