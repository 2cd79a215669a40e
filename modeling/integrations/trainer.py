"""Evaluates a model while the transformers Trainer trains it."""

import json
import math
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Unpack

from accelerate.utils import broadcast_object_list
from tqdm.auto import tqdm
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback

from modeling import checks
from modeling.errors import ModelingError, printable
from modeling.evaluation.data.rows import Data
from modeling.evaluation.evaluate import evaluate_task
from modeling.evaluation.metrics.metric import METRICS, metric_named
from modeling.evaluation.outputs import write_text
from modeling.evaluation.runner import LocalModel
from modeling.evaluation.tasks import read_task
from modeling.integrations.live_model import LiveModel
from modeling.lora.provenance import PROVENANCE_FILE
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
    as eval_<metric>, or with a `name` as eval_<name>_<metric>. A callback whose metrics an earlier one has too is named
    after its data. A failure is reported and listed in `failures`, and training goes on.

    It holds a copy of the model, which sleeps between evaluations. The copy is loaded once from `base` with
    `load_options`; by default, from where the Trainer's came.
    """

    def __init__(
        self,
        data: Data,
        every: int | None = None,
        base: str | None = None,
        load_options: Mapping[str, Any] | None = None,
        name: str | None = None,
        **options: Unpack[EvaluationKeywords],
    ) -> None:
        self._model = LiveModel(base, {"memory_fraction": MEMORY_FRACTION, **(load_options or {})}, sleeps=True)
        self._task = read_task(data, options, self._model.options.hub)
        self._every = None if every is None else checks.integer("every", every, least=1)
        if name is not None and not (isinstance(name, str) and name):
            raise ModelingError(f"name must be text that is not empty, not {name!r:.60}.")
        self.name = name
        self.history: list[dict[str, float]] = []
        self.failures: dict[int, str] = {}
        """The reason for each step whose evaluation failed."""
        self._training = False
        self._last_step: int | None = None
        self._notes: list[str] = []
        self._metrics = set(self._task.metrics)
        """The names that it logs, as far as they are known. A scorer's are not, until it has run."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        self.history, self.failures = [], {}
        self._training, self._last_step, self._notes = True, None, []
        if trainer := _calling_trainer(state):
            best = (args.metric_for_best_model or "").removeprefix("eval_").removeprefix(f"{self.name}_")
            is_loss = best in self._task.metrics and best in METRICS and METRICS[best].is_loss
            if is_loss and args.greater_is_better:
                raise ModelingError(f"A lower {best} is better. Set greater_is_better=False in the training arguments.")
            handler = trainer.callback_handler  # Early stopping must come after the metrics that it reads.
            handler.callbacks = sorted(handler.callbacks, key=lambda other: isinstance(other, EarlyStoppingCallback))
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
        if state.global_step in self.failures:
            self._stand_in_for_best_metric(args, state, context["metrics"])
            return
        for name, value in self.history[-1].items():
            if name.startswith("eval_") and math.isnan(context["metrics"].get(name, math.nan)):
                context["metrics"][name] = value

    def on_save(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        self._leave_provenance(args, state, context["model"], f"checkpoint-{state.global_step}")

    def on_train_end(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        # With load_best_model_at_end, the weights are no longer those of the last step.
        if not args.load_best_model_at_end:
            self._evaluate(state, control, context)
        self._leave_provenance(args, state, context["model"], "")
        self._model.close()
        self._training = False

    @contextmanager
    def _reporting(self, step: int, what: str) -> Iterator[list[str]]:
        """Nothing that goes wrong in this block ends the training. The list then holds the reason."""
        reasons: list[str] = []
        try:
            yield reasons
        except Exception as error:
            reasons.append(str(error) if isinstance(error, ModelingError) else f"{type(error).__name__}: {error}")
            tqdm.write(printable(f"step {step}: {what} failed, and training goes on. {reasons[0]}"), sys.stderr)

    def _leave_provenance(self, args: Any, state: Any, model: Any, subfolder: str) -> None:
        with self._reporting(state.global_step, f"writing {PROVENANCE_FILE}"):
            if args.should_save and (folder := Path(args.output_dir, subfolder)).is_dir():
                write_text(folder / PROVENANCE_FILE, json.dumps(self._model.provenance(model).to_json()))

    def _evaluate(self, state: Any, control: Any, context: Mapping[str, Any]) -> None:
        if self._training and self._last_step == state.global_step:
            return
        step = self._last_step = state.global_step
        metrics: dict[str, float] = {}
        with self._reporting(step, f"the evaluation on {self._task.origin}") as reasons:
            metrics = self._measure(state, context) if state.is_world_process_zero else {}
        # Every rank must agree on the best model, and on when to stop.
        metrics, reasons = broadcast_object_list([metrics, reasons])
        self.failures.pop(step, None)
        if reasons:
            self.failures[step] = reasons[0]
            return
        trainer = _calling_trainer(state)
        self._metrics |= metrics.keys()
        self._keep_apart(trainer.callback_handler.callbacks if trainer else [self])
        logs = {"_".join(filter(None, ["eval", self.name, name])): value for name, value in metrics.items()}
        if trainer:
            should_log = control.should_log
            Trainer.log(trainer, logs)  # The `log` of TRL's trainers would also spend the step's own metrics.
            control.should_log = should_log
        else:
            state.log_history.append(logs | {"step": step})
        self.history.append(dict(state.log_history[-1]))

    def _keep_apart(self, callbacks: list[Any]) -> None:
        """Take a name if another callback would log the same metric: one that stands earlier, or has logged it."""
        place = callbacks.index(self) if self in callbacks else len(callbacks)
        rivals = [
            other
            for index, other in enumerate(callbacks)
            if isinstance(other, EvaluationCallback) and other is not self and (index < place or other.history)
        ]
        if self.history or not any(other.name == self.name and other._metrics & self._metrics for other in rivals):
            return
        stem = "" if self._task.origin == "The data" else re.sub(r"\W+", "_", Path(self._task.origin).stem)
        names = (stem, *(f"{self.name or stem or 'data'}{number}" for number in range(2, len(callbacks) + 2)))
        self.name = next(name for name in names if name and all(other.name != name for other in rivals))

    def _stand_in_for_best_metric(self, args: Any, state: Any, metrics: dict[str, float]) -> None:
        """The Trainer would raise without its metric. NaN is never the best, and must not count against patience."""
        if not (trainer := _calling_trainer(state)) or not args.metric_for_best_model:
            return
        best = args.metric_for_best_model.removeprefix("eval_")
        is_ours = best.removeprefix(f"{self.name}_") in self._metrics or not self.history
        if is_ours and f"eval_{best}" not in metrics:
            metrics[f"eval_{best}"] = math.nan
            for other in trainer.callback_handler.callbacks:
                if isinstance(other, EarlyStoppingCallback):
                    other.early_stopping_patience_counter -= 1

    def _measure(self, state: Any, context: Mapping[str, Any]) -> dict[str, float]:
        with self._model.synced(context["model"], context.get("processing_class")) as lm:
            task, result = evaluate_task(LocalModel(lm), self._task, None, is_stored=False, label=None)
        for note in (note for note in result.notes if note not in self._notes):
            tqdm.write(printable(f"note: {note}"))
        self._notes = result.notes
        shown = (f"{name} {metric_named(name, result.examples).show(value)}" for name, value in result.metrics.items())
        asked = (" (chat template)" if task.chat else " (raw text)") if self._task.detects_chat else ""
        tqdm.write(f"step {state.global_step}: {', '.join(shown)}{asked}")
        return result.metrics
