"""The options of `batch`."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field
from typing_extensions import TypedDict

from modeling.options.definition import Bool, Count, Int, Str, model_of, option
from modeling.options.evaluation import SourceKeywords
from modeling.options.replicas import ModelSourceKeywords
from modeling.options.sampling import ConstraintKeywords, LogprobKeywords, SamplingKeywords, StopKeywords, ToolKeywords

BatchKind: TypeAlias = Literal["generate", "embed", "classify"]


class RowKeywords(TypedDict, total=False):
    """How a row becomes the model's input."""

    task: Annotated[BatchKind | None, option("generate", "What is done with each row")]
    template: Annotated[
        Annotated[Str, Field(min_length=1)] | None,
        option(None, "The prompt's text, in which {NAME} stands for the column of that name"),
    ]
    chat: Annotated[
        Bool | None, option(None, "Put plain prompts in the chat template. Left out, to generate, if there is one")
    ]
    system: Annotated[Str | None, option(None, "The system message, in place of the data's")]
    prompt_name: Annotated[Str | None, option(None, "To embed: the prompt of sentence-transformers, such as query")]


class RowGenerationKeywords(
    SamplingKeywords, LogprobKeywords, StopKeywords, ConstraintKeywords, ToolKeywords, total=False
):
    max_new_tokens: Annotated[Count | None, option(256, "The longest output. The context's end also stops")]
    seed: Annotated[Int | None, option(0, "A row's samples follow from this and the row's number")]
    n: Annotated[Count | None, option(1, "Samples of each row. Above 1, each value of its result is a list")]


class BatchKeywords(SourceKeywords, RowKeywords, RowGenerationKeywords, total=False):
    pass


class BatchAndLoadKeywords(BatchKeywords, ModelSourceKeywords, total=False):
    pass


BatchOptions: Any = model_of(BatchKeywords)
