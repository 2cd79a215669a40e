"""The progress of running requests, in arrays, so that a decode step does no Python work per request."""

import numpy as np

from modeling.arrays import Array
from modeling.cache.block_table import BlockTable
from modeling.engine.request import Request
from modeling.engine.step import NOT_FINITE, StepOutput

FAILED = "not finite"
"""The finish reason of a request whose logits are not finite. Its job gets an error."""


class RunningBatch:
    """A request keeps one row while it runs. Arrays are indexed by row; `requests` is in order of admission."""

    def __init__(self, table: BlockTable) -> None:
        self.table = table
        self.requests: dict[int, Request] = {}
        count = len(table.start)
        self.computed = np.zeros(count, np.int64)
        """Tokens whose computation has been scheduled."""
        self.length = np.zeros(count, np.int64)
        """Tokens, counting the one that the device has yet to sample."""
        self.known = np.zeros(count, np.int64)
        """Tokens that the host has."""
        self.prompt = np.zeros(count, np.int64)
        """Tokens that were given, not generated."""
        self.limit = np.zeros(count, np.int64)
        self.decoding = np.zeros(count, bool)
        self.adapter = np.zeros(count, np.int32)
        self.has_processor = np.zeros(count, bool)
        self.has_hook = np.zeros(count, bool)
        """A logits processor or a constraint."""
        self.serial = np.zeros(count, np.int64)
        """Changes whenever a row changes hands, which tells a late result from a current one."""
        self._one_by_one = np.zeros(count, bool)
        """Each of its tokens needs Python: for a stop condition, or for top logprobs."""
        self._ends = np.full((count, 1), NOT_FINITE, np.int64)
        """The EOS ids, and NOT_FINITE at least once."""
        self._logprobs = np.zeros(len(table.tokens), np.float32)

    def tokens(self, row: int) -> Array:
        """A view of the prompt and of the output that the host has."""
        return self.table.tokens_of(row, 0, int(self.known[row]))

    def enter(self, row: int, request: Request, computed: int) -> None:
        self.computed[row] = computed
        self.length[row] = self.known[row] = len(request.tokens)
        self.prompt[row], self.limit[row] = request.prompt_length, request.prompt_length + request.max_new_tokens
        self.adapter[row], self.has_processor[row] = request.adapter, request.logits_processor is not None
        self.has_hook[row] = bool(request.logits_processor or request.constraint)
        self._one_by_one[row] = bool(request.stop_condition or request.sampling.top_logprobs)
        if (short := len(request.eos) + 1 - self._ends.shape[1]) > 0:
            self._ends = np.pad(self._ends, ((0, 0), (0, short)), constant_values=NOT_FINITE)
        self._ends[row] = NOT_FINITE
        self._ends[row, : len(request.eos)] = request.eos
        self.requests[row] = request

    def save(self, row: int) -> None:
        """Copy the row's output into its request."""
        request = self.requests[row]
        start = int(self.table.start[row]) * self.table.page_size
        if request.sampling.logprobs:
            new = self._logprobs[start + request.prompt_length + len(request.logprobs) : start + self.known[row]]
            request.logprobs = np.concatenate([request.logprobs, new])
        request.tokens = self.tokens(row).copy()

    def leave(self, row: int) -> Request:
        self.save(row)
        self.serial[row] += 1
        self.decoding[row] = False
        return self.requests.pop(row)

    def append(self, rows: Array, output: StepOutput) -> tuple[Array, dict[int, str]]:
        """Give each row its accepted tokens, up to the one that finishes it.

        Returns how many each took, and the finish reason of the rows that have one.
        """
        tokens = output.tokens
        taken = output.accepted.copy()
        known = self.known[rows]
        columns = np.arange(tokens.shape[1])
        valid = columns < taken[:, None]
        index = (self.table.token_index(rows, known)[:, None] + columns)[valid]
        self.table.tokens[index] = tokens[valid]
        if output.logprobs is not None:
            self._logprobs[index] = output.logprobs[valid]
        may_end = (tokens[:, :, None] == self._ends[rows, None]).any((1, 2)) | (known + taken >= self.limit[rows])
        one_by_one = may_end | self._one_by_one[rows]
        finished = dict[int, str]()
        self.known[rows] = known + taken * ~one_by_one
        for place in one_by_one.nonzero()[0].tolist():
            for column in range(taken[place]):
                if reason := self._take(row := int(rows[place]), output, place, column):
                    taken[place], finished[row] = column + 1, reason
                    break
        return taken, finished

    def _take(self, row: int, output: StepOutput, place: int, column: int) -> str | None:
        request = self.requests[row]
        if output.tokens[place, column] == NOT_FINITE:
            return FAILED
        if (count := request.sampling.top_logprobs) and output.top_tokens is not None:
            assert output.top_logprobs is not None
            ids, values = (top[place, column, :count].tolist() for top in (output.top_tokens, output.top_logprobs))
            possible = {token: value for token, value in zip(ids, values, strict=True) if value > -np.inf}
            request.top_logprobs[self.known[row] - request.prompt_length :] = [possible]
        self.known[row] += 1
        return request.check_finished(self.tokens(row)[request.prompt_length :])
