"""The one way to undo what code has done to a run's state."""

from typing import Any, Protocol


class Stateful(Protocol):
    def state_dict(self) -> Any:
        """What ``load_state_dict`` needs to put this part back as it is now."""

    def load_state_dict(self, state: Any, /) -> None: ...


class Snapshot:
    """The parts' states as they are now. As a context manager, it restores them once its block has succeeded."""

    def __init__(self, *parts: Stateful) -> None:
        self.states = {part: part.state_dict() for part in parts}

    def restore(self) -> None:
        for part, state in self.states.items():
            part.load_state_dict(state)

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: type[BaseException] | None, *_: Any) -> None:
        if error_type is None:
            self.restore()
