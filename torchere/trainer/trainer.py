"""The Trainer: its arguments and its entry points.

What only a run needs, the loops and the data path above all, is imported by the first call of an entry point.
"""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torchere.accelerators import Accelerator
from torchere.accelerators.selection import Devices, select, with_amp_backend
from torchere.argument_checks import check_prefetch_batches
from torchere.callbacks import Callback
from torchere.callbacks.foreign import is_a
from torchere.callbacks.timer import Duration, Timer
from torchere.console import print_table
from torchere.datamodule import DataModule
from torchere.errors import ConfigurationError, hide_if_uncaught
from torchere.loggers import Logger
from torchere.module import Module
from torchere.optimization.update import check_clipping
from torchere.plugins import PrecisionPlugin
from torchere.plugins.io.base import Location
from torchere.profilers import Profiler
from torchere.running import among_running
from torchere.strategies import TrainingTypePlugin
from torchere.trainer import arguments, assignments, worker_result
from torchere.trainer.call import Call
from torchere.trainer.foreign import serving_lightnings_objects
from torchere.trainer.logging.metrics import Metrics
from torchere.trainer.loops import compiling
from torchere.trainer.loops.predict import Predictions
from torchere.trainer.methods import TrainerMethods
from torchere.trainer.nesting import inside_other_runs
from torchere.trainer.optimizer_lists import OptimizerLists
from torchere.trainer.reuse import LatestFit
from torchere.trainer.state import PREDICT, TEST, TRAIN, VALIDATE, Phase, Progress, Stage, TrainerState
from torchere.trainer.watched_list import WatchedList
from torchere.unsupported import refuse, refuse_trainer_arguments

_DEFAULT_MAX_EPOCHS = 1000


class Trainer(TrainerMethods):
    """Runs a module's steps on an accelerator. docs/reference.md explains every argument."""

    _is_called = False
    """Whether one of the entry points is under way."""
    _is_running = False
    """Whether this process is also at work on it, as a rank."""
    _assigned_path: Location | None = None
    """What the program has assigned to ``ckpt_path`` since the latest call. The next one loads it."""

    def __init__(
        self,
        *,
        accelerator: str | Accelerator = "auto",
        strategy: str | TrainingTypePlugin = "auto",
        devices: Devices = "auto",
        num_nodes: int | None = None,
        precision: str | int | PrecisionPlugin | None = None,
        amp_backend: str = "native",
        amp_level: str | None = None,
        plugins: Any = None,
        sync_batchnorm: bool = False,
        logger: Logger | Sequence[Logger] | bool | None = None,
        callbacks: Callback | Sequence[Callback] | None = None,
        fast_dev_run: int | bool = False,
        max_epochs: int | None = None,
        min_epochs: int | None = None,
        max_steps: int = -1,
        min_steps: int | None = None,
        max_time: Duration | None = None,
        overfit_batches: float = 0.0,
        limit_train_batches: float | None = None,
        limit_val_batches: float | None = None,
        limit_test_batches: float | None = None,
        limit_predict_batches: float | None = None,
        val_check_interval: float | Duration | None = None,
        check_val_every_n_epoch: int | None = 1,
        num_sanity_val_steps: int | None = None,
        log_every_n_steps: int | None = None,
        enable_checkpointing: bool | None = None,
        enable_progress_bar: bool | None = None,
        enable_model_summary: bool | None = None,
        accumulate_grad_batches: int = 1,
        loss_weighting: str = "samples",
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
        deterministic: bool | str | None = None,
        benchmark: bool | None = None,
        inference_mode: bool = True,
        detect_anomaly: bool = False,
        use_distributed_sampler: bool = True,
        reload_dataloaders_every_n_epochs: int = 0,
        prefetch_batches: int | None = None,
        dataloader_prefetch_factor: int | None = None,
        default_root_dir: Location | None = None,
        enable_autolog_hparams: bool = True,
        profiler: Profiler | str | None = None,
        compile: bool | str | dict[str, Any] = False,
        barebones: bool = False,
        quiet: bool = False,
        model_registry: None = None,
        batches_per_update: int | None = None,
        **unknown: Any,
    ) -> None:
        refuse_trainer_arguments(unknown, inspect.signature(Trainer).parameters if unknown else ())
        if model_registry is not None:
            refuse("Trainer(model_registry=...)", "Give ModelCheckpoint a dirpath, which may be a URL.")
        if barebones:
            arguments.check_barebones(locals())
            logger = enable_checkpointing = enable_progress_bar = enable_model_summary = False
            log_every_n_steps = num_sanity_val_steps = 0
        self.barebones, self.quiet = barebones, quiet
        count, batches = arguments.count, arguments.batches
        precision = with_amp_backend(precision, amp_backend, amp_level)
        self.accelerator, choices = select(
            accelerator, strategy, precision, plugins, devices, count("num_nodes", num_nodes, 1)
        )
        self.sync_batchnorm = sync_batchnorm and self.strategy.needs_sync_batchnorm()
        self.deterministic = arguments.choice("deterministic", deterministic, (None, True, False, "warn"))
        self.benchmark = benchmark
        self.inference_mode = inference_mode
        self.detect_anomaly = detect_anomaly
        self.profiler = arguments.profiler(profiler)
        self.compile_options = compiling.options_for(compile)
        if self.compile_options is not None:
            arguments.check_compile(self.strategy)

        self.max_steps = count("max_steps", max_steps, -1, default=-1)
        has_other_limit = self.max_steps >= 0 or max_time is not None
        self.max_epochs = count("max_epochs", max_epochs, -1, default=None if has_other_limit else _DEFAULT_MAX_EPOCHS)
        self.min_epochs: int | None = count("min_epochs", min_epochs, 0)
        self.min_steps: int | None = count("min_steps", min_steps, 0)
        self.overfit_batches = batches("overfit_batches", overfit_batches)
        self.limit_train_batches = self.overfit_batches or batches("limit_train_batches", limit_train_batches)
        self.limit_val_batches = self.overfit_batches or batches("limit_val_batches", limit_val_batches)
        self.limit_test_batches = batches("limit_test_batches", limit_test_batches)
        self.limit_predict_batches = batches("limit_predict_batches", limit_predict_batches)
        self.val_check_interval = arguments.validation_interval(val_check_interval)
        self.check_val_every_n_epoch: int | None = count("check_val_every_n_epoch", check_val_every_n_epoch, 1)
        self.num_sanity_val_steps = count("num_sanity_val_steps", num_sanity_val_steps, -1, default=2)

        check_clipping(gradient_clip_val, gradient_clip_algorithm)
        self.gradient_clip_val = gradient_clip_val
        self.gradient_clip_algorithm = gradient_clip_algorithm
        self.accumulate_grad_batches = count("accumulate_grad_batches", accumulate_grad_batches, 1, default=1)
        self.batches_per_update = count("batches_per_update", batches_per_update, 1)
        arguments.check_one_way_to_accumulate(self.batches_per_update, self.accumulate_grad_batches)
        self.loss_weighting: str = arguments.choice("loss_weighting", loss_weighting, ("samples", "equal"))

        check_prefetch_batches(prefetch_batches)
        self.prefetch_batches = prefetch_batches
        self.dataloader_prefetch_factor: int | None = count("dataloader_prefetch_factor", dataloader_prefetch_factor, 1)
        self.use_distributed_sampler = use_distributed_sampler
        self.reload_dataloaders_every_n_epochs: int = count(
            "reload_dataloaders_every_n_epochs", reload_dataloaders_every_n_epochs, 0
        )

        self.default_root_dir = os.path.expanduser(default_root_dir or os.getcwd())
        self.log_every_n_steps: int = count("log_every_n_steps", log_every_n_steps, 0, default=50)
        self.loggers = arguments.loggers(logger, self.default_root_dir)
        enabled = (enable_checkpointing, enable_progress_bar, enable_model_summary)
        self.callbacks = arguments.callbacks(callbacks, *(flag is not False for flag in enabled))
        if max_time is not None:
            self.callbacks = arguments.in_order([*self.callbacks, Timer(max_time)])
        self.enable_autolog_hparams = enable_autolog_hparams

        self.fast_dev_run: int = fast_dev_run == 1 or fast_dev_run
        if rounds := count("fast_dev_run", int(fast_dev_run), 0):
            self._shorten_to(rounds)

        self.state = TrainerState()
        self.progress = Progress()
        self.metrics = Metrics(self)
        self.predictions = Predictions()
        self._optimizer_lists = OptimizerLists()
        self.should_stop = False
        self.is_last_batch = self.batch_is_borrowed = False
        self.ckpt_path: str | None = None
        self.final_record: dict[str, Any] | None = None
        self.infinite_from_the_start: list[str] = []
        self._run = None
        self._latest_fit: LatestFit | None = None
        arguments.check_with_strategy(self)
        assignments.apply_to_torch(self)
        self.say(choices)

    def _shorten_to(self, rounds: int) -> None:
        """A few batches of each stage, with no logs and no checkpoints."""
        self.max_steps, self.limit_train_batches = rounds, rounds * (self.batches_per_update or 1)
        batches = rounds * self.strategy.data_parallel_size
        self.limit_val_batches = self.limit_test_batches = self.limit_predict_batches = batches
        self.max_epochs, self.num_sanity_val_steps, self.loggers = 1, 0, []
        self.val_check_interval, self.check_val_every_n_epoch = 1.0, 1

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "callbacks" and value is not vars(self).get(name):
            value = WatchedList(value, self._follow_callbacks)
        if name == "ckpt_path" and not self._is_called:
            self._assigned_path = value
        if not self._is_running:
            return super().__setattr__(name, value)
        super().__setattr__(name, assignments.checked(self, name, value))
        return assignments.apply(self, name)

    def _follow_callbacks(self) -> None:
        if self._is_running:
            self.run.follow_callbacks()

    # Entry points

    def fit(
        self,
        model: Module,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: DataModule | None = None,
        ckpt_path: Location | None = None,
        weights_only: bool | None = None,
    ) -> None:
        """Train. ``ckpt_path="last"`` resumes from the newest checkpoint, and starts afresh if there is none."""
        from torchere.trainer.sources import Sources

        self._refuse_call_within_call("fit")
        module, compiler = arguments.check_module(model)
        sources = Sources(module, datamodule, {TRAIN: train_dataloaders, VALIDATE: val_dataloaders})
        self.should_stop, ckpt_path = False, self._path_to_load(ckpt_path)
        with self._launching(Call(TRAIN, module, sources, ckpt_path, weights_only, compiler=compiler)) as launch:
            if self._latest_fit:
                self._latest_fit.hand_over(self, module, may_resume=ckpt_path is not None)
            try:
                launch()
            finally:
                self._latest_fit = LatestFit(self, module)

    def validate(
        self,
        model: Module | None = None,
        dataloaders: Any = None,
        ckpt_path: Location | None = None,
        verbose: bool = True,
        datamodule: DataModule | None = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """The logged metrics of each loader. Without ``model``, those of the latest model at its best checkpoint."""
        return self._score(self._call(VALIDATE, model, dataloaders, datamodule, ckpt_path, weights_only), verbose)

    def test(
        self,
        model: Module | None = None,
        dataloaders: Any = None,
        ckpt_path: Location | None = None,
        verbose: bool = True,
        datamodule: DataModule | None = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """Like ``validate``, with ``test_step``."""
        return self._score(self._call(TEST, model, dataloaders, datamodule, ckpt_path, weights_only), verbose)

    def predict(
        self,
        model: Module | None = None,
        dataloaders: Any = None,
        datamodule: DataModule | None = None,
        return_predictions: bool | None = None,
        ckpt_path: Location | None = None,
        weights_only: bool | None = None,
        gather_predictions: bool = True,
    ) -> list[Any] | None:
        """The output for each batch, on the CPU; a list of such lists if there are several loaders.

        Rank 0 gets all of them in the loader's order, unless ``gather_predictions=False`` leaves each rank its own.
        """
        call = self._call(PREDICT, model, dataloaders, datamodule, ckpt_path, weights_only)
        call.return_predictions, call.gather_predictions = return_predictions is not False, gather_predictions
        with self._launching(call) as launch:
            predictions: list[Any] | None = launch()
        return predictions

    def _call(
        self,
        stage: Stage,
        model: Module | None,
        loaders: Any,
        datamodule: Any,
        ckpt_path: Any,
        weights_only: bool | None,
    ) -> Call:
        from torchere.trainer.sources import Sources

        self._refuse_call_within_call(stage.name)
        module, compiler = (
            (self.lightning_module, self.run.call.compiler) if model is None else arguments.check_module(model)
        )
        ckpt_path = self._path_to_load(ckpt_path)
        if model is None and ckpt_path is None:
            ckpt_path = getattr(self.checkpoint_callback, "best_model_path", None) or None
            self.say(ckpt_path and f"Using the best checkpoint, {ckpt_path}")
        if loaders is None and datamodule is None and module is self.model:
            datamodule = self.datamodule
        sources = Sources(module, datamodule, {stage: loaders})
        return Call(stage, module, sources, ckpt_path, weights_only, compiler=compiler)

    def _path_to_load(self, given: Location | None) -> Location | None:
        assigned, self._assigned_path = self._assigned_path, None
        return assigned if given is None else given

    def _refuse_call_within_call(self, fn: str) -> None:
        if self._is_called:
            raise ConfigurationError(
                f"{fn} was called while this Trainer is running {self.state.fn}. Call it afterwards, or use a second "
                "Trainer."
            )

    def _score(self, call: Call, verbose: bool) -> list[dict[str, float]]:
        with self._launching(call) as launch:
            results: list[dict[str, float]] = launch()
        values = {name: value for of_loader in results for name, value in of_loader.items()}
        if verbose and values and self.speaks:
            rows = [(name, f"{value:.6g}") for name, value in values.items()]
            print_table((f"{call.stage.hook} metric", "value"), rows, numeric=(1,))
        return results

    @contextmanager
    def _launching(self, call: Call) -> Iterator[Callable[[], Any]]:
        """Check the call, and yield what runs it on all ranks. As a context, this stays out of users' tracebacks."""
        from torchere.callbacks import reuse

        own: Any = call.module.configure_callbacks()
        if own := [own] if is_a(own, Callback) else list(own or ()):
            kept = [c for c in self.callbacks if not any(isinstance(new, type(c)) for new in own)]
            self.callbacks = arguments.in_order(kept + own)
        arguments.check_call(self, call)
        self._is_called = True
        try:
            with inside_other_runs(self, call), reuse.serving(self, call.module, call.fn, call.ckpt_path):
                self._attach(call)
                yield partial(
                    self.strategy.launch,
                    partial(self._work, call),
                    partial(worker_result.report, self, call),
                    partial(worker_result.receive, self, call),
                )
        except KeyboardInterrupt as interrupt:
            self.say("Interrupted.")
            hide_if_uncaught(interrupt)
            raise
        finally:
            self._is_called = False

    def _attach(self, call: Call) -> None:
        from torchere.trainer.run import Run

        self.state.fn = call.fn
        call.module.trainer = self
        if call.sources.datamodule is not None:
            call.sources.datamodule.trainer = self
        self._run = Run(self, call, self._optimizer_lists)

    def _work(self, call: Call) -> Any:
        """What each rank does."""
        assignments.apply_to_torch(self)
        self._attach(call)
        self._is_called = self._is_running = True
        try:
            with among_running(self), serving_lightnings_objects(self), self.run.running() as loop:
                return loop()
        finally:
            self._is_running = False
            if self.run.loop is not None:
                self.final_record = self.run.loop.state.final
                # Another fit begins at the start of an epoch: the next one, unless this one failed.
                has_ended_epoch = self.state.finished and self.progress.phase != Phase.START
                self.progress.start_epoch(self.progress.epoch + has_ended_epoch)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned rank needs the settings and the counters, and nothing of an earlier run."""
        left_behind = {"_run": None, "_latest_fit": None, "_optimizer_lists": OptimizerLists()}
        return vars(self) | left_behind | {"_is_called": False, "_is_running": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, callbacks=WatchedList(state["callbacks"], self._follow_callbacks))
