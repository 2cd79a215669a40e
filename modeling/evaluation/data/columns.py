"""Which column plays which part, and what kind of task that makes."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from modeling.errors import ModelingError, unknown

Parts: TypeAlias = dict[str, list[str]]
"""For each part, the keys of its columns."""

CHAT_PARTS = ("system", "history", "tools", "chat_template_kwargs")
COMPLETIONS = ("completion", "response", "output", "continuation")
ALPACA = ["instruction", "input"]
_USUAL_KEYS = {
    "text": ("text", "content", "document"),
    "messages": ("messages", "conversation", "conversations"),
    "prompt": ("prompt", "question", "query", "context", "ctx", "input", "instruction", "problem", "goal", "passage"),
    "choices": ("choices", "options", "endings"),
    "answer": ("answer", "answers", "answerkey", "correctanswer", "correct", "label", "target", "gold", *COMPLETIONS),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "desirable": ("ktotag",),
    "images": ("images", "image", "img", "imagepath", "imagepaths", "imagefile", "imageurl"),
    **{part: (part.replace("_", ""),) for part in CHAT_PARTS},
}
_LAST_RESORT_ANSWERS = ("solution", "groundtruth")
_JOINABLE = ("prompt", "text")
_ONE_CHOICE = re.compile(r"(choice|option|ending|answer|sol)([a-j]|\d\d?)|[a-j]")
_BOOKKEEPING = re.compile(
    r"|unnamed\d*|\w*(idx|index)|(u|uu|gu|q|unique|task|sample|example|question|prompt|problem|row|item|record|doc"
    r"|document|data|source|instance|conversation|message|user)?id|no|nr|n|num|number|row|source|dataset|split|url|date|timestamp|created(at)?|meta"
    r"(data)?|category|subject|topic|type|domain|tags?|level|difficulty|lang(uage)?|license|author|model|score\w*"
)


def column_key(name: object) -> str:
    """A column's name without case, spaces, dashes and underscores."""
    return _key_of_text(str(name))


@functools.lru_cache(1024)
def _key_of_text(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def named_parts(columns: Mapping[str, str | Sequence[str]]) -> Parts:
    """The parts whose columns the user has named."""
    if not isinstance(columns, Mapping) or not all(isinstance(n, Sequence) and n for n in columns.values()):
        raise ModelingError(f"columns must map each part to one or more names, but is {columns!r:.80}.")
    for part in columns.keys() - _USUAL_KEYS.keys():
        raise unknown("part for a column", part, _USUAL_KEYS)
    return {
        part: [column_key(n) for n in ([names] if isinstance(names, str) else names)] for part, names in columns.items()
    }


def marks_header(key: str, named: Parts) -> bool:
    """Whether a cell suggests that its row is the header. A single letter is as likely to be a choice or an answer."""
    usual = (keys for part, keys in _USUAL_KEYS.items() if part not in (*CHAT_PARTS, "images"))
    listed = any(key in keys for keys in (*usual, *named.values()))
    return listed or (len(key) > 1 and _ONE_CHOICE.fullmatch(key) is not None)


def unused_columns(present: Sequence[str], parts: Parts) -> list[str]:
    """The unread columns that could change the result: all but ids, sources and the like."""
    used = {key for keys in parts.values() for key in keys}
    return [key for key in present if key not in used and not _BOOKKEEPING.fullmatch(key)]


def assign_parts(
    present: Sequence[str], named: Parts, kind: str | None, where: str, has_scorer: bool = False
) -> tuple[Parts, str]:
    """The columns that are read, and the kind of task: `kind`, or else the one that they suggest.

    A scorer needs no answers, so with one, prompts alone make a task.
    """
    parts = _candidates(present, named, kind, where)
    used, suggested = _suggestion(parts, named, kind)
    if has_scorer and used == ["text"] and (kind == "generate" or (kind is None and not parts["text"])):
        parts["prompt"] = parts["prompt"] or parts["text"]
        used, suggested = ["prompt"] if parts["prompt"] else used, "generate"
    no_text = used == ["text"] and (not parts["text"] or kind not in (None, "perplexity"))
    if no_text or (kind in ("choice", "preference") and kind != suggested):
        raise ModelingError(f"{where}: {_no_task(present, parts, kind)}")
    if "messages" in used and parts["choices"] and parts["answer"] and kind is None:
        raise ModelingError(f"{where}: choices need a prompt column, not messages. To ignore them, pass --task.")
    optional = ["desirable", "images", *(CHAT_PARTS if used != ["text"] else ())]
    for part in named.keys() - {*used, *optional}:
        raise ModelingError(
            f"{where}: the column named as the {part} would go unused, since the task reads only {', '.join(used)}."
        )
    for part in (*used, *optional):
        joined = (part in named and part in _JOINABLE) or (part == "prompt" and parts[part] == ALPACA)
        if part not in ("choices", "images") and len(keys := parts[part]) > 1 and not joined:
            join = f", or join them with --column {part}={','.join(keys)}" * (part in _JOINABLE)
            raise ModelingError(
                f"{where}: the {part} may be {' or '.join(keys)}. Name one with --column {part}=NAME{join}."
            )
    return {part: keys if part in (*used, *optional) else [] for part, keys in parts.items()}, kind or suggested


def _no_task(present: Sequence[str], parts: Parts, kind: str | None) -> str:
    if {"completions", "labels"} <= set(present):
        return (
            "completions and labels are steps with a verdict each, which train a reward model and give a language "
            "model nothing to be scored on. Name a column that holds the answer with --column answer=NAME."
        )
    lacking = f" Which column answers the {parts['prompt'][0]}?" if parts["prompt"] and not parts["answer"] else ""
    return (
        f"the columns {', '.join(present)} make no {kind + ' ' if kind else ''}task.{lacking} It takes text or "
        "messages; a question and an answer, with choices for multiple choice; or chosen and rejected. "
        "Name yours with --column, as in --column prompt=NAME."
    )


def _candidates(present: Sequence[str], named: Parts, kind: str | None, where: str) -> Parts:
    taken = {key for keys in named.values() for key in keys}
    for key in taken - set(present):
        raise ModelingError(f"{where}: {unknown('column', key, present)}")
    free = [key for key in present if key not in taken]
    parts = {part: [key for key in free if key in keys] for part, keys in _USUAL_KEYS.items()}
    if not parts["choices"] and len(several := [key for key in free if _ONE_CHOICE.fullmatch(key)]) > 1:
        parts["choices"] = sorted(several, key=lambda key: (len(key), key))
    elif len(parts["choices"]) > 1 and "choices" not in named:
        raise ModelingError(f"{where}: the choices may be {' or '.join(parts['choices'])}. Name one with --column.")
    if sorted(parts["prompt"]) == sorted(ALPACA):
        parts["prompt"] = ALPACA
    parts |= named
    if not (parts["answer"] or parts["text"] or parts["messages"]):
        parts["answer"] = [key for key in free if key in _LAST_RESORT_ANSWERS]
    if not parts["prompt"] and "text" not in named and parts["answer"] and (parts["choices"] or kind == "generate"):
        parts["prompt"] = parts["text"]
    return parts


def _suggestion(parts: Parts, named: Parts, kind: str | None) -> tuple[list[str], str]:
    """The parts to read, and the kind of task that they make."""
    has_question = parts["prompt"] and parts["answer"]
    if parts["chosen"] and parts["rejected"] and not named.keys() & {"text", "answer", "choices"}:
        otherwise_read = has_question or parts["text"] or (parts["messages"] and parts["prompt"])
        if kind in (None, "preference") or not otherwise_read:
            opening = "prompt" if parts["prompt"] and "messages" not in named else "messages"
            return [opening, "chosen", "rejected"], "preference"
    if "text" in named or not (parts["messages"] or has_question):
        return ["text"], "perplexity"
    if "messages" in named or not has_question:
        return ["messages", "answer"], "generate" if parts["answer"] else "perplexity"
    kind = "choice" if parts["choices"] else "perplexity" if parts["answer"][0] in COMPLETIONS else "generate"
    return ["prompt", "choices", "answer"], kind
