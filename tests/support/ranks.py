"""Processes on loopback, with the environment that torchrun would give them, that run functions on request."""

import gc
import multiprocessing
import os
import pickle
import socket
import sys
import traceback

import pytest
import torch

PATIENCE = 180
"""Seconds after which a silent rank counts as hung."""
LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo")

# A fork saves each rank its imports, but those may start CUDA, which does not survive one.
CONTEXT = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
CONTEXT.set_forkserver_preload(["modeling", "tests.support.families", "transformers.models.llama.modeling_llama"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _serve(pipe, environment):
    os.environ.update(environment)
    torch.set_num_threads(1)
    gc.freeze()  # Closing a model collects, which would go through all that has been imported.
    while True:
        try:
            function, arguments, options = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send_bytes(pickle.dumps((function(int(environment["RANK"]), *arguments, **options), None)))
        except BaseException:
            pipe.send((None, traceback.format_exc()))


class Processes:
    """`processes(function, ...)` runs `function(rank, ...)` on each, and returns the results. A dead rank's is None."""

    def __init__(self, count):
        self.count, self._running = count, []

    def __call__(self, function, *arguments, **options):
        self._running = self._running or self._start()
        try:
            for _, pipe in self._running:
                pipe.send((function, arguments, options))
            return [self._result(rank, pipe) for rank, (_, pipe) in enumerate(self._running)]
        except BaseException:
            self.close()
            raise

    def close(self):
        for process, _ in self._running:
            process.kill()
            process.join()
        self._running = []

    def _start(self):
        common = {
            "WORLD_SIZE": str(self.count),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            **LOOPBACK,
        }
        running = []
        for rank in range(self.count):
            parent_end, child_end = CONTEXT.Pipe()
            environment = common | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            (process := CONTEXT.Process(target=_serve, args=(child_end, environment), daemon=True)).start()
            child_end.close()
            running.append((process, parent_end))
        return running

    def _result(self, rank, pipe):
        if not pipe.poll(PATIENCE):
            pytest.fail(f"Rank {rank} hangs.")
        try:
            result, failure = pipe.recv()
        except EOFError:
            return None
        if failure:
            pytest.fail(f"Rank {rank} failed:\n{failure}", pytrace=False)
        return result
