"""Starting DeepSpeed's engine within a job that is already running."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchere.errors import ConfigurationError
from torchere.internals.deepspeed import start_communication


class StepRunner(nn.Module):
    """The engine's model. Its forward pass is whatever it is given to run."""

    def __init__(self, held: nn.Module) -> None:
        super().__init__()
        self.held = held

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()


class StepSignal(Optimizer):
    """The engine's optimizer. It sees flat buffers that span many parameters, so it only says when to step."""

    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self.on_step: Callable[[], Any] | None = None

    def step(self, closure: Any = None) -> Any:
        on_step, self.on_step = self.on_step, None  # The engine calls this once for each of its buffers.
        return on_step and on_step()


@contextmanager
def device_in_environment(device: torch.device) -> Iterator[None]:
    """DeepSpeed takes its device from there, where a launcher of its own would have put it.

    No code of the user's may run within this: a rank may read its own number from the same variable.
    """
    index = os.environ.get("LOCAL_RANK", "0") if device.index is None else str(device.index)
    wanted = {"DS_ACCELERATOR": device.type, "LOCAL_RANK": index}
    before = {name: os.environ[name] for name in wanted if name in os.environ}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name in wanted:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def using_deepspeed(device: torch.device) -> Iterator[Any]:
    """Yields the library, ready for this job."""
    with device_in_environment(device), ExitStack() as cleanup:
        logger = logging.getLogger("DeepSpeed")
        logger.addFilter(_is_error)  # It warns of our StepSignal, as an optimizer that it has not tested.
        cleanup.callback(logger.removeFilter, _is_error)
        import deepspeed

        if (chosen := deepspeed.get_accelerator().device_name()) != device.type:
            raise ConfigurationError(
                f"DeepSpeed has chosen the {chosen} for this process, and the Trainer the {device.type}. Set "
                f"DS_ACCELERATOR={device.type} before deepspeed is imported."
            )
        start_communication(deepspeed)
        yield deepspeed


def start_engine(model: StepRunner, signal: StepSignal | None, config: dict[str, Any], device: torch.device) -> Any:
    with using_deepspeed(device) as deepspeed:
        return deepspeed.initialize(model=model, optimizer=signal, config=config)[0]


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
