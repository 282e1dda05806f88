"""Lightning's modules, the names in each, and where torchere has them."""

from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, get_type_hints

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
    "accelerators.cuda": {
        "accelerators": "CUDAAccelerator",
        "/torch.cuda": "num_cuda_devices=device_count",
    },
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
    "strategies.deepspeed": {"strategies": "DeepSpeedStrategy"},
    "strategies.model_parallel": {"strategies": "ModelParallelStrategy"},
    "utilities.exceptions": {"utilities.exceptions": "MisconfigurationException"},
    "utilities.rank_zero": {
        "utilities": "rank_zero_info rank_zero_only rank_zero_warn",
        "alias.functions": "rank_prefixed_message rank_zero_debug rank_zero_deprecation",
        "/builtins": "LightningDeprecationWarning=DeprecationWarning",
    },
    "utilities.warnings": {"alias.base_classes": "PossibleUserWarning"},
}

_ENVIRONMENTS = {
    "cluster_environment": "ClusterEnvironment",
    "kubeflow": "KubeflowEnvironment",
    "lightning": "LightningEnvironment",
    "lsf": "LSFEnvironment",
    "mpi": "MPIEnvironment",
    "slurm": "SLURMEnvironment",
    "torchelastic": "TorchElasticEnvironment",
}

_PYTORCH: Table = _IN_BOTH | {
    "": {"": "Callback LightningDataModule LightningModule Trainer seed_everything"},
    "accelerators": {"": "AcceleratorRegistry=StrategyRegistry", "alias.functions": "find_usable_cuda_devices"},
    "callbacks.batch_size_finder": {"tuner": "BatchSizeFinder"},
    "callbacks.callback": {"callbacks": "Callback"},
    "callbacks.checkpoint": {"callbacks": "Checkpoint"},
    "callbacks.device_stats_monitor": {"callbacks": "DeviceStatsMonitor"},
    "callbacks.early_stopping": {"callbacks": "EarlyStopping EarlyStoppingReason"},
    "callbacks.finetuning": {
        "callbacks": "BackboneFinetuning BaseFinetuning",
        "callbacks.finetuning": "multiplicative",
    },
    "callbacks.gradient_accumulation_scheduler": {"callbacks": "GradientAccumulationScheduler"},
    "callbacks.lambda_function": {"callbacks": "LambdaCallback"},
    "callbacks.lr_finder": {"tuner": "LearningRateFinder"},
    "callbacks.lr_monitor": {"callbacks": "LearningRateMonitor"},
    "callbacks.model_checkpoint": {"callbacks": "ModelCheckpoint"},
    "callbacks.model_summary": {"callbacks": "ModelSummary"},
    "callbacks.on_exception_checkpoint": {"callbacks": "OnExceptionCheckpoint"},
    "callbacks.prediction_writer": {"callbacks": "BasePredictionWriter", "alias.enums": "WriteInterval"},
    "callbacks.progress.progress_bar": {"alias.bars.base": "ProgressBar get_standard_metrics"},
    "callbacks.progress.rich_progress": {"alias.bars.rich_bar": "RichProgressBar RichProgressBarTheme"},
    "callbacks.progress.tqdm_progress": {"alias.bars.tqdm_bar": "TQDMProgressBar", "/tqdm.auto": "Tqdm=tqdm"},
    "callbacks.pruning": {"callbacks": "ModelPruning"},
    "callbacks.rich_model_summary": {"callbacks": "RichModelSummary"},
    "callbacks.spike": {"callbacks": "SpikeDetection"},
    "callbacks.stochastic_weight_avg": {"callbacks": "StochasticWeightAveraging"},
    "callbacks.throughput_monitor": {"callbacks": "ThroughputMonitor"},
    "callbacks.timer": {"callbacks": "Timer"},
    "callbacks.weight_averaging": {"callbacks": "EMAWeightAveraging WeightAveraging"},
    "cli": {
        "cli": """ArgsType LRSchedulerCallable LRSchedulerType LRSchedulerTypeTuple LRSchedulerTypeUnion
        LightningArgumentParser LightningCLI OptimizerCallable ReduceLROnPlateau SaveConfigCallback instantiate_class
        instantiate_module"""
    },
    "core.datamodule": {"": "LightningDataModule"},
    "core.hooks": {"hooks": "DataHooks ModelHooks=ModuleHooks"},
    "core.mixins.hparams_mixin": {"hyperparameters": "HyperparametersMixin"},
    "core.module": {"": "LightningModule"},
    "core.optimizer": {"optimization.managed": "LightningOptimizer=ManagedOptimizer"},
    "core.saving": {
        "hyperparameter_files": """load_hparams_from_tags_csv load_hparams_from_yaml save_hparams_to_tags_csv
        save_hparams_to_yaml""",
        "alias.functions": "get_filesystem _load_from_checkpoint=load_from_checkpoint",
    },
    "demos.boring_classes": {
        "demos.boring_classes": """BoringDataModule BoringDataModuleNoLen BoringModel DemoModel IterableBoringDataModule
        ManualOptimBoringModel Net RandomDataset RandomDictDataset RandomIterableDataset RandomIterableDatasetWithLen"""
    },
    "demos.lstm": {"demos.lstm": "LightningLSTM SequenceSampler SimpleLSTM"},
    "demos.mnist_datamodule": {"demos.mnist_datamodule": "MNIST MNISTDataModule"},
    "demos.transformer": {
        "demos.transformer": "Dictionary LightningTransformer PositionalEncoding Transformer WikiText2 tokenize"
    },
    "loggers.comet": {_MISSING: "CometLogger"},
    "loggers.csv_logs": {"loggers.csv_logs": "CSVLogger ExperimentWriter"},
    "loggers.logger": {
        "loggers": "Logger",
        "loggers.dummy": "DummyExperiment DummyLogger",
        "loggers.values": "merge_dicts",
        "alias.functions": "rank_zero_experiment",
    },
    "loggers.mlflow": {"loggers": "MLFlowLogger"},
    "loggers.neptune": {_MISSING: "NeptuneLogger"},
    "loggers.utilities": {"alias.logger_functions": "_scan_checkpoints=scan_checkpoints"},
    "loggers.wandb": {"loggers": "WandbLogger"},
    "loops.evaluation_loop": {_MISSING: "_EvaluationLoop=EvaluationLoop"},
    "plugins.environments": {"plugins.environments": " ".join(_ENVIRONMENTS.values())},
    "plugins.io.async_plugin": {"plugins": "AsyncCheckpointIO"},
    "plugins.io.checkpoint_plugin": {"plugins": "CheckpointIO"},
    "plugins.io.torch_plugin": {"alias.base_classes": "TorchCheckpointIO"},
    "plugins.precision.precision": {"plugins": "Precision", "alias.precision": "PrecisionPlugin"},
    "plugins.precision.amp": {"plugins": "MixedPrecision", "alias.precision": "MixedPrecisionPlugin"},
    "plugins.precision.double": {"plugins": "DoublePrecision", "alias.precision": "DoublePrecisionPlugin"},
    "plugins.precision.half": {"plugins": "HalfPrecision", "alias.precision": "HalfPrecisionPlugin"},
    "plugins.precision.deepspeed": {"alias.precision": "DeepSpeedPrecision DeepSpeedPrecisionPlugin"},
    "plugins.precision.fsdp": {"alias.precision": "FSDPMixedPrecisionPlugin FSDPPrecision FSDPPrecisionPlugin"},
    "profilers.advanced": {"profilers": "AdvancedProfiler"},
    "profilers.base": {"profilers": "PassThroughProfiler"},
    "profilers.profiler": {"profilers": "Profiler"},
    "profilers.pytorch": {"profilers": "PyTorchProfiler", "profilers.module_labels": "RegisterRecordFunction"},
    "profilers.simple": {"profilers": "SimpleProfiler"},
    "strategies": {"": "StrategyRegistry"},
    "trainer": {"": "seed_everything"},
    "trainer.connectors.accelerator_connector": {"alias.connectors": "_AcceleratorConnector=AcceleratorChoice"},
    "trainer.connectors.logger_connector.result": {"/builtins": "_OUT_DICT=dict"},
    "trainer.states": {"alias.enums": "RunningStage TrainerFn TrainerStatus", "trainer.state": "TrainerState"},
    "trainer.trainer": {"": "Trainer"},
    "tuner.lr_finder": {"tuner": "_LRFinder=LearningRateSweep"},
    "tuner.tuning": {"tuner": "Tuner"},
    "utilities": {
        "utilities": "measure_flops move_data_to_device",
        "alias.functions": "disable_possible_user_warnings",
        "alias.data_functions": "suggested_max_num_workers",
    },
    "utilities.combined_loader": {"alias.combined_loader": "CombinedLoader"},
    "utilities.data": {"alias.data_functions": "extract_batch_size has_iterable_dataset has_len_all_ranks sized_len"},
    "utilities.deepspeed": {_MISSING: "convert_zero_checkpoint_to_fp32_state_dict"},
    "utilities.enums": {"alias.enums": "GradClipAlgorithmType LightningEnum"},
    "utilities.exceptions": {
        "utilities.exceptions": "MisconfigurationException",
        "errors": "SIGTERMException=Preempted",
    },
    "utilities.memory": {
        "alias.functions": "garbage_collection_cuda recursive_detach",
        "tuner.batch_size_finder": "is_oom_error",
    },
    "utilities.model_helpers": {"alias.functions": "is_overridden"},
    "utilities.parameter_tying": {"alias.functions": "find_shared_parameters set_shared_parameters"},
    "utilities.seed": {"alias.functions": "isolate_rng"},
    "utilities.signature_utils": {"alias.functions": "is_param_in_hook_signature"},
    "utilities.grads": {"utilities": "grad_norm"},
    "utilities.model_summary.model_summary": {
        "utilities.model_summary": """LEFTOVER_PARAMS_NAME LayerSummary ModelSummary NOT_APPLICABLE UNKNOWN_SIZE
        PARAMETER_NUM_UNITS get_formatted_model_size get_human_readable_count parse_batch_shape summarize"""
    },
    "utilities.parsing": {"utilities": "AttributeDict", "alias.functions": "get_init_args is_picklable"},
    "utilities.types": {
        "utilities.types": "EVAL_DATALOADERS LRSchedulerConfig OptimizerLRScheduler STEP_OUTPUT TRAIN_DATALOADERS",
        "/builtins": """LRSchedulerConfigType=dict OptimizerConfig=dict OptimizerLRSchedulerConfig=dict
        _EVALUATE_OUTPUT=list _PREDICT_OUTPUT=list""",
        "/torch.optim.lr_scheduler": "LRSchedulerTypeUnion=LRScheduler",
    },
}

_FABRIC: Table = _IN_BOTH | {
    "": {"": "Fabric seed_everything", "fabric": "is_wrapped"},
    "accelerators": {"alias.functions": "find_usable_cuda_devices"},
    "fabric": {"": "Fabric"},
    "loggers.csv_logs": {"alias.fabric": "CSVLogger=FabricCSVLogger"},
    "loggers.tensorboard": {"alias.fabric": "TensorBoardLogger=FabricTensorBoardLogger"},
    "strategies": {"": "STRATEGY_REGISTRY=StrategyRegistry"},
    "strategies.dp": {"strategies": "DataParallelStrategy"},
    "strategies.model_parallel": {"alias.fabric": "ModelParallelStrategy=FabricModelParallelStrategy"},
    "wrappers": {
        "fabric": "is_wrapped _FabricModule=FabricModule",
        "fabric.loader": "_FabricDataLoader=FabricLoader",
        "optimization.managed": "_FabricOptimizer=ManagedOptimizer",
    },
    **{f"plugins.environments.{path}": {"plugins.environments": name} for path, name in _ENVIRONMENTS.items()},
    "plugins.io.checkpoint_io": {"plugins": "CheckpointIO"},
    "plugins.io.torch_io": {"alias.base_classes": "TorchCheckpointIO"},
    "utilities.apply_func": {"utilities": "move_data_to_device"},
    "utilities.data": {
        "utilities": "AttributeDict",
        "alias.data_functions": "has_iterable_dataset has_len sized_len suggested_max_num_workers",
    },
    "utilities.spike": {"callbacks.spike": "TrainingSpikeException"},
    "utilities.throughput": {
        "utilities.throughput": "Throughput get_available_flops measure_flops",
        "alias.fabric": "ThroughputMonitor=FabricThroughputMonitor",
    },
    "utilities.cloud_io": {"alias.functions": "get_filesystem _load=load_file"},
    "utilities.logger": {
        "loggers.values": "_convert_params=as_dict",
        "alias.logger_functions": """_add_prefix=add_prefix _flatten_dict=flatten_dict _sanitize_params=as_scalars
        _sanitize_callable_params=name_callables""",
    },
    "utilities.seed": {"": "seed_everything", "alias.functions": "reset_seed"},
    "utilities.types": {"plugins.io.base": "_PATH=Location", "/typing": "_DEVICE=Any _MAP_LOCATION_TYPE=Any"},
}

ROOTS: dict[str, Table] = {
    "lightning.pytorch": _PYTORCH,
    "lightning.fabric": _FABRIC,
    "pytorch_lightning": _PYTORCH,
    "lightning_fabric": _FABRIC,
    "lightning": {"": _PYTORCH[""] | {"fabric": "Fabric"}},
}


class Source(NamedTuple):
    place: str
    name: str
    path: str = ""
    """Of the module of Lightning's that defines it."""

    def load(self) -> Any:
        if self.path.startswith("callbacks.") and self.path in _PYTORCH:
            _present_as_lightnings(self.path)
        return self.find()

    def find(self) -> Any:
        if self.place == _MISSING:
            return missing_class(self.name)
        module = self.place[1:] if self.place.startswith("/") else f"torchere.{self.place}".rstrip(".")
        return getattr(import_module(module), self.name)


@cache
def _present_as_lightnings(path: str) -> None:
    """Give the classes of this module of callbacks its name, and types in their signatures, as Lightning's have.

    Libraries pickle callbacks with their models, and unpickle only classes from packages that they trust. Programs
    build their command lines from a callback's signature.
    """
    for name, source in offered_by(module := f"lightning.pytorch.{path}").items():
        if not source.place.startswith("/") and isinstance(cls := source.find(), type) and cls.__name__ == name:
            cls.__module__ = module
            if constructor := vars(cls).get("__init__"):
                with suppress(NameError):  # It names a class that is imported only for type checkers.
                    constructor.__annotations__ = get_type_hints(constructor)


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
