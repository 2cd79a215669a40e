"""The options of `evaluate`, `sweep`, `compare` and `EvaluationCallback`."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field
from typing_extensions import TypedDict

from modeling.options.definition import Bool, Count, Int, Str, model_of, option
from modeling.options.loading import LoadKeywords, PathName
from modeling.options.replicas import ModelSourceKeywords, ReplicaKeywords
from modeling.options.sampling import ConstraintKeywords, SamplingKeywords, StopKeywords, ToolKeywords

Text: TypeAlias = Annotated[Str, Field(min_length=1)]
Kind: TypeAlias = Literal["perplexity", "choice", "generate", "preference"]
Reading: TypeAlias = Literal["text", "letter", "index0", "index1"]


class SourceKeywords(TypedDict, total=False):
    """Which rows and columns of the data are read."""

    columns: Annotated[
        Any, option(None, "The column of a part, as prompt=question. Several are joined by a blank line")
    ]
    split: Annotated[
        Text | None, option(None, "A data set's split. In plain text, what an example is: line, paragraph or file")
    ]
    subset: Annotated[Text | None, option(None, "The configuration of a data set on the hub")]
    limit: Annotated[Count | None, option(None, "Take only so many first examples", le=1 << 48)]


class DataKeywords(SourceKeywords, total=False):
    """What the data means."""

    task: Annotated[Kind | None, option(None, "Left out, the columns decide")]
    answer_as: Annotated[Reading | None, option(None, "How an answer names its choice, where that is ambiguous")]
    group_by: Annotated[Text | None, option(None, "Also give the metrics for each value of this column")]


class PromptKeywords(ToolKeywords, total=False):
    """How an example becomes a prompt. Variables of the chat template override those of a row."""

    shots: Annotated[Int | None, option(0, "Put so many first examples before each of the others", ge=0, le=1 << 20)]
    shots_from: Annotated[Any, option(None, "Take the shots from this data: of a data set, from train or dev")]
    template: Annotated[Text | None, option("{prompt}", "The prompt's text. With {choices}, their letters are scored")]
    chat: Annotated[Bool | None, option(None, "Use the chat template. Left out, the data or else the model shows")]
    system: Annotated[Str | None, option(None, "The system message, in place of the data's", min_length=0)]
    turns: Annotated[
        Literal["last", "all"] | None, option("last", "Which of the assistant's turns are scored or generated")
    ]


class WindowKeywords(TypedDict, total=False):
    """For the perplexity of whole texts."""

    window: Annotated[Count | None, option(None, "The most tokens of context. Left out, the model's context length")]
    stride: Annotated[Count | None, option(None, "How far each window advances. Left out, by its length")]


class GenerationKeywords(SamplingKeywords, StopKeywords, ConstraintKeywords, total=False):
    """For generated answers. Outside a chat, the default stop is the first line break or blank line that none has."""

    max_new_tokens: Annotated[Count | None, option(None, "The longest output. Left out, there is no limit")]
    extract: Annotated[
        Text | None, option(None, "Compare this regex's last match, or first group, in output and answer")
    ]
    scorer: Annotated[
        Callable[..., Any] | None,
        option(None, "Your function of a row and an output, or its content, reasoning or tool_calls"),
    ]
    judge: Annotated[Any, option(None, "A modeling.Judge. As a flag, a model or FILE.py:NAME, with --rubric")]
    samples: Annotated[Count | None, option(1, "Sample so many answers, by default at temperature 1", le=1 << 16)]
    pass_at: Annotated[Sequence[Count] | None, option((), "Further k for pass@k, beside 1 and samples")]
    seed: Annotated[Int | None, option(0, "The seed of the samples. Every checkpoint gets the same")]


class EvaluationKeywords(DataKeywords, PromptKeywords, WindowKeywords, GenerationKeywords, total=False):
    pass


class EvaluateKeywords(EvaluationKeywords, ModelSourceKeywords, total=False):
    pass


class ComparisonKeywords(ReplicaKeywords, total=False):
    """What a sweep or a comparison measures, and where it writes."""

    drift: Annotated[
        Bool | None, option(None, "Add the KL divergence from the first row. Left out, in compare or with a baseline")
    ]
    metric: Annotated[Str | None, option(None, "The metric of the verdicts. Left out, the task's first")]
    output: Annotated[
        PathName | None,
        option(None, "The folder for the report and results. Left out, RUN_FOLDER/sweep, or ./comparison"),
    ]


class RunKeywords(TypedDict, total=False):
    """For the checkpoints of a training run."""

    baseline: Annotated[PathName | None, option(None, "The first row: a model or an adapter. Left out, the base")]
    watch: Annotated[Bool | None, option(False, "Evaluate checkpoints as they appear, until the training ends")]


class CompareKeywords(ComparisonKeywords, EvaluationKeywords, LoadKeywords, total=False):
    pass


class SweepKeywords(RunKeywords, CompareKeywords, total=False):
    pass


EvaluationOptions, ComparisonOptions = model_of(EvaluationKeywords), model_of(ComparisonKeywords)
RunOptions = model_of(RunKeywords)
