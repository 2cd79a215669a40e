"""Evaluates a model while the transformers Trainer trains it."""

import sys
import traceback
from collections.abc import Mapping
from typing import Any, Unpack

from accelerate.utils import broadcast_object_list
from tqdm.auto import tqdm
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback

from modeling import checks
from modeling.errors import ModelingError
from modeling.evaluation.data.rows import Data
from modeling.evaluation.evaluate import run_task, summarise
from modeling.evaluation.metrics.metric import METRICS, metric_named
from modeling.evaluation.tasks import read_task
from modeling.integrations.live_model import LiveModel
from modeling.options.evaluation import EvaluationKeywords

MEMORY_FRACTION = 0.1
"""At the first evaluation, training has yet to take the memory for its activations and its optimiser."""


def _calling_trainer(state: Any) -> Any:
    """transformers hands a callback no way to log, so the Trainer is looked up among the callers."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((caller for caller in callers if isinstance(caller, Trainer) and caller.state is state), None)


class EvaluationCallback(TrainerCallback):
    """Evaluates the live weights or adapter at the start, at the end, and every `every` steps (default: at each save).

    It also takes part in each evaluation of the Trainer's own. Results go to `history` and through the Trainer's log,
    as eval_<metric>. It holds a copy of the model, which sleeps between evaluations. The copy is loaded once from
    `base` with `load_options`; by default, from where the Trainer's came.
    """

    def __init__(
        self,
        data: Data,
        every: int | None = None,
        base: str | None = None,
        load_options: Mapping[str, Any] | None = None,
        **options: Unpack[EvaluationKeywords],
    ) -> None:
        self._task = read_task(data, options)
        self._model = LiveModel(base, {"memory_fraction": MEMORY_FRACTION, **(load_options or {})}, sleeps=True)
        self._every = None if every is None else checks.integer("every", every, least=1)
        self._training = False
        self.history: list[dict[str, float]] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        self.history, self._training = [], True
        if trainer := _calling_trainer(state):
            best = (args.metric_for_best_model or "").removeprefix("eval_")
            is_loss = best in self._task.metrics and best in METRICS and METRICS[best].is_loss
            if is_loss and args.greater_is_better:
                raise ModelingError(f"A lower {best} is better. Set greater_is_better=False in the training arguments.")
            handler = trainer.callback_handler  # Early stopping must come after the metrics that it reads.
            handler.callbacks = sorted(
                handler.callbacks, key=lambda callback: isinstance(callback, EarlyStoppingCallback)
            )
        self._evaluate(state, control, context)

    def on_step_end(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        due = state.global_step % self._every == 0 if self._every else control.should_save
        if due or control.should_training_stop:  # Loggers may have closed by the end of training.
            self._evaluate(state, control, context)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        if not self._every and control.should_save:
            self._evaluate(state, control, context)

    def on_evaluate(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        try:
            self._evaluate(state, control, context)
        finally:
            if not self._training:
                self._model.close()
        for name, value in self.history[-1].items():
            if name.startswith("eval_"):
                context["metrics"].setdefault(name, value)

    def on_train_end(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        # With load_best_model_at_end, the weights are no longer those of the last step.
        if not args.load_best_model_at_end:
            self._evaluate(state, control, context)
        self._model.close()
        self._training = False

    def _evaluate(self, state: Any, control: Any, context: Mapping[str, Any]) -> None:
        if self._training and self.history and self.history[-1]["step"] == state.global_step:
            return
        # Every rank must agree on the best model, and on when to stop.
        (logs,) = broadcast_object_list([self._measure(state, context) if state.is_world_process_zero else None])
        if trainer := _calling_trainer(state):
            should_log = control.should_log
            Trainer.log(trainer, logs)  # The `log` of TRL's trainers would also spend the step's own metrics.
            control.should_log = should_log
        else:
            state.log_history.append(logs | {"step": state.global_step})
        self.history.append(dict(state.log_history[-1]))

    def _measure(self, state: Any, context: Mapping[str, Any]) -> dict[str, float]:
        with self._model.synced(context["model"], context.get("processing_class")) as lm:
            result = summarise(self._task, *run_task(lm, self._task, None))
        for note in (note for note in result.notes if not self.history):
            tqdm.write(f"note: {note}")
        shown = (f"{name} {metric_named(name, result.examples).show(value)}" for name, value in result.metrics.items())
        tqdm.write(f"step {state.global_step}: {', '.join(shown)}")
        return {f"eval_{name}": value for name, value in result.metrics.items()}
