"""Ray actors that each hold a model. Each piece of work goes to one that has room, and again if that one dies."""

import inspect
import os
import warnings
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any, Generic, NamedTuple, Self, TypeVar

from modeling.errors import ModelingError
from modeling.options.loading import LoadOptions
from modeling.replicas.cluster import connected

T = TypeVar("T")
MAX_DEATHS = 5
"""So often a replica may die over one piece, or while it loads, before that is taken for the cause."""


class _Actor:
    """Loads outside its constructor, so that an error in loading arrives as any other."""

    def __init__(self, folder: str) -> None:
        with suppress(OSError):  # Relative paths mean what they do for the user, on nodes that have the folder.
            os.chdir(folder)
        self._state: Any = None
        self._warnings: list[str] = []
        warnings.showwarning = lambda message, *_, **__: self._warnings.append(str(message))

    async def load(self, load: Callable[[], Any]) -> tuple[Any, list[str]]:
        return await self.call(lambda _: setattr(self, "_state", load()))

    async def call(self, function: Callable[..., Any], *arguments: Any) -> tuple[Any, list[str]]:
        """The result and new warnings. A `ModelingError` is returned, since Ray would put a traceback in its text."""
        try:
            result = function(self._state, *arguments)
            result = await result if inspect.isawaitable(result) else result
        except ModelingError as error:
            result = error
        issued, self._warnings = self._warnings, []
        return result, issued


class _Sent(NamedTuple):
    actor: Any
    piece: Any
    deaths: int
    """How many replicas have died over it."""


class Replicas(Generic[T]):
    """Each of `count` processes holds what `load` returns. They start on entering the `with` block."""

    def __init__(self, count: int, options: LoadOptions, load: Callable[[], T]) -> None:
        if options.processes > 1:
            raise ModelingError("A replica is one process on one GPU, so replicas cannot go with torchrun's ranks.")
        if ":" in options.device:
            raise ModelingError(f"Ray gives each replica its GPU, so device={options.device!r} cannot hold.")
        self.count, self._device, self._load = count, options.device, load
        self._ready: list[Any] = []
        self._loading: dict[Any, _Sent] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._ray = stack.enter_context(connected())
            stack.callback(self._kill_all)
            self._actor_class = self._ray.remote(**self._resources())(_Actor)
            for _ in range(self.count):
                self._start(deaths=0)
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
        ray, remaining, sent = self._ray, iter(pieces), dict[Any, _Sent]()
        unsent, shared = deque((piece, 0) for piece in islice(remaining, 1)), ray.put(function)
        while sent or unsent:
            while unsent and (actor := self._with_room(sent.values(), in_flight)):
                piece, deaths = unsent.popleft()
                sent[actor.call.remote(shared, piece)] = _Sent(actor, piece, deaths)
                unsent.extend((piece, 0) for piece in islice(remaining, not unsent))
            (done,), _ = ray.wait([*self._loading, *sent])
            is_piece = done in sent
            work = (sent if is_piece else self._loading).pop(done)
            try:
                result, issued = ray.get(done)
            except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
                self._replace(work, is_piece, error)
                unsent.extendleft([(work.piece, work.deaths + 1)] * is_piece)
                continue
            for message in issued:
                warnings.warn(message, stacklevel=1)
            if isinstance(result, ModelingError):
                raise result
            if is_piece:
                yield result
            else:
                self._ready.append(work.actor)

    def _with_room(self, sent: Iterable[_Sent], in_flight: int) -> Any:
        pieces = Counter(work.actor for work in sent)
        return min((actor for actor in self._ready if pieces[actor] < in_flight), key=pieces.__getitem__, default=None)

    def _start(self, deaths: int) -> None:
        actor = self._actor_class.remote(os.getcwd())
        self._loading[actor.load.remote(self._load)] = _Sent(actor, None, deaths)

    def _replace(self, work: _Sent, is_piece: bool, error: Exception) -> None:
        """Start another replica, unless that was done for an earlier piece of the same one."""
        self._ray.kill(work.actor)
        if work.deaths + 1 == MAX_DEATHS:
            when = "over the same rows" if is_piece else "while loading"
            raise ModelingError(f"{MAX_DEATHS} replicas have died {when}. {error}") from error
        if not is_piece or work.actor in self._ready:
            warnings.warn("A replica has died. Another takes its place and its work.", stacklevel=1)
            self._ready = [actor for actor in self._ready if actor is not work.actor]
            self._start(0 if is_piece else work.deaths + 1)

    def _kill_all(self) -> None:
        for actor in (*self._ready, *(work.actor for work in self._loading.values())):
            self._ray.kill(actor)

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
