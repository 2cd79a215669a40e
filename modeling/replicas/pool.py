"""Ray actors that each hold a model. Ray places and restarts them; this hands each piece to one that has room."""

import inspect
import os
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any, Generic, NamedTuple, Self, TypeVar

from modeling.errors import ModelingError
from modeling.options.loading import LoadOptions
from modeling.replicas.cluster import connected

T = TypeVar("T")
MAX_DEATHS = 5
"""So often a replica may die over one piece, or while it loads, before that is taken for the cause."""
_END = object()


class _Actor:
    """Loads outside its constructor, so that an error in loading arrives as any other."""

    def __init__(self, load: Callable[[], Any], folder: str) -> None:
        self._load = load
        with suppress(OSError):  # Relative paths mean what they do for the user, on nodes that have the folder.
            os.chdir(folder)

    @cached_property
    def _state(self) -> Any:
        return self._load()

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """A `ModelingError` is returned, since Ray would raise another kind, with a traceback in its message."""
        try:
            result = function(self._state, *arguments)
            return await result if inspect.isawaitable(result) else result
        except ModelingError as error:
            return error


def _loaded(_: object) -> None:
    pass


class _Sent(NamedTuple):
    actor: Any
    piece: Any
    deaths: int


class Replicas(Generic[T]):
    """Each of `count` processes holds what `load` returns. They start on entering the `with` block."""

    def __init__(self, count: int, options: LoadOptions, load: Callable[[], T]) -> None:
        if options.processes > 1:
            raise ModelingError("A replica is one process on one GPU, so replicas cannot go with torchrun's ranks.")
        if ":" in options.device:
            raise ModelingError(f"Ray gives each replica its GPU, so device={options.device!r} cannot hold.")
        self.count, self._device, self._load = count, options.device, load
        self._ready: list[Any] = []
        self._loading: dict[Any, Any] = {}
        """The actors that are loading or restarting, by the reference that says when they are done."""

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._ray = ray = stack.enter_context(connected())
            actor_class = ray.remote(max_restarts=-1, **self._resources())(_Actor)
            for _ in range(self.count):
                actor = actor_class.remote(self._load, os.getcwd())
                stack.callback(ray.kill, actor)
                self._await_loading(actor)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def call(self, function: Callable[[T], Any]) -> Any:
        """The result of `function` on the first replica that is ready."""
        (result,) = self.map(lambda state, _: function(state), [None])
        return result

    def map(
        self, function: Callable[[T, Any], Any], pieces: Iterable[Any], in_flight: int = 1
    ) -> Generator[Any, None, None]:
        """The results of `function(state, piece)` as they come. An async one runs on `in_flight` pieces at once."""
        ray, remaining, again, sent = self._ray, iter(pieces), deque[tuple[Any, int]](), dict[Any, _Sent]()
        upcoming, shared = next(remaining, _END), ray.put(function)
        while sent or again or upcoming is not _END:
            load = Counter(dict.fromkeys(self._ready, 0))
            load.update(work.actor for work in sent.values() if work.actor in load)
            while (
                (again or upcoming is not _END) and load and load[actor := min(load, key=load.__getitem__)] < in_flight
            ):
                if not again:
                    again.append((upcoming, 0))
                    upcoming = next(remaining, _END)
                piece, deaths = again.popleft()
                sent[actor.call.remote(shared, piece)] = _Sent(actor, piece, deaths)
                load[actor] += 1
            (done,), _ = ray.wait([*self._loading, *sent])
            try:
                result = ray.get(done)
            except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
                work = sent.pop(done, None)
                if work is None or work.deaths + 1 == MAX_DEATHS:
                    when = "over the same rows" if work else "while it loaded the model"
                    raise ModelingError(f"A replica died {MAX_DEATHS} times {when}. {error}") from error
                again.append((work.piece, work.deaths + 1))
                if work.actor in self._ready:
                    self._ready.remove(work.actor)
                    self._await_loading(work.actor)
                continue
            if isinstance(result, ModelingError):
                raise result
            if sent.pop(done, None):
                yield result
            else:
                self._ready.append(self._loading.pop(done))

    def _await_loading(self, actor: Any) -> None:
        self._loading[actor.call.options(max_task_retries=MAX_DEATHS).remote(_loaded)] = actor

    def _resources(self) -> dict[str, Any]:
        """One GPU each; or with none, an equal share of the smallest node's cores."""
        cluster = self._ray.cluster_resources()
        if self._device != "cpu" and (gpus := int(cluster.get("GPU", 0))):
            if self.count > gpus:
                raise ModelingError(f"{self.count} replicas need a GPU each, and Ray has {gpus}.")
            return {"num_gpus": 1, "num_cpus": 0}
        if self._device not in ("auto", "cpu"):
            raise ModelingError(f"Replicas run on the CPU or on GPUs, and Ray has no GPU for device={self._device!r}.")
        nodes = [cores for node in self._ray.nodes() if node["Alive"] and (cores := node["Resources"].get("CPU"))]
        share = min(nodes, default=0) / -(-self.count // max(len(nodes), 1))
        return {"num_cpus": int(share) or int(share * 1000) / 1000, "scheduling_strategy": "SPREAD"}
