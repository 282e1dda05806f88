"""What rank 0 tells the process that spawned or forked it, so that the program can go on as after any run."""

from __future__ import annotations

import io
import os
import pickle
import uuid
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from torchere.batches.nesting import move_to_device
from torchere.devices import has_streams
from torchere.errors import RankError
from torchere.loggers.versioned import VersionedLogger
from torchere.seed import reseed_devices
from torchere.trainer.logging import logger_states
from torchere.trainer.state import TRAIN

if TYPE_CHECKING:
    from torchere.trainer.call import Call
    from torchere.trainer.trainer import Trainer

_TRAINER_FIELDS = ("progress", "state", "should_stop", "ckpt_path", "infinite_from_the_start")


def report(trainer: Trainer, call: Call, result: Any) -> dict[str, Any]:
    message = {
        "result": result,
        "weights": call.module.state_dict(),
        "buffers": [name for name, _ in call.module.named_buffers()],
        "fields": {name: getattr(trainer, name) for name in _TRAINER_FIELDS},
        "metrics": trainer.metrics.state_dict(),
        "callbacks": [callback.state_dict() for callback in trainer.callbacks],
        "versions": [logger.version for logger in trainer.loggers],
        "loggers": logger_states.collect(trainer.loggers),
        "datamodule": None if call.sources.datamodule is None else call.sources.datamodule.state_dict(),
    }
    if call.stage == TRAIN:
        file = io.BytesIO()
        _Pickler(file, call.module).dump((trainer.optimizers, trainer.lr_scheduler_configs))
        message |= {"optimizers": file.getvalue(), "record": trainer.training_record()}
    # The parent must not touch the device, or it could never fork again.
    return {
        key: value if key == "fields" else move_to_device(value, torch.device("cpu")) for key, value in message.items()
    }


def receive(trainer: Trainer, call: Call, message: dict[str, Any]) -> Any:
    module, datamodule = call.module, call.sources.datamodule
    _take_weights(trainer, call, message["weights"], set(message["buffers"]) & message["weights"].keys())
    trainer.strategy.connect(module)
    trainer.strategy.teardown()
    if has_streams(trainer.strategy.root_device.type):
        reseed_devices()
    vars(trainer).update(message["fields"])
    trainer.metrics.load_state_dict(message["metrics"])
    for callback, state in zip(trainer.callbacks, message["callbacks"], strict=True):
        if state:
            callback.load_state_dict(state)
    for logger, version in zip(trainer.loggers, message["versions"], strict=True):
        if isinstance(logger, VersionedLogger):
            logger.settle(version)
    logger_states.load(trainer.loggers, message["loggers"])
    if datamodule is not None and message["datamodule"]:
        datamodule.load_state_dict(message["datamodule"])
    if call.stage == TRAIN:
        trainer.optimizers, trainer.lr_scheduler_configs = _Unpickler(io.BytesIO(message["optimizers"]), module).load()
        trainer.final_record = message["record"]
    return message["result"]


def _take_weights(trainer: Trainer, call: Call, weights: dict[str, Any], buffers: set[str]) -> None:
    module, datamodule = call.module, call.sources.datamodule
    if _shapes(weights) != _shapes(module.state_dict()):  # The ranks may have built layers in these hooks.
        if datamodule is not None:
            datamodule.setup(call.fn)
        module.setup(call.fn)
        module.configure_model()
    trainer.precision_plugin.convert_module(module)
    for name, shape in _shapes(module.state_dict()).items():
        if name in buffers and shape not in (None, weights[name].shape):
            module.get_buffer(name).data = torch.empty_like(weights[name])
    layers = dict(module.named_modules(remove_duplicate=False))
    for path, _, name in (each.rpartition(".") for each in buffers - module.state_dict().keys()):
        if path in layers:  # A step has registered it, or given it its first value.
            vars(layers[path]).pop(name, None)
            layers[path].register_buffer(name, weights[f"{path}.{name}".lstrip(".")])
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        path = os.path.join(trainer.default_root_dir, f"weights-{uuid.uuid4().hex[:8]}.pt")
        trainer.strategy.checkpoint_io.save_checkpoint(weights, path)
        trainer.strategy.checkpoint_io.teardown()
        raise RankError(
            f"The run is over, but the ranks changed the layers of their {type(module).__name__}, so this process's "
            f'cannot take their weights. They are in {path}. Build layers in setup, or use strategy="ddp".'
        ) from error


def _shapes(state: dict[str, Any]) -> dict[str, Any]:
    return {
        name: None if nn.parameter.is_lazy(value) else getattr(value, "shape", None) for name, value in state.items()
    }


class _Pickler(pickle.Pickler):
    """Pickles optimizers with the names of their parameters, so that the parent's get the parent's own."""

    def __init__(self, file: io.BytesIO, module: nn.Module) -> None:
        super().__init__(file)
        self._names = {id(part): ("submodule", name) for name, part in module.named_modules()}
        self._names |= {id(parameter): ("parameter", name) for name, parameter in module.named_parameters()}

    def persistent_id(self, obj: Any) -> tuple[str, Any] | None:
        if isinstance(obj, FunctionType) and "<" in obj.__qualname__:
            # Such as a schedule. The parent never steps it, and no state holds it.
            return ("local function", None)
        if isinstance(obj, torch.Tensor) and id(obj) not in self._names and obj.device.type != "cpu":
            return ("tensor", pickle.dumps(obj.detach().cpu()))
        return self._names.get(id(obj))


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, module: nn.Module) -> None:
        super().__init__(file)
        self._finders: dict[str, Any] = {
            "submodule": module.get_submodule,
            "parameter": module.get_parameter,
            "tensor": pickle.loads,
            "local function": lambda _: _left_behind,
        }

    def persistent_load(self, pid: tuple[str, Any]) -> Any:
        return self._finders[pid[0]](pid[1])


def _left_behind(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError("This function was defined in a rank's process, which has ended.")
