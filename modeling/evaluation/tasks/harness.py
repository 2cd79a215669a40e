"""The data "lm-eval:TASK". The harness writes the requests and computes the metrics; each document is one record."""

import difflib
import importlib.util
import io
import json
import random
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from importlib import metadata
from itertools import groupby
from typing import Any, Self

import numpy as np

from modeling.api.perplexity import windows
from modeling.api.scoring import Scored
from modeling.api.text.boundary import encode_pair, encode_text
from modeling.errors import ModelingError
from modeling.evaluation.data.cells import json_safe
from modeling.evaluation.data.examples import Example, Examples
from modeling.evaluation.metrics.metric import AGGREGATIONS, Metrics, Record
from modeling.evaluation.spool import spooled
from modeling.evaluation.tasks.encoding import WHAT, Encoder, Span
from modeling.evaluation.tasks.task import Encoded, Task
from modeling.options.evaluation import EvaluationOptions
from modeling.options.sampling import TemplateKeywords
from modeling.user_files import user_path

PREFIX = "lm-eval:"
_OPTIONS = ("limit", "shots", "chat", "system", "group_by")
"""The harness's --limit, --num_fewshot, --apply_chat_template and --system_instruction, and our groups."""
_CHAT = re.compile("\ufdd1(.*?)\ufdd1")
"""Messages within a request, as JSON. Each model renders them with its own chat template."""


@dataclass(frozen=True)
class Document(Example):
    subtask: str = ""
    number: int = 0
    requests: tuple[tuple[str, tuple[Any, ...], int], ...] = ()
    """The kind of each, its arguments, and how often it is made."""

    @property
    def content(self) -> str:
        return ascii(self.requests)


def is_harness_task(data: Any) -> bool:
    return isinstance(data, str) and data.startswith(PREFIX)


@contextmanager
def _as_modeling_errors(origin: str) -> Iterator[None]:
    try:
        yield
    except ModelingError:
        raise
    except Exception as error:  # The harness reports bad task files and missing data with errors of many kinds.
        raise ModelingError(f"{origin}: {type(error).__name__}: {error}") from error


@contextmanager
def _seeded_as_the_harness() -> Iterator[None]:
    """Some tasks shuffle their choices with the global generators."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(1234)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _load(name: str) -> tuple[dict[str, Any], Any]:
    """The harness's tasks by name, and the group that aggregates them, if there is one."""
    if not importlib.util.find_spec("lm_eval"):
        raise ModelingError(f'{PREFIX}{name} needs the harness: pip install "radix-modeling[lm-eval]"')
    from lm_eval.tasks import TaskManager

    if name.endswith((".yaml", ".yml")):
        if not (path := user_path(name)).is_file():
            raise ModelingError(f"There is no task file {path}.")
        # A group names its tasks, which the harness finds in the files around it.
        group = re.search(
            r"""(?:^|[{,] *")group"? *: *["']?([\w.-]+)""", path.read_text("utf-8", "replace"), re.MULTILINE
        )
        manager = TaskManager(include_path=path.parent if group else None, include_defaults=False)
        name = group[1] if group else str(path)
    elif name not in (manager := TaskManager()).all_tasks:
        hint = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, manager.all_tasks, 1))
        raise ModelingError(f"lm-eval has no task {name!r}.{hint} `modeling lm-eval ls tasks` lists them.")
    loaded = manager.load([name])
    return loaded["tasks"], next(iter(loaded["groups"].values()), None)


def _deferred_template(messages: Any, add_generation_prompt: bool = True) -> str:
    return f"\ufdd1{json.dumps([messages, add_generation_prompt])}\ufdd1"


def _build_requests(task: Any, options: Any) -> None:
    """As `simple_evaluate` does. A task whose file says 0 shots never gets any."""
    if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
        raise ModelingError(f"{task.task_name} runs generated code or needs images. Run it with `modeling lm-eval`.")
    shots = task.get_config("num_fewshot")
    task.set_config("num_fewshot", options.shots if "shots" in options.given() and shots != 0 else shots or 0)
    task.set_fewshot_seed(1234)
    with redirect_stderr(io.StringIO()):  # It has a progress bar for each task.
        task.build_all_requests(
            limit=options.limit,
            system_instruction=options.system,
            apply_chat_template=bool(options.chat),
            fewshot_as_multiturn=True,
            chat_template=_deferred_template if options.chat else None,
        )


def _document(task: Any, instances: Sequence[Any]) -> Document:
    first = instances[0]
    prompt = _CHAT.sub(
        lambda chat: "\n".join(f"{m['role']}: {m['content']}" for m in json.loads(chat[1])[0]), first.args[0]
    )
    choices = tuple(each.args[1].strip() for each in instances) if task.OUTPUT_TYPE == "multiple_choice" else ()
    target = task.doc_to_target(first.doc)
    answer = choices[target] if isinstance(target, int) and 0 <= target < len(choices) else target
    return Document(
        place=f"{task.task_name}, document {first.doc_id}",
        answers=("" if first.request_type == "loglikelihood_rolling" else str(answer),),
        prompt=prompt,
        choices=choices,
        row=first.doc,
        subtask=task.task_name,
        number=first.doc_id,
        requests=tuple((each.request_type, each.args, each.repeats) for each in instances),
    )


def _metric_name(metric: str, filter_name: str) -> str:
    return metric if filter_name == "none" else f"{metric},{filter_name}"


class HarnessTask(Task):
    """One task, or a group or a tag, whose tasks are then the groups of the result."""

    kind, title = "lm-eval", "lm-eval's metrics"
    batch_sizes = (64, 2048)
    metrics = ()
    has_open_metrics = True

    def __init__(self, data: str, options: Mapping[str, Any], one_of_several: bool) -> None:
        self._instances: dict[tuple[str, int], list[Any]] = defaultdict(list)
        with _as_modeling_errors(data), _seeded_as_the_harness():
            self._tasks, self._group = _load(data.removeprefix(PREFIX))
            for name, task in self._tasks.items():
                _build_requests(task, EvaluationOptions(**options))
                for instance in sorted(task.instances, key=lambda instance: (instance.doc_id, instance.idx)):
                    self._instances[name, instance.doc_id].append(instance)
            documents = spooled(_document(self._tasks[name], found) for (name, _), found in self._instances.items())
        self._aggregated = {each.metric: each for each in getattr(self._group, "aggregate_metric_list", None) or ()}
        is_pooled = len(self._tasks) > 1 and not self._aggregated
        notes = [f"The harness has no value for {data} as a whole, so its documents are pooled."] * is_pooled
        super().__init__(Examples(data, self.kind, documents, notes, defaultdict(list)), None, options, one_of_several)

    def encode(self, encoder: Encoder, example: Example) -> Encoder:
        """The harness cuts what is too long, so nothing is refused."""
        return encoder

    def portable(self, indices: Sequence[int], with_scorer: bool = False) -> Self:
        task = super().portable(indices)
        task._tasks, task._group, task._instances, task._aggregated = {}, None, {}, {}
        return task

    def plain_texts(self, example: Example) -> list[str]:
        return []

    def run(self, encoder: Encoder, batch: Sequence[Encoded]) -> Iterator[dict[int, Record]]:
        from lm_eval.api.instance import Instance

        model, by_kind = self._model(encoder), defaultdict[str, list[Any]](list)
        responses: dict[int, list[list[Any]]] = {item.index: [] for item in batch}
        for item in batch:
            document: Any = item.example
            for kind, arguments, repeats in document.requests:
                arguments = (self._rendered(model, arguments[0]), *arguments[1:])
                instance = Instance(kind, {}, arguments, 0, (document.subtask, document.number, repeats))
                responses[item.index].append(instance.resps)
                by_kind[kind] += [instance] * repeats
        for kind, instances in by_kind.items():
            for instance, response in zip(instances, getattr(model, kind)(instances, disable_tqdm=True), strict=True):
                instance.resps.append(response)
        yield {index: {"responses": json_safe(found)} for index, found in responses.items()}

    def spans(self, encoded: Encoded, stored: Record) -> list[Span]:
        document: Any = encoded.example
        prompts, model, sequences = encoded.tokens.prompts, self._model(encoded.tokens), list[Scored]()
        for number, (kind, (context, *more), _) in enumerate(document.requests):
            context = self._rendered(model, context)
            if kind == "loglikelihood_rolling":
                sequences += windows(encode_text(prompts, context, WHAT), prompts.context, prompts.context)
            elif ending := more[0] if kind == "loglikelihood" else stored["responses"][number][0] if stored else ".":
                sequences.append(encode_pair(prompts, context, ending, WHAT))
        cuts = (min(max(len(tokens) - 1 - prompts.context, 0), start - 1) for tokens, start, _ in sequences)
        return [Span(s.tokens[cut : s.start], s.tokens[s.start :]) for cut, s in zip(cuts, sequences, strict=True)]

    def record(self, example: Any, stored: Record) -> Record:
        kind, first = example.requests[0][0], [responses[0] for responses in stored["responses"]]
        record = {"prompt": example.prompt, "answer": example.answers[0], "responses": stored["responses"]}
        if example.choices:
            return record | {"choices": list(example.choices), "logprobs": [logprob for logprob, _ in first]}
        return record | ({"output": first[0]} if kind == "generate_until" else {})

    def row_fields(self, example: Any) -> dict[str, Any]:
        return ({"group": example.subtask} if len(self._tasks) > 1 else {}) | super().row_fields(example)

    def scored_records(self, records: Sequence[Record]) -> Sequence[Record]:
        """`scores` has what `process_results` gives, and `aggregations` how the harness sums that up."""

        def scored() -> Iterator[Record]:
            for name, pairs in groupby(zip(self.examples, records, strict=True), lambda pair: pair[0].subtask):  # type: ignore[attr-defined]
                yield from self._scored_subtask(name, list(pairs))

        with _as_modeling_errors(self.origin):
            return spooled(scored())

    def aggregate(self, records: Sequence[Record]) -> Metrics:
        """The values are the harness's own: of its aggregation functions, and for a group of its rule for those."""
        pooled, groups = super().aggregate(records)
        items: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for document, record in zip(self.examples, records, strict=True):
            for name, item in record["scores"].items():
                items[document.subtask][name].append(item)  # type: ignore[attr-defined]
        with _as_modeling_errors(self.origin):
            values = {task: self._values(task, found) for task, found in items.items()}
            overall = self._group_values(values, items) if self._aggregated else {}
        if len(values) == 1 and not overall:
            (overall,) = values.values()
        if "group_by" not in self.given:
            groups = {task: found | values[task] for task, found in groups.items()}
        drift = {"drift": pooled["drift"]} if "drift" in pooled else {}
        ordered = sorted((overall or pooled).items(), key=lambda item: item[0] not in pooled)
        return dict(ordered) | drift, groups

    def rank_key(self, record: Record) -> tuple[float, str]:
        if "logprobs" not in record:
            return 0.0, ""
        return 0.0, f"chose “{record['choices'][int(np.argmax(record['logprobs']))]}”"

    def describe(self) -> str:
        shots = {task.get_config("num_fewshot") for task in self._tasks.values()} - {0}
        return super().describe() + "".join(f", {count}-shot" for count in sorted(shots))

    def _model(self, encoder: Encoder) -> Any:
        from modeling.integrations.lm_eval import RankLM

        return RankLM(encoder.lm, chat_template_args=self.variables)

    def _rendered(self, model: Any, text: str) -> str:
        return _CHAT.sub(lambda chat: model.apply_chat_template(*json.loads(chat[1])), text) if self.chat else text

    def _scored_subtask(self, name: str, pairs: Sequence[tuple[Any, Record]]) -> Iterator[Record]:
        task, by_document = self._tasks[name], [self._instances[name, document.number] for document, _ in pairs]
        for instances, (_, record) in zip(by_document, pairs, strict=True):
            for instance, responses in zip(instances, record["responses"], strict=True):
                instance.resps = [tuple(each) if isinstance(each, list) else each for each in responses]
        task._instances = [instance for instances in by_document for instance in instances]
        task.apply_filters()
        aggregations: dict[str, Any] = {}
        for instances, (_, record) in zip(by_document, pairs, strict=True):
            scores = {}
            for filter_name in instances[0].filtered_resps:
                filtered = [instance.filtered_resps[filter_name] for instance in instances]
                for metric, item in task.process_results(instances[0].doc, filtered).items():
                    scores[key := _metric_name(metric, filter_name)] = json_safe(item)
                    if key not in aggregations:
                        aggregations[key] = self._aggregation(task, metric, len(pairs))
            yield {**record, "scores": scores, "aggregations": aggregations}

    def _aggregation(self, task: Any, metric: str, documents: int) -> dict[str, Any]:
        """In a group that is not weighted by size, each task counts the same."""
        function = task.aggregation().get(metric)
        name = "mean" if function is None else getattr(function, "__name__", "")
        is_known = function is None or (name in AGGREGATIONS and function.__module__ == "lm_eval.api.metrics")
        by_task = metric in self._aggregated and not self._aggregated[metric].weight_by_size
        return {
            "function": name if is_known else "corpus",
            "higher_is_better": task.higher_is_better().get(metric) is not False,
            "weight": 1 / documents if by_task else 1,
        }

    def _values(self, task: str, items: Mapping[str, list[Any]]) -> dict[str, float]:
        functions = self._tasks[task].aggregation()
        return {name: float(functions.get(name.partition(",")[0], np.mean)(found)) for name, found in items.items()}

    def _group_values(self, values: Mapping[str, Any], items: Mapping[str, Any]) -> dict[str, float]:
        by_task = {
            task: {name if "," in name else f"{name},none": value for name, value in found.items()}
            | {"sample_len": max(map(len, items[task].values()))}
            for task, found in values.items()
        }
        found = self._group.aggregate(by_task).items()
        return {_metric_name(*key.split(",", 1)): value for key, value in found if "," in key and "_stderr," not in key}

    def _settings(self) -> list[Any]:
        return [type(self).__name__, metadata.version("lm_eval"), self.chat, self.variables]

    def _prompt_format(self, read: Examples, shots: Examples | None) -> tuple[bool, bool]:
        return bool(self.given.get("chat")), False

    def _inapplicable_options(self) -> dict[str, str]:
        applies = (*_OPTIONS, *(TemplateKeywords.__annotations__ if self.chat else ()))
        reason = f"does not apply to {self.origin}, whose settings are the harness's."
        return {name: f"{name} {reason}" for name in self.given if name not in applies}

    def _split_off_shots(self, read: Examples, pool: Examples | None) -> tuple[Examples, Iterable[Example]]:
        return Examples(read.origin, read.kind, [], [], read.parts), read.items

    def _selected(self, examples: Iterable[Example]) -> Iterable[Example]:
        """The harness has applied the limit, to each task."""
        return examples
