"""Gathers the tasks' results into records, one a row, and keeps going when a task fails."""

import sys
from dataclasses import asdict
from typing import Any

from . import recorded
from .cases import Case
from .worker import TaskFailed, Worker

Record = dict[str, Any]

PEER_TIMEOUT_S = 1200  # it compiles or tunes for minutes at each new shape


class Runner:
    def __init__(self, directions: list[str], backend: str | None, profile: bool, timeout_s: float) -> None:
        self._directions, self._profile = directions, profile
        self._worker, self._peer_worker = Worker(timeout_s), Worker(PEER_TIMEOUT_S)
        self._measured: dict[Case, Record] = {}
        self._reported: set[str] = set()
        self._requested_backend = backend
        self.setting: Record = {}

    def start(self) -> None:
        """Load the package, and fill `setting` with what every record repeats. Raises TaskFailed."""
        self.setting = self._worker.run("start")
        self._get_kernel_s = self.setting.pop("get_kernel_s")
        self.setting["backend"] = self._requested_backend or ("cuda" if self.setting["on_gpu"] else "portable")

    def close(self) -> None:
        self._worker.close()
        self._peer_worker.close()

    def host(self) -> Record:
        record = {"get_kernel_s": self._get_kernel_s}
        self._attempt(record, "host", self._worker, "host", self.setting["backend"])
        return record

    def scan(self, case: Case, time_peer: bool) -> Record:
        """A case that is in several suites is measured once."""
        if case not in self._measured:
            record = self._measured[case] = {"case": asdict(case), "work": case.work}
            for direction in self._directions:
                task = ("scan", case, direction, self.setting["backend"], self._profile)
                self._attempt(record, direction, self._worker, *task)
            if case in recorded.PEER:
                record["peer"] = self._peer(case, time_peer)
        return self._measured[case]

    def _peer(self, case: Case, time_peer: bool) -> Record:
        if time_peer:
            figures: Record = {"recorded": False, "source": "this run"}
            for direction in self._directions:
                self._attempt(figures, f"mamba_ssm's {direction}", self._peer_worker, "peer_scan", case, direction)
            if "errors" not in figures:
                return figures
        return {"recorded": True, "source": recorded.PEER_SOURCE, **recorded.PEER[case]._asdict()}

    def _attempt(self, record: Record, label: str, worker: Worker, task: str, *arguments: Any) -> None:
        try:
            record.update(worker.run(task, *arguments))
        except TaskFailed as failure:
            reason = str(failure).splitlines()[-1]
            record.setdefault("errors", {})[label] = reason
            if reason not in self._reported:
                self._reported.add(reason)
                print(f"{label} failed:\n{failure}", file=sys.stderr, flush=True)
