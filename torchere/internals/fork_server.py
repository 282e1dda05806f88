"""The private names of multiprocessing's fork server. Only Unix has one, so import this where it is needed."""

import io
import os
from functools import cache
from multiprocessing import context, forkserver, popen_forkserver, reduction, spawn, util
from multiprocessing.process import BaseProcess
from typing import Any


@cache
def _server_of(pid: int) -> forkserver.ForkServer:
    """One for each process, since a forked rank cannot ask whether its parent's server still runs."""
    stock: Any = forkserver
    server = forkserver.ForkServer()
    server.set_forkserver_preload(list(stock._forkserver._preload_modules))
    return server


class FromSecondServer(popen_forkserver.Popen):
    """Starts a process from a fork server that the rest of the program does not use.

    A server hands its blocked signals down to all that it starts. This one has those of the first caller.
    """

    _fds: list[int]

    def duplicate_for_child(self, fd: int) -> int:
        """A copy, because pickling a ``torch.Generator`` shares a temporary tensor, which closes its descriptor."""
        return super().duplicate_for_child(os.dup(fd))

    def _launch(self, process: BaseProcess) -> None:
        try:
            message = _pickled(process, self)  # First, because it adds to the descriptors that the child gets.
            self.sentinel, to_child = _server_of(os.getpid()).connect_to_new_process(self._fds)
        finally:
            for copy in self._fds:
                os.close(copy)
        # The child takes the end of this pipe for the end of its parent, so it stays open as long as this handle.
        self.finalizer = util.Finalize(self, util.close_fds, (to_child, self.sentinel))  # type: ignore[attr-defined]
        with open(to_child, "wb", closefd=False) as pipe:
            pipe.write(message)
        self.pid = forkserver.read_signed(self.sentinel)


def _pickled(process: BaseProcess, handle: FromSecondServer) -> memoryview:
    """What a child reads: how to become like its parent, and then what to run."""
    buffer = io.BytesIO()
    context.set_spawning_popen(handle)  # Queues and locks can be pickled only for a process that is being started.
    try:
        for part in (spawn.get_preparation_data(process.name), process):
            reduction.dump(part, buffer)
    finally:
        context.set_spawning_popen(None)
    return buffer.getbuffer()
