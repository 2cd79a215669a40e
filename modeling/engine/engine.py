"""Runs jobs. There is no background thread: of those who wait for jobs, one steps the engine for all."""

import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor

from modeling.attention import BestTokens, Compaction
from modeling.attention.layer import stateful_layers
from modeling.cache.layout import Layout
from modeling.cache.manager import CacheManager
from modeling.engine.extension import EngineExtension, RequestsFailed
from modeling.engine.limits import check_fits, chunk_tokens
from modeling.engine.lock import EngineLock
from modeling.engine.request import Job
from modeling.engine.runner.model_runner import Launched, ModelRunner
from modeling.engine.scheduling.scheduler import Scheduler, Stats
from modeling.engine.sleep import Memory, kv_cache
from modeling.engine.speculation.speculator import Speculator
from modeling.engine.step import StepPlan
from modeling.engine.weight_tracker import WeightTracker
from modeling.errors import ModelingError
from modeling.loading.elastic_pool import ElasticPool
from modeling.loading.plan import LoadPlan
from modeling.lora.adapter import Adapter, build_adapter
from modeling.lora.manager import MIXED
from modeling.parallel.world import World

F = TypeVar("F", bound=EngineExtension)
_ARRIVAL_SECONDS, _GATHER_SECONDS = 0.002, 0.05
"""A step waits while new jobs keep coming so closely, but for no longer than this in all."""


def _unloaded() -> ModelingError:
    return ModelingError("The adapter of this request was unloaded or replaced before the request had finished.")


def _half_written() -> ModelingError:
    return ModelingError(
        "An update_weights was cut short, so the weights are partly old and partly new. "
        "Repeat that call, or give it a whole checkpoint's folder."
    )


def _compactor(plan: LoadPlan) -> Callable[[Compaction], None]:
    """The function that has each backend with `BestTokens` parts compact its layers."""
    layers = list(stateful_layers(plan.model))
    groups = [g for g in plan.resolution.groups if any(isinstance(part.lifetime, BestTokens) for part in g.parts)]

    def compact(compaction: Compaction) -> None:
        for group in groups:
            group.backend.compact(group.spec, [layers[index].state for index in group.layers], compaction)

    return compact


class Engine:
    """Overlap scheduling: on an asynchronous device each step is queued before the output of the last one is read."""

    ranks_step_alike = False
    """Whether other ranks must have the same jobs at each step."""

    def __init__(
        self,
        plan: LoadPlan,
        layout: Layout,
        recurrent: Sequence[Tensor],
        elastic: ElasticPool | None,
        runner: ModelRunner,
        extensions: Sequence[EngineExtension],
        stats: Stats,
        world: World,
    ) -> None:
        self.model, self.device, self.context = plan.model, plan.device, plan.context
        self.layout = layout
        self.runner = runner
        self.stats = stats
        self.world = world
        self.chunk_tokens = chunk_tokens(plan)
        self.prefix_cache: bool = plan.options.prefix_cache
        self.weights_version = 0
        """Rises with each change of the base weights that is noticed."""
        scratch = [tensor for extension in extensions for tensor in extension.scratch]
        self.memory = Memory(self.device, [*kv_cache(self.model, layout), *scratch], elastic)
        self._recurrent = recurrent
        self._compact = _compactor(plan)
        self._extensions = extensions
        self._speculator = self.extension(Speculator)
        self._submitted: dict[Job, None] = {}
        """Jobs that the next step admits. Threads add theirs without the lock."""
        self._jobs: dict[Job, None] = {}
        self._lock = EngineLock(self.device)
        self._in_flight: list[Launched] = []
        self._consistent = True
        """False while the bookkeeping is being changed. If it is still False at the next turn, there was a fault."""
        self._closed = False
        self._weights = WeightTracker(self.model)
        self.scheduler = self._new_scheduler()

    def extension(self, kind: type[F]) -> F | None:
        return next((extension for extension in self._extensions if isinstance(extension, kind)), None)

    def run(self, job: Job) -> None:
        try:
            self.submit(job)
            while not job.ended:
                self.wait(lambda: job.ended)
        finally:
            job.cancelled = True
            self.withdraw(job)
        if job.error:
            raise job.error

    def steps(self, job: Job) -> Generator[None, None, None]:
        """Submit `job`, and yield after each step until it is done. Closing the generator cancels what is left."""
        try:
            self.submit(job)
            while not job.ended:
                self.wait()
                yield
        finally:
            job.cancelled = True
            self.withdraw(job)
        if job.error:
            raise job.error

    def submit(self, job: Job) -> None:
        """Hand `job` to the next step, without waiting for the current one. The caller must `withdraw` it later."""
        for request in job.requests:
            check_fits(request, self.layout)
        self._submitted[job] = None

    def wait(self, until: Callable[[], bool] = lambda: True) -> None:
        """Make steps, or sleep while another thread does, until `until()` after one. Any thread may call `until`."""
        self._lock.share(self._step, until)

    def withdraw(self, job: Job) -> None:
        """Cancel what is left of `job`, and free its pages."""
        job.cancelled = True
        self._submitted.pop(job, None)
        # The collector may close a generator at any moment, even in mid-step. Then the next step tidies up.
        if not (job.ended or self._lock.reentered or self._closed):
            self._lock.run(self._clean_up)

    def resume(self, job: Job, tokens: Tensor, length: int) -> None:
        """Give request i of `job` the token `tokens[i]`, if it is paused after `length` tokens of output.

        `tokens` are int32 on the device, and nothing waits for them. Ranks that share requests get the first one's.
        """
        self._lock.run(lambda: self._resume(job, tokens, length))

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Hold the engine between steps, with cancelled jobs gone and any earlier fault repaired."""
        with self._lock.hold():
            self._clean_up()
            yield

    def fail_together(self, label: str) -> AbstractContextManager[None]:
        """A block that all ranks of this model run at once, and that fails on all or none. Use it under `exclusive`."""
        return nullcontext()

    def barrier(self, label: str) -> None:
        """Wait until this model's other ranks come here too, and serve their expert calls meanwhile."""

    def flush(self) -> None:
        """Forget every cached prefix. Running requests start again from their tokens. Call it under `exclusive`."""
        self._consistent = False
        self._clean_up()

    def notice_weights(self, changed: bool = False) -> None:
        """If the weights have changed, renew all that was computed from them. Call it under `exclusive`."""
        self.memory.check_awake()
        weights, adapters = self._weights, self.runner.adapters
        weights.changed |= changed
        weights.poll()
        if weights.watched_closely and not self.device.pads_graphs:  # Such graphs are cheap, and modules may be others.
            self.runner.forget_graphs(None)
        if not weights.changed:
            return
        self._consistent = False
        self.weights_version += 1
        self._forget_derived()
        for job in self._jobs:
            job.read_again()
        self.flush()
        derived = {slot: adapter for slot, adapter in adapters.loaded.items() if adapter.derived}
        try:
            if weights.moved or derived:
                self.runner.forget_graphs(None if weights.moved else {MIXED, *derived})
            for slot, adapter in derived.items():
                adapters.put(build_adapter(self.model, adapter.tensors, adapter.merge), slot)
        except BaseException:
            self._fail_jobs_using(derived, _unloaded)
            raise
        weights.changed = weights.moved = False

    def expect_untracked_writes(self) -> None:
        """The user has the modules now, and may write to the weights in ways that torch does not record."""
        if not (self._weights.watched_closely or self._lock.reentered):
            self._lock.run(self._watch_closely)

    def overwrite_weights(self, write: Callable[[], None], names: Iterable[str] | None) -> None:
        """`write` overwrites the tensors with these names, or with None all of them. Call it under `exclusive`."""

        def write_together() -> None:  # Otherwise the other ranks would go on using this one's half-written share.
            with self.fail_together("writing weights"):
                write()

        try:
            self._weights.overwrite(write_together, names)
        finally:
            if self._weights.half_written:
                self._fail_jobs_using({0, *self.runner.adapters.loaded}, _half_written)
            else:
                self.notice_weights()

    def grow_vocabulary(self, size: int) -> None:
        """Make room for tokens below `size`. Call it under `exclusive`."""
        if self.runner.sampler.grow_vocabulary(size):
            self.flush()
            self.runner.forget_graphs(None)

    def add_adapter(self, adapter: Adapter) -> int:
        """Returns the adapter's slot. Call it under `exclusive`."""
        self.grow_vocabulary(adapter.tensors.vocabulary)
        self.runner.forget_graphs({MIXED})
        return self.runner.adapters.put(adapter)

    def remove_adapter(self, slot: int) -> None:
        """Jobs that still use the adapter fail. Call it under `exclusive`."""
        self._fail_jobs_using({slot}, _unloaded)
        self._clean_up()
        self._consistent = False
        self.scheduler.cache.forget(lambda cache_salt: isinstance(cache_salt, tuple) and cache_salt[:1] == (slot,))
        self._consistent = True
        self.runner.forget_graphs({MIXED, slot})
        self.runner.adapters.remove(slot)
        self._forget_derived(slot)

    @torch.inference_mode(False)
    def sleep(self, keep_weights: bool) -> None:
        """Release the device's memory, until `memory.restore`. Call both under `exclusive`."""
        if self.memory.asleep:
            return
        self.flush()
        self.runner.release()
        self._forget_derived()
        adapters = self.runner.adapters.loaded.values()
        kept: list[Tensor] = [weight for adapter in adapters for weight in adapter.parameters.values()]
        kept += [weight for extension in self._extensions for weight in extension.weights()]
        self.memory.release(self.model, keep_weights, kept)

    def close(self) -> None:
        with self.exclusive():
            self.device.synchronize()
            self._closed = True
            if self.memory.elastic:
                self.memory.elastic.resize(0)
            del self.runner, self.scheduler, self.model, self._recurrent, self._compact, self._in_flight, self._weights
            self.memory, self._extensions, self._speculator = Memory(self.device, ()), (), None

    def _new_scheduler(self) -> Scheduler:
        def copy_row(source: int, target: int) -> None:
            for dtype in {part.dtype for part in self._recurrent}:  # Tensors of one dtype share a kernel.
                parts = [part for part in self._recurrent if part.dtype == dtype]
                torch._foreach_copy_([part[target] for part in parts], [part[source] for part in parts])

        cache = CacheManager(self.layout, self.context, copy_row, self.memory.elastic, self._compact)
        cache.return_borrowed()
        return Scheduler(
            cache, self.chunk_tokens, self.prefix_cache, self.stats, self.runner, self._extensions, self._speculator
        )

    def _watch_closely(self) -> None:
        self._clean_up()
        self._weights.watch_closely()

    def _admit(self, jobs: Sequence[Job]) -> None:
        """Queue the requests of submitted jobs. A refusal is the error of its job, whichever thread is stepping."""
        refusal = None
        try:
            self._get_ready()
        except ModelingError as error:
            refusal = error
        for job in jobs:
            if job not in self._jobs:
                job.error = refusal or self._refusal(job)
                self._consistent = False
                self._jobs[job] = None
                self.scheduler.waiting.extend(job.requests)
                self._consistent = True
            self._submitted.pop(job, None)

    def _get_ready(self) -> None:
        if self._weights.half_written:
            raise _half_written()
        self.notice_weights()
        if self.runner.ran_with_hooks or self.model.has_user_hooks():  # A hook may change what is computed.
            self.flush()
            self.runner.ran_with_hooks = False

    def _refusal(self, job: Job) -> ModelingError | None:
        if {request.adapter for request in job.requests} - {0, *self.runner.adapters.loaded}:
            return _unloaded()
        try:
            for extension in self._extensions:
                extension.prepare(job.requests)
        except ModelingError as error:
            return error
        return None

    def _await_others(self) -> None:
        """Threads that were answered in one step come back together. One prefill for all beats several small ones."""
        deadline, seen = time.perf_counter() + _GATHER_SECONDS, max(len(self._jobs) // 2, 1)
        while self._lock.num_waiting > 2 and len(self._submitted) > seen and time.perf_counter() < deadline:
            seen = len(self._submitted)
            time.sleep(_ARRIVAL_SECONDS)

    def _step(self) -> None:
        self._await_others()
        self._clean_up()
        self.memory.check_ready()
        if self._submitted:
            self._admit(list(self._submitted))
            self._clean_up()
        try:
            if self._jobs:
                self._advance()
        except RequestsFailed as error:
            for job in self._jobs:
                if any(map(error.affects, job.requests)):
                    job.error = error
        self._clean_up()

    def _forget_derived(self, adapter: int | None = None) -> None:
        for extension in self._extensions:
            extension.forget(adapter)

    def _fail_jobs_using(self, slots: Collection[int], error: Callable[[], ModelingError]) -> None:
        for job in self._jobs:
            if any(request.adapter in slots and not request.finish_reason for request in job.requests):
                job.error = error()

    def _clean_up(self) -> None:
        """Repair the state after a fault, and end the jobs that are finished, were cancelled or have failed."""
        if self._closed:
            raise ModelingError("This model has been closed.")
        if not self._consistent:
            self._restart()
        if ended := [job for job in self._jobs if job.cancelled or job.error or not job.unfinished]:
            self._consistent = False
            if any(job.unfinished for job in ended):
                self._abandon(ended)
            if len(ended) == len(self._jobs):
                self.scheduler.cache.return_borrowed()
            for job in ended:
                self._submitted.pop(job, None)
                for request in job.requests:
                    request.job = None
                job.ended = True
                del self._jobs[job]
            self._consistent = True

    @torch.inference_mode()
    def _abandon(self, jobs: list[Job]) -> None:
        self._commit()
        self.scheduler.abort(jobs)

    def _restart(self) -> None:
        """A step was cut short at an unknown point, so neither the bookkeeping nor the KV cache can be trusted."""
        self.runner.adapters.restore()
        for row in self.scheduler.running.requests:
            self.scheduler.running.save(row)
        self._in_flight, scheduler = [], self._new_scheduler()
        for extension in self._extensions:
            extension.reset()
        for job in self._jobs:
            requests = () if job.cancelled else job.requests
            for request in requests:
                request.finish_reason = request.finish_reason or request.check_finished(request.output)
                request.paused = False
            unfinished = [request for request in requests if request.finish_reason is None]
            job.unfinished = len(unfinished)
            scheduler.waiting.extend(unfinished)
        self.scheduler, self._consistent = scheduler, True

    @torch.inference_mode()
    def _advance(self) -> None:
        """Schedule and launch a step, and commit the one before it."""
        self._consistent = False
        scheduler, running, speculator = self.scheduler, self.scheduler.running, self._speculator
        if (plan := self._schedule()) is None:
            self._commit()
        else:
            launched = self.runner.run(plan, running, any(job.all_hidden_states for job in self._jobs))
            scheduler.launched(plan)
            self._commit()
            self._in_flight = [self.runner.sample(part, running) for part in launched]
            if speculator:
                speculator.look_ahead(running)
            if not (self.device.asynchronous and scheduler.can_run_ahead(plan)):
                self._commit()
            if speculator:
                speculator.end_step(plan, running)
        self._consistent = True

    def _schedule(self) -> StepPlan | None:
        """Drafts continue the tokens that the host has, so a step in flight is committed first, unless both verify."""
        if self._speculator:
            drafting = self._speculator.begin_step(self.scheduler.running, self.runner.can_verify)
            verifying = next((part.plan for part in self._in_flight if part.plan.verify_width > 1), None)
            if drafting and verifying and (plan := self.scheduler.schedule_ahead(verifying)):
                return plan
            if drafting or verifying:
                self._commit()
        return self.scheduler.schedule(bool(self._in_flight))

    @torch.inference_mode()
    def _resume(self, job: Job, tokens: Tensor, length: int) -> None:
        self._clean_up()
        self.memory.check_ready()
        self._consistent = False
        self._commit()
        self.runner.agree_on(tokens)
        plan, indices = self.scheduler.resume(job, length, tokens)
        if len(indices):
            self._in_flight = [self.runner.take_tokens(plan, indices, tokens)]
        self._consistent = True

    def _commit(self) -> None:
        """Wait for the steps in flight, and record their outcome."""
        launched, self._in_flight = self._in_flight, []
        for plan, _, output in launched:
            self.scheduler.commit(plan, output())
