"""The Python functions that each action spends its time in."""

import cProfile
import io
import marshal
import pstats
import re
import threading
from typing import Any

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.console import printable
from torchere.plugins.io.base import Location
from torchere.plugins.io.torch_io import file_system
from torchere.profilers.base import Profiler, reject_stop

_UNFIT_FOR_FILE_NAMES = re.compile(r'[\x00-\x1f\\/:*?"<>|%]')


def _checked_restriction(owner: object, name: str, value: Any) -> Any:
    number = check.real_number(owner, name, value, least=0)
    return number if number <= 1 else check.whole_number(owner, name, value)


class AdvancedProfiler(Profiler):
    """Runs cProfile on each action, less those within it. It sees only the thread that runs the loop.

    ``line_count_restriction`` is a number of rows for each action, or as a float up to 1.0, a share of them.
    ``dump_stats`` also writes a ``.prof`` file for each action, which ``pstats`` and SnakeViz open.
    """

    line_count_restriction: float = checked(_checked_restriction)
    dump_stats: bool = checked(check.flag)

    def __init__(
        self,
        dirpath: Location | None = None,
        filename: str | None = None,
        line_count_restriction: float = 1.0,
        dump_stats: bool = False,
    ) -> None:
        super().__init__(dirpath, filename)
        self.line_count_restriction = line_count_restriction
        self.dump_stats = dump_stats
        self.profiled_actions: dict[str, cProfile.Profile] = {}
        self._running: list[str] = []
        self._thread: int | None = None

    def _start_afresh(self, stage: str) -> None:
        super()._start_afresh(stage)
        self.profiled_actions = {name: self.profiled_actions[name] for name in self._running}

    def start(self, action_name: str) -> None:
        if self._is_another_thread():
            return
        self._pause()
        self._thread = threading.get_ident()
        self._running.append(action_name)
        if action_name not in self.profiled_actions:
            self.profiled_actions[action_name] = cProfile.Profile()
        self._go_on()

    def stop(self, action_name: str) -> None:
        if self._is_another_thread():
            return
        if action_name not in self._running:
            reject_stop(action_name)
        self._pause()
        del self._running[-1 - self._running[::-1].index(action_name)]
        self._go_on()

    def _is_another_thread(self) -> bool:
        return bool(self._running) and threading.get_ident() != self._thread

    def _pause(self) -> None:
        """Python lets one profile run at a time, which is the innermost action's."""
        if self._running:
            self.profiled_actions[self._running[-1]].disable()

    def _go_on(self) -> None:
        if self._running:
            self.profiled_actions[self._running[-1]].enable()

    def summary(self) -> str:
        self._pause()
        text = io.StringIO()
        for name, profile in self.profiled_actions.items():
            if self.dump_stats:
                self._dump(name, profile)
            text.write(f"{printable(name)}\n")
            stats = pstats.Stats(profile, stream=text)
            stats.strip_dirs().sort_stats(pstats.SortKey.CUMULATIVE).print_stats(self.line_count_restriction)
        self._go_on()
        return text.getvalue().rstrip()

    def _dump(self, name: str, profile: cProfile.Profile) -> None:
        escaped = _UNFIT_FOR_FILE_NAMES.sub(lambda match: f"%{ord(match[0]):02X}", name)
        system, path = file_system(self._path_of(escaped, ".prof"))
        profile.create_stats()
        system.pipe_file(path, marshal.dumps(profile.stats))

    def __getstate__(self) -> dict[str, Any]:
        """cProfile's objects cannot be pickled, so a copy has only the settings."""
        return vars(self) | {"profiled_actions": {}, "_running": []}
