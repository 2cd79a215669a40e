"""The progress of running requests, in arrays, so that a decode step does no Python work per request."""

import numpy as np

from modeling.arrays import Array
from modeling.cache.block_table import BlockTable
from modeling.engine.request import Request, StopFilter
from modeling.engine.step import NOT_FINITE, StepOutput

FAILED = "not finite"
"""The finish reason of a request whose logits are not finite. Its job gets an error."""
_NEVER = 1 << 62


class RunningBatch:
    """A request keeps one row while it runs. Arrays are indexed by row; `requests` is in order of admission."""

    def __init__(self, table: BlockTable) -> None:
        self.table = table
        self.requests: dict[int, Request] = {}
        count = len(table.start)
        self.num_computed = np.zeros(count, np.int64)
        """Tokens whose computation has been scheduled."""
        self.seq_lens = np.zeros(count, np.int64)
        """Tokens, counting the one that the device has yet to sample."""
        self.host_lens = np.zeros(count, np.int64)
        """Tokens that the host has."""
        self.prompt_lens = np.zeros(count, np.int64)
        """Tokens that were given, not generated."""
        self.max_lens = np.zeros(count, np.int64)
        self.is_decoding = np.zeros(count, bool)
        self.state_ahead = np.zeros(count, bool)
        """Its recurrent state may have gone past `num_computed`, so it is no use as a snapshot."""
        self.adapter = np.zeros(count, np.int32)
        self.pauses = np.zeros(count, bool)
        """The caller chooses its tokens, through `Job.on_logits`."""
        self.has_hook = np.zeros(count, bool)
        """It pauses, or has a constraint."""
        self.serial = np.zeros(count, np.int64)
        """Changes whenever a row changes hands, which tells a late result from a current one."""
        self._needs_python = np.zeros(count, bool)
        """Each of its tokens needs Python: for a stop condition that sees them all, or for top logprobs."""
        self._stop_intervals = np.full(count, _NEVER, np.int64)
        self._stop_filters: dict[StopFilter, Array] = {}
        """Each filter with a mask of its rows."""
        self._eos_ids = np.full((count, 1), NOT_FINITE, np.int64)
        """The EOS ids, and NOT_FINITE at least once."""
        self._logprobs = np.zeros(len(table.tokens), np.float32)

    def tokens(self, row: int) -> Array:
        """A view of the prompt and of the output that the host has."""
        return self.table.tokens_of(row, 0, int(self.host_lens[row]))

    def outputs(self, rows: Array) -> list[Array]:
        """Views of the outputs that the host has."""
        tokens, starts = self.table.tokens, self.table.token_index(rows, self.prompt_lens[rows]).tolist()
        ends = self.table.token_index(rows, self.host_lens[rows]).tolist()
        return [tokens[start:end] for start, end in zip(starts, ends, strict=True)]

    def add_request(self, row: int, request: Request, computed: int) -> None:
        self.num_computed[row] = computed
        self.seq_lens[row] = self.host_lens[row] = len(request.tokens)
        self.prompt_lens[row] = request.prompt_length
        self.max_lens[row] = request.prompt_length + request.max_new_tokens
        self.adapter[row] = request.adapter
        self.pauses[row] = pauses = bool(request.job and request.job.on_logits)
        self.has_hook[row] = pauses or bool(request.constraint)
        unfiltered = request.stop_condition and not (request.stop_filter or request.stop_interval)
        self._stop_intervals[row] = request.stop_interval or _NEVER
        self._needs_python[row] = bool(unfiltered or request.sampling.top_logprobs)
        if request.stop_filter:
            self._stop_filters.setdefault(request.stop_filter, np.zeros_like(self.pauses))[row] = True
        if (short := len(request.eos) + 1 - self._eos_ids.shape[1]) > 0:
            self._eos_ids = np.pad(self._eos_ids, ((0, 0), (0, short)), constant_values=NOT_FINITE)
        self._eos_ids[row] = NOT_FINITE
        if len(request.eos):
            self._eos_ids[row, : len(request.eos)] = request.eos
        self.requests[row] = request

    def save(self, row: int) -> None:
        """Copy the row's output into its request."""
        request = self.requests[row]
        if self.host_lens.item(row) == len(request.tokens):
            return
        start = int(self.table.start[row]) * self.table.page_size
        if request.sampling.logprobs:
            new = self._logprobs[start + request.prompt_length + len(request.logprobs) : start + self.host_lens[row]]
            request.logprobs = np.concatenate([request.logprobs, new])
        request.tokens = self.tokens(row).copy()

    def remove_request(self, row: int) -> Request:
        self.save(row)
        self.serial[row] += 1
        self.is_decoding[row] = self.state_ahead[row] = False
        if stop_filter := self.requests[row].stop_filter:
            self._stop_filters[stop_filter][row] = False
            if not self._stop_filters[stop_filter].any():
                del self._stop_filters[stop_filter]
        return self.requests.pop(row)

    def append(self, rows: Array, output: StepOutput) -> tuple[Array, dict[int, str]]:
        """Give each row its accepted tokens, up to the one that finishes it.

        Returns how many each took, and the finish reason of the rows that have one.
        """
        tokens = output.tokens
        num_appended = output.accepted.copy()
        if not num_appended.any():
            return num_appended, {}
        known = self.host_lens[rows]
        columns = np.arange(tokens.shape[1])
        valid = columns < num_appended[:, None]
        index = (self.table.token_index(rows, known)[:, None] + columns)[valid]
        self.table.tokens[index] = tokens[valid]
        if output.logprobs is not None:
            self._logprobs[index] = output.logprobs[valid]
        may_end = (tokens[:, :, None] == self._eos_ids[rows, None]).any((1, 2)) | (
            known + num_appended >= self.max_lens[rows]
        )
        intervals = self._stop_intervals[rows]
        may_end |= (known - self.prompt_lens[rows]) % intervals + num_appended >= intervals
        for stop_filter, has_filter in self._stop_filters.items():
            checked = valid & has_filter[rows, None]
            may_end[checked.nonzero()[0][stop_filter(tokens[checked].clip(min=0))]] = True
        needs_python = may_end | self._needs_python[rows]
        finished = dict[int, str]()
        self.host_lens[rows] = known + num_appended * ~needs_python
        for idx in needs_python.nonzero()[0].tolist():
            for column in range(num_appended[idx]):
                if reason := self._append_token(row := int(rows[idx]), output, idx, column):
                    num_appended[idx], finished[row] = column + 1, reason
                    break
        return num_appended, finished

    def _append_token(self, row: int, output: StepOutput, idx: int, column: int) -> str | None:
        request = self.requests[row]
        if output.tokens[idx, column] == NOT_FINITE:
            return FAILED
        if (count := request.sampling.top_logprobs) and output.top_tokens is not None:
            assert output.top_logprobs is not None
            ids, values = (top[idx, column, :count].tolist() for top in (output.top_tokens, output.top_logprobs))
            possible = {token: value for token, value in zip(ids, values, strict=True) if value > -np.inf}
            request.top_logprobs[self.host_lens[row] - request.prompt_length :] = [possible]
        self.host_lens[row] += 1
        return request.check_finished(self.tokens(row)[request.prompt_length :])
