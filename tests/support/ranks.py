"""Real gloo processes on loopback, which are started once and then run any number of a test module's functions."""

import importlib
import multiprocessing.connection
import os
import sys
import tempfile
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

TIMEOUT_S = 120


def _serve(rank, size, store, pipe, path):
    sys.path[:] = path
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=TIMEOUT_S), size, rank)
    while task := pipe.recv():
        module, name, arguments = task
        try:
            getattr(importlib.import_module(module), name)(*arguments)
            pipe.send(None)
        except BaseException:  # pytest's failures are no Exceptions
            pipe.send(traceback.format_exc())
    dist.destroy_process_group()


class Ranks:
    """`run(function, *arguments)` calls a module-level function on every rank, and fails if it raises on any."""

    def __init__(self, size):
        self.size, self._workers = size, []

    def run(self, function, *arguments):
        if not self._workers:
            self._start()
        for _, pipe in self._workers:
            pipe.send((function.__module__, function.__name__, arguments))
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self._workers)}
        while waiting:
            ready = multiprocessing.connection.wait(list(waiting), TIMEOUT_S)
            failures = [(waiting[pipe], self._receive(pipe)) for pipe in ready] or [(min(waiting.values()), "it hangs")]
            for rank, failure in failures:
                if failure:
                    self.close()  # the others may be waiting for this one
                    pytest.fail(f"rank {rank} of {self.size}:\n{failure}", pytrace=False)
            waiting = {pipe: rank for pipe, rank in waiting.items() if pipe not in ready}

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []

    @staticmethod
    def _receive(pipe):
        try:
            return pipe.recv()
        except EOFError:
            return "its process died"

    def _start(self):
        context, self._folder = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = rank, self.size, f"{self._folder.name}/store", theirs, sys.path
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))
