"""Lightning's modules, the names in each, and where torchere has them."""

from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from torchere.alias.missing import missing_class

INTERFACE_VERSION = "2.6.6"
PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")

Table = dict[str, dict[str, str]]
"""By the path of a module: the names that it takes from each place. ``New=Old`` renames.

A place is a module below ``torchere``, or any other after a ``/``. A package also offers all that its modules do.
"""

_MISSING = "missing"

_IN_BOTH: Table = {
    "accelerators.accelerator": {"accelerators": "Accelerator"},
    "accelerators.cpu": {"accelerators": "CPUAccelerator"},
    "accelerators.cuda": {"accelerators": "CUDAAccelerator"},
    "accelerators.mps": {"accelerators": "MPSAccelerator"},
    "accelerators.xla": {"accelerators": "XLAAccelerator=TPUAccelerator"},
    "loggers.csv_logs": {"loggers": "CSVLogger"},
    "loggers.logger": {"loggers": "Logger", "alias.functions": "rank_zero_experiment"},
    "loggers.tensorboard": {"loggers": "TensorBoardLogger"},
    "plugins.precision.precision": {"plugins": "Precision"},
    "plugins.precision.amp": {"plugins": "MixedPrecision"},
    "plugins.precision.double": {"plugins": "DoublePrecision"},
    "plugins.precision.half": {"plugins": "HalfPrecision"},
    "plugins.precision.bitsandbytes": {_MISSING: "BitsandbytesPrecision"},
    "plugins.precision.transformer_engine": {_MISSING: "TransformerEnginePrecision"},
    "strategies.strategy": {"strategies": "Strategy"},
    "strategies.ddp": {"strategies": "DDPStrategy"},
    "strategies.fsdp": {"strategies": "FSDPStrategy"},
    "strategies.parallel": {"strategies": "ParallelStrategy"},
    "strategies.single_device": {"strategies": "SingleDeviceStrategy"},
    "strategies.xla": {"strategies": "XLAStrategy"},
    "strategies.deepspeed": {_MISSING: "DeepSpeedStrategy"},
    "strategies.model_parallel": {_MISSING: "ModelParallelStrategy"},
    "utilities.exceptions": {"utilities.exceptions": "MisconfigurationException"},
    "utilities.rank_zero": {
        "utilities": "rank_zero_info rank_zero_only rank_zero_warn",
        "alias.functions": "rank_prefixed_message rank_zero_debug rank_zero_deprecation",
    },
    "utilities.warnings": {"alias.base_classes": "PossibleUserWarning"},
}

_ENVIRONMENTS = {
    "cluster_environment": "ClusterEnvironment",
    "lightning": "LightningEnvironment",
    "mpi": "MPIEnvironment",
    "slurm": "SLURMEnvironment",
    "torchelastic": "TorchElasticEnvironment",
}

_PYTORCH: Table = _IN_BOTH | {
    "": {"": "Callback LightningDataModule LightningModule Trainer seed_everything"},
    "callbacks.batch_size_finder": {_MISSING: "BatchSizeFinder"},
    "callbacks.callback": {"callbacks": "Callback"},
    "callbacks.device_stats_monitor": {_MISSING: "DeviceStatsMonitor"},
    "callbacks.early_stopping": {"callbacks": "EarlyStopping"},
    "callbacks.finetuning": {_MISSING: "BackboneFinetuning BaseFinetuning"},
    "callbacks.gradient_accumulation_scheduler": {_MISSING: "GradientAccumulationScheduler"},
    "callbacks.lambda_function": {_MISSING: "LambdaCallback"},
    "callbacks.lr_finder": {_MISSING: "LearningRateFinder"},
    "callbacks.lr_monitor": {"callbacks": "LearningRateMonitor"},
    "callbacks.model_checkpoint": {"callbacks": "ModelCheckpoint"},
    "callbacks.model_summary": {"callbacks": "ModelSummary"},
    "callbacks.on_exception_checkpoint": {_MISSING: "OnExceptionCheckpoint"},
    "callbacks.prediction_writer": {"callbacks": "BasePredictionWriter", "alias.enums": "WriteInterval"},
    "callbacks.progress.progress_bar": {"alias.base_classes": "ProgressBar"},
    "callbacks.progress.rich_progress": {"callbacks": "RichProgressBar"},
    "callbacks.progress.tqdm_progress": {"callbacks": "TQDMProgressBar", "/tqdm.auto": "Tqdm=tqdm"},
    "callbacks.pruning": {_MISSING: "ModelPruning"},
    "callbacks.rich_model_summary": {"callbacks": "RichModelSummary"},
    "callbacks.spike": {_MISSING: "SpikeDetection"},
    "callbacks.stochastic_weight_avg": {_MISSING: "StochasticWeightAveraging"},
    "callbacks.throughput_monitor": {_MISSING: "ThroughputMonitor"},
    "callbacks.timer": {"callbacks": "Timer"},
    "callbacks.weight_averaging": {"callbacks": "EMAWeightAveraging WeightAveraging"},
    "cli": {_MISSING: "LightningCLI"},
    "core.datamodule": {"": "LightningDataModule"},
    "core.hooks": {"hooks": "DataHooks ModelHooks=ModuleHooks"},
    "core.mixins.hparams_mixin": {"hyperparameters": "HyperparametersMixin"},
    "core.module": {"": "LightningModule"},
    "core.optimizer": {"optimization.managed": "LightningOptimizer=ManagedOptimizer"},
    "loggers.comet": {_MISSING: "CometLogger"},
    "loggers.mlflow": {_MISSING: "MLFlowLogger"},
    "loggers.neptune": {_MISSING: "NeptuneLogger"},
    "loggers.wandb": {_MISSING: "WandbLogger"},
    "plugins.environments": {"plugins.environments": " ".join(_ENVIRONMENTS.values())},
    "plugins.io.async_plugin": {"plugins": "AsyncCheckpointIO"},
    "plugins.io.checkpoint_plugin": {"plugins": "CheckpointIO"},
    "plugins.io.torch_plugin": {"alias.base_classes": "TorchCheckpointIO"},
    "profilers.advanced": {_MISSING: "AdvancedProfiler"},
    "profilers.base": {"profilers": "PassThroughProfiler=Profiler"},
    "profilers.profiler": {"profilers": "Profiler"},
    "profilers.pytorch": {"profilers": "PyTorchProfiler"},
    "profilers.simple": {"profilers": "SimpleProfiler"},
    "strategies": {"": "StrategyRegistry"},
    "trainer": {"": "seed_everything"},
    "trainer.connectors.accelerator_connector": {"alias.connectors": "_AcceleratorConnector=AcceleratorChoice"},
    "trainer.states": {"alias.enums": "RunningStage TrainerFn TrainerStatus", "trainer.state": "TrainerState"},
    "trainer.trainer": {"": "Trainer"},
    "tuner.tuning": {_MISSING: "Tuner"},
    "utilities": {"utilities": "move_data_to_device"},
    "utilities.combined_loader": {"utilities": "CombinedLoader"},
    "utilities.enums": {"alias.enums": "GradClipAlgorithmType"},
    "utilities.grads": {"utilities": "grad_norm"},
    "utilities.model_summary.model_summary": {"alias.model_summary": "ModelSummary summarize"},
    "utilities.parsing": {"utilities": "AttributeDict", "alias.functions": "get_init_args"},
    "utilities.types": {
        "utilities.types": "EVAL_DATALOADERS LRSchedulerConfig OptimizerLRScheduler STEP_OUTPUT TRAIN_DATALOADERS",
        "/builtins": "LRSchedulerConfigType=dict OptimizerConfig=dict OptimizerLRSchedulerConfig=dict",
        "/torch.optim.lr_scheduler": "LRSchedulerTypeUnion=LRScheduler",
    },
}

_FABRIC: Table = _IN_BOTH | {
    "": {"": "seed_everything", _MISSING: "Fabric"},
    "fabric": {_MISSING: "Fabric"},
    **{f"plugins.environments.{path}": {"plugins.environments": name} for path, name in _ENVIRONMENTS.items()},
    "plugins.io.checkpoint_io": {"plugins": "CheckpointIO"},
    "plugins.io.torch_io": {"alias.base_classes": "TorchCheckpointIO"},
    "utilities.apply_func": {"utilities": "move_data_to_device"},
    "utilities.data": {"utilities": "AttributeDict"},
    "utilities.seed": {"": "seed_everything"},
    "utilities.types": {"plugins.io.base": "_PATH=Location", "/typing": "_DEVICE=Any _MAP_LOCATION_TYPE=Any"},
}

ROOTS: dict[str, Table] = {
    "lightning.pytorch": _PYTORCH,
    "lightning.fabric": _FABRIC,
    "pytorch_lightning": _PYTORCH,
    "lightning_fabric": _FABRIC,
    "lightning": {"": _PYTORCH[""] | {_MISSING: "Fabric"}},
}


class Source(NamedTuple):
    place: str
    name: str
    path: str = ""
    """Of the module of Lightning's that defines it."""

    def load(self) -> Any:
        if self.place == _MISSING:
            return missing_class(self.name)
        module = self.place[1:] if self.place.startswith("/") else f"torchere.{self.place}".rstrip(".")
        found = getattr(import_module(module), self.name)
        if self.place == "callbacks" and found.__name__ == self.name:
            # Libraries pickle callbacks with their models, and unpickle only classes from packages that they trust.
            found.__module__ = f"lightning.pytorch.{self.path}"
        return found


def is_module(name: str) -> bool:
    return name.partition(".")[0] in PACKAGES and bool(offered_by(name))


@cache
def offered_by(module: str) -> dict[str, Source]:
    root = next(root for root in ROOTS if _is_within(module, root))
    own = module[len(root) + 1 :]
    offered = {} if own else {"__version__": Source("alias.names", "INTERFACE_VERSION")}
    for path, places in ROOTS[root].items():
        for place, names in places.items() if _is_within(path, own) else ():
            for new, _, old in (name.partition("=") for name in names.split()):
                offered[new] = Source(place, old or new, path)
    return offered


def _is_within(path: str, package: str) -> bool:
    return path == package or path.startswith(f"{package}.")
