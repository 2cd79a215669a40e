"""A request's text, piece by piece."""

from collections.abc import Generator
from contextlib import closing
from typing import Any

from modeling.api.completion import Completion, completion_of
from modeling.api.text.detokenizer import Detokenizer
from modeling.engine.engine import Engine
from modeling.engine.limits import check_fits
from modeling.engine.request import Job, Request
from modeling.errors import ModelingError
from modeling.options.sampling import Tools


def not_ended() -> ModelingError:
    return ModelingError("A stream has its completion only once it has been read to the end.")


class StreamedText:
    """What a stream has sent of a request's output."""

    def __init__(self, request: Request, tokenizer: Any, tools: Tools | None) -> None:
        assert isinstance(request.stop_condition, Detokenizer)
        self.request, self._detokenizer, self._tokenizer = request, request.stop_condition, tokenizer
        self._tools = tools
        self._sent = 0
        self._completion: Completion | None = None

    def next_piece(self) -> str:
        piece = (self._completion.text if self._completion else self._detokenizer.certain)[self._sent :]
        self._sent += len(piece)
        return piece

    def last_piece(self) -> str:
        self._completion = completion_of(self._tokenizer, self.request, self._tools)
        return self.next_piece()

    def completion(self) -> Completion:
        if self._completion is None:
            raise not_ended()
        return self._completion

    def finish_reason(self) -> str:
        """Raises if the output broke its constraint."""
        if error := self.completion().error:
            raise ModelingError(error)
        return self.completion().finish_reason


def _pieces(engine: Engine, text: StreamedText) -> Generator[str, None, str]:
    with closing(engine.steps(Job([text.request]))) as steps:
        for _ in steps:
            if piece := text.next_piece():
                yield piece
    if piece := text.last_piece():
        yield piece
    return text.finish_reason()


class Stream(Generator[str, None, str]):
    """A generator of pieces of text, which returns the finish reason. Closing or dropping it ends the request."""

    def __init__(self, engine: Engine, text: StreamedText) -> None:
        check_fits(text.request, engine.layout)
        self._text, self._pieces = text, _pieces(engine, text)

    @property
    def completion(self) -> Completion:
        """The whole output, once the stream has ended."""
        return self._text.completion()

    def send(self, value: None) -> str:
        return self._pieces.send(value)

    def throw(self, *error: Any) -> str:
        return self._pieces.throw(*error)
