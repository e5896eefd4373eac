"""mode="full": one graph for the whole call."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from .._runtime.warnings import warn
from . import cuda
from .calls import describe, sole_gpu
from .manager import EntryKey
from .recording import run_and_record
from .runner import Runner
from .static import Outputs
from .trees import outline
from .watch import Watch


class FullRunner(Runner):
    def run(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        watch = self.watched(owner)
        arguments = self.parse(args, kwargs)
        devices = {x.device for x in arguments.tensors}
        if not any(map(cuda.serves, devices)):
            devices |= set(filter(cuda.serves, watch.devices))
        if not devices and not watch.devices:
            self.warn_unplaced()
        device = sole_gpu(devices, self.name)
        if device is None:
            return self.bound(owner)(*args, **kwargs)

        call = describe(arguments.tree, arguments.tensors, watch.storages, device)
        key = call.key()
        if graph := self.cache.graphs.get(key):
            return graph.replay(call.tensors)
        entry_key = EntryKey(outline(arguments.tree), arguments.static_kinds(), device, call.stream)
        guard = partial(self._unchanged, owner, watch)
        return run_and_record(self.bound(owner), call, self.cache, key, entry_key, Outputs, guard)

    @contextmanager
    def _unchanged(self, owner: Any, earlier: Watch) -> Iterator[None]:
        """The real run may set up tensors, such as a table. One that the recording replaces again is state."""
        if moved := earlier.moved_tensor():
            self.cache.drop(f"{moved} changed")
        watch = Watch(self.function, owner)
        tensors = watch.tensors()
        try:
            yield
        finally:
            if moved := watch.moved_tensor():
                watch.restore(tensors)  # what the recording left there was never computed
            self.watch = Watch(self.function, owner)
        if moved:
            raise RuntimeError(f"it assigns a new tensor to {moved}, which a replay cannot do; use copy_")
        if changed := watch.change():  # only a warning, since a count of calls changes no result
            message = f"{self.name} changes {changed} on every run, which a replay will not; keep state in a tensor"
            warn(message, RuntimeWarning)
