"""Runs jobs. There is no background thread: whoever waits for a job steps the engine, for every job in it."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import TypeVar, cast

import torch
from torch import Tensor

from modeling.attention import Capture
from modeling.cache.layout import Layout
from modeling.cache.manager import CacheManager
from modeling.devices import Device
from modeling.engine.limits import check_fits, chunk_tokens
from modeling.engine.lock import EngineLock
from modeling.engine.longrope import RopeSwitches
from modeling.engine.multimodal.encoder import BadImages, ImageEncoder, usable
from modeling.engine.multimodal.inputs import CrossAttentionRows, ImageRows
from modeling.engine.request import Job
from modeling.engine.runner.model_runner import Launched, ModelRunner
from modeling.engine.scheduling.scheduler import Scheduler, Stats
from modeling.engine.sleep import Memory, kv_cache
from modeling.engine.speculation.speculator import DraftAhead, Speculator
from modeling.engine.weight_tracker import WeightTracker
from modeling.errors import ModelingError
from modeling.layers import CausalLM
from modeling.loading.vision.tower import Tower
from modeling.lora.adapter import Adapter, build_adapter
from modeling.lora.manager import MIXED
from modeling.options.loading import LoadOptions
from modeling.parallel.world import World
from modeling.speculation import Drafter

T = TypeVar("T")


def _unloaded() -> ModelingError:
    return ModelingError("The adapter of this request was unloaded or replaced before the request had finished.")


def _half_written() -> ModelingError:
    return ModelingError(
        "An update_weights was cut short, so the weights are partly old and partly new. "
        "Repeat that call, or give it a whole checkpoint's folder."
    )


class Engine:
    """Overlap scheduling: on an asynchronous device each step is queued before the output of the last one is read."""

    runner_class = ModelRunner

    def __init__(
        self,
        model: CausalLM,
        device: Device,
        layout: Layout,
        recurrent: Sequence[Tensor],
        capture: Capture,
        context: int,
        options: LoadOptions,
        world: World,
    ) -> None:
        self.model, self.device, self.layout, self.context = model, device, layout, context
        self.world, self.stats = world, Stats()
        self._recurrent, self._options = recurrent, options
        self.chunk_tokens = chunk_tokens(options.chunk_tokens, model, device)
        self._jobs: dict[Job, None] = {}
        self._lock = EngineLock(device)
        self._in_flight: list[Launched] = []
        self._consistent = True
        self._closed = False
        self._weights = WeightTracker(model)
        self.weights_version = 0
        """Rises with each change of the base weights that is noticed."""
        self.memory = Memory(device, kv_cache(model, layout))
        self.image_encoder: ImageEncoder | None = None
        """For a model with a vision tower."""
        cache = self._new_cache()
        self.runner = self.runner_class(model, device, cache.table, recurrent, capture, context, world.model)
        self.scheduler = self._new_scheduler(cache)

    def run(self, job: Job) -> None:
        with closing(self.steps(job)) as steps:
            for _ in steps:
                pass

    def steps(self, job: Job) -> Generator[None, None, None]:
        """Submit `job`, and yield after each step until it is done. Closing the generator cancels what is left."""
        for request in job.requests:
            check_fits(request, self.layout)
        try:
            self._lock.run(lambda: self._submit(job))
            while job.unfinished and not job.error:
                self._lock.run(self._step)
                yield
            if job.error:
                raise job.error
        finally:
            job.cancelled = True
            # The collector may close a generator at any moment, even in mid-step. Then the next step tidies up.
            if not (self._lock.reentered or self._closed):
                self._lock.run(self._tidy)

    def speculate(self, drafter: Drafter, draft_tokens: int | None, ahead: DraftAhead | None = None) -> None:
        """From now on, verify the drafts of `drafter`: so many a step, or with None as many as pay.

        With `ahead`, verifications overlap as other steps do. The backends must follow positions and carry no state.
        """
        self.runner.overlaps_verification = ahead is not None
        vocabulary = self.model.vocab_size
        self.scheduler.speculator = Speculator(drafter, ahead, draft_tokens, vocabulary, self.device, self.agreed)

    def resume(self, job: Job) -> None:
        """Ask again the logits processors that have paused requests of `job`."""
        self._lock.run(lambda: self._resume(job))

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Hold the engine between steps, with cancelled jobs gone and any earlier fault repaired."""
        with self._lock.hold():
            self._tidy()
            yield

    def together(self, topic: str) -> AbstractContextManager[None]:
        """A block that all ranks of this model run at once, and that fails on all or none. Use it under `exclusive`."""
        return nullcontext()

    def meet(self, topic: str) -> None:
        """Stay at the service of this model's other ranks until they come here too."""

    def agreed(self, value: T) -> T:
        """For a choice that directs a call, but hangs on a clock or a generator: one that holds for all its ranks."""
        return value

    def flush(self) -> None:
        """Forget every cached prefix. Running requests start again from their tokens. Call it under `exclusive`."""
        self._consistent = False
        self._tidy()

    def notice_weights(self, changed: bool = False) -> None:
        """If the weights have changed, renew all that was computed from them. Call it under `exclusive`."""
        self.memory.check_awake()
        weights, adapters = self._weights, self.runner.adapters
        weights.changed |= changed
        weights.poll()
        if not weights.changed:
            return
        self._consistent = False
        self.weights_version += 1
        self._forget_features()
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
            self._fail_users(derived, _unloaded)
            raise
        weights.changed = weights.moved = False

    def overwrite_weights(self, write: Callable[[], None], names: Iterable[str] | None) -> None:
        """`write` overwrites the tensors with these names, or with None all of them. Call it under `exclusive`."""

        def write_together() -> None:  # Otherwise the other ranks would go on using this one's half-written share.
            with self.together("writing weights"):
                write()

        try:
            self._weights.overwrite(write_together, names)
        finally:
            if self._weights.half_written:
                self._fail_users({0, *self.runner.adapters.loaded}, _half_written)
            else:
                self.notice_weights()

    def add_adapter(self, adapter: Adapter) -> int:
        """Returns its slot. Call it under `exclusive`."""
        if stale := self.runner.sampler.widen(adapter.tensors.vocabulary):
            self.flush()
        self.runner.forget_graphs(None if stale else {MIXED})
        return self.runner.adapters.put(adapter)

    def remove_adapter(self, slot: int) -> None:
        """Jobs that still use it fail. Call it under `exclusive`."""
        self._fail_users({slot}, _unloaded)
        self._tidy()
        self._consistent = False
        self.scheduler.cache.forget(lambda cache_salt: isinstance(cache_salt, tuple) and cache_salt[:1] == (slot,))
        self._consistent = True
        self.runner.forget_graphs({MIXED, slot})
        self.runner.adapters.remove(slot)
        self._forget_features(slot)

    @torch.inference_mode(False)
    def sleep(self, keep_weights: bool) -> None:
        """Release the device's memory, until `memory.restore`. Call both under `exclusive`."""
        if self.memory.asleep:
            return
        self.flush()
        self.runner.release()
        self._forget_features()
        merged = (own for adapter in self.runner.adapters.loaded.values() for own in adapter.parameters.values())
        self.memory.release(self.model, keep_weights, [*merged, *(self.tower.parameters() if self.tower else ())])

    def close(self) -> None:
        with self.exclusive():
            self.device.synchronize()
            self._closed = True
            del self.runner, self.scheduler, self.model, self._recurrent, self._in_flight, self._weights
            self.memory, self.image_encoder = Memory(self.device, ()), None

    @property
    def tower(self) -> Tower | None:
        return self.image_encoder.tower if self.image_encoder else None

    @property
    def prefix_cache(self) -> bool:
        return self._options.prefix_cache

    def _new_cache(self) -> CacheManager:
        def copy_row(source: int, target: int) -> None:
            torch._foreach_copy_([part[target] for part in self._recurrent], [part[source] for part in self._recurrent])

        return CacheManager(self.layout, self.context, copy_row)

    def _new_scheduler(self, cache: CacheManager) -> Scheduler:
        scheduler = Scheduler(cache, self.chunk_tokens, self.prefix_cache, self.stats, self.runner)
        scheduler.rope_switches = RopeSwitches.of(self.model, self.context)
        return scheduler

    def _submit(self, job: Job) -> None:
        self._tidy()
        self.memory.check_ready()
        if self._weights.half_written:
            raise _half_written()
        self.notice_weights()
        if {request.adapter for request in job.requests} - {0, *self.runner.adapters.loaded}:
            raise _unloaded()
        if any(request.images for request in job.requests):
            self._get_ready_for_images()
        self._jobs[job] = None
        self.scheduler.waiting.extend(job.requests)

    def _step(self) -> None:
        self._tidy()
        self.memory.check_ready()
        try:
            self._advance()
        except BadImages as error:
            for job in self._jobs:
                held = {image for own in job.requests if own.images for image, _ in own.images.placed}
                job.error = error if held.intersection(error.images) else job.error

    def _get_ready_for_images(self) -> None:
        if not (encoder := usable(self.image_encoder, "A request")).tower.loaded:
            encoder.tower.load()
        if self.runner.images is None:
            rows = CrossAttentionRows if self.layout.images else ImageRows
            self.runner.images = rows(encoder, self.layout, self.stats)

    def _forget_features(self, slot: int | None = None) -> None:
        if self.image_encoder:
            self.image_encoder.forget(slot)

    def _fail_users(self, slots: Collection[int], error: Callable[[], ModelingError]) -> None:
        for job in self._jobs:
            if any(request.adapter in slots and not request.finish_reason for request in job.requests):
                job.error = error()

    def _tidy(self) -> None:
        if self._closed:
            raise ModelingError("This model has been closed.")
        if not self._consistent:
            self._restart()
        if ended := [job for job in self._jobs if job.cancelled or job.error]:
            self._consistent = False
            if any(job.unfinished for job in ended):
                self._abandon(ended)
            for job in ended:
                del self._jobs[job]
                for request in job.requests:
                    request.job = None
            self._consistent = True

    @torch.inference_mode()
    def _abandon(self, jobs: list[Job]) -> None:
        self._commit()
        self.scheduler.abort(jobs)

    def _restart(self) -> None:
        """A step was cut short at an unknown point, so neither the books nor the KV cache can be trusted."""
        self.runner.adapters.restore()
        for row in self.scheduler.rows.requests:
            self.scheduler.rows.save(row)
        self._in_flight, scheduler = [], self._new_scheduler(self._new_cache())
        scheduler.speculator = self.scheduler.speculator
        if scheduler.speculator:
            scheduler.speculator.reset()
        self._jobs = {job: None for job in self._jobs if not job.cancelled}
        for job in self._jobs:
            for request in job.requests:
                request.finish_reason = request.finish_reason or request.check_finished(request.output)
                request.paused_logits = None
            unfinished = [request for request in job.requests if request.finish_reason is None]
            job.unfinished = len(unfinished)
            scheduler.waiting.extend(unfinished)
        self.scheduler, self._consistent = scheduler, True

    @torch.inference_mode()
    def _advance(self) -> None:
        """Schedule and launch a step, and commit the one before it."""
        self._consistent = False
        scheduler, runner, running = self.scheduler, self.runner, self.scheduler.rows
        drafting = scheduler.speculator and scheduler.speculator.begin_step(running, runner.can_verify)
        verifying = next((part.plan for part in self._in_flight if part.plan.width > 1), None)
        if (plan := scheduler.schedule_ahead(verifying) if drafting and verifying else None) is None:
            if drafting or verifying:
                self._commit()
            plan = scheduler.schedule(bool(self._in_flight))
        launched = []
        if plan:
            launched = runner.run(plan, running, any(job.every_layer for job in self._jobs))
            scheduler.launched(plan)
        self._commit()
        self._in_flight = [runner.sample(part, running) for part in launched]
        if plan and scheduler.speculator:
            scheduler.speculator.look_ahead(running)
        if plan and not (self.device.asynchronous and scheduler.can_run_ahead(plan)):
            self._commit()
        if plan and scheduler.speculator:
            scheduler.speculator.end_step(plan, running)
        self._consistent = True

    @torch.inference_mode()
    def _resume(self, job: Job) -> None:
        self._tidy()
        self.memory.check_ready()
        self._consistent = False
        self._commit()
        plan, running = self.scheduler.resume(job), self.scheduler.rows
        if logits := [cast(Tensor, running.requests[row].paused_logits) for row in plan.rows.tolist()]:
            self._in_flight = [self.runner.sample(Launched(plan, torch.stack(logits)), running)]
            self._commit()
        self._consistent = True

    def _commit(self) -> None:
        """Wait for the steps in flight, and record their outcome."""
        launched, self._in_flight = self._in_flight, []
        for plan, _, output in launched:
            self.scheduler.commit(plan, output())
