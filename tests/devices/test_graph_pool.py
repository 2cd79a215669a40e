"""torch asserts if a capture names a pool whose graphs are all gone, however they went."""

import signal
from itertools import count
from unittest.mock import MagicMock

import pytest
import torch

from modeling.devices import cuda


@pytest.fixture
def capture(monkeypatch):
    """Captures on a mock of torch.cuda. It returns the replay, and the handle of the pool."""
    mock = MagicMock(graph_pool_handle=count().__next__)
    mock.current_device.return_value = 0
    monkeypatch.setattr(torch, "cuda", mock)
    monkeypatch.setattr(cuda, "_capture_stream", lambda _: None)
    device = cuda.Cuda()
    return lambda work=lambda: 7: (device.capture(work), mock.CUDAGraph().capture_begin.call_args.args[0])


def test_graphs_share_a_pool_only_while_one_of_its_graphs_lives(capture):
    (first, pool), (second, same) = capture(), capture()
    assert first() == 7 and pool == same
    del first
    assert capture()[1] == pool
    del second
    assert capture()[1] != pool


def test_a_failed_capture_leaves_its_pool_behind(capture):
    kept, pool = capture()
    with pytest.raises(ZeroDivisionError):
        capture(lambda: 1 / 0)
    assert capture()[1] != pool and kept() == 7


def test_ctrl_c_waits_until_the_capture_has_ended(capture, ctrl_c):
    graph, handler = torch.cuda.CUDAGraph(), signal.getsignal(signal.SIGINT)
    graph.capture_begin.side_effect = lambda *_, **__: ctrl_c()
    with pytest.raises(KeyboardInterrupt):
        capture()
    assert graph.capture_end.called and signal.getsignal(signal.SIGINT) is handler
