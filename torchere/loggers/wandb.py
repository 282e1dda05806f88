"""Metrics, media and checkpoints in a run of Weights & Biases."""

import inspect
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, Literal

from torch import nn

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.errors import ConfigurationError, warn
from torchere.loggers.artifacts import ModelFile
from torchere.loggers.hosted import HostedLogger
from torchere.loggers.values import Params, as_dict, readable
from torchere.plugins.io.base import Location
from torchere.rank_zero import rank_zero_only

_STEP = "trainer/global_step"
_CHOOSING_A_RUN = ("resume_from", "fork_from")
"""With one of these options of ``wandb.init``, the user has said which run it is."""


class _NotAList(ConfigurationError, TypeError):
    """Programs for Lightning catch a TypeError."""


class WandbLogger(HostedLogger):
    """``experiment`` is wandb's ``Run``, and the other keywords go to ``wandb.init``.

    ``name`` is the run's, but the property ``name`` is the project. ``version`` and ``id`` mean the same, as do
    ``save_dir`` and ``dir``. ``log_model=True`` uploads the checkpoints that are left at the end, and ``"all"`` each
    as it is written. The run stays open after ``fit``, until ``wandb.finish()`` or the end of the program.
    """

    _ID_ARGUMENT = "id"
    add_file_policy: str = checked(check.choice, allowed=("mutable", "immutable"))

    def __init__(
        self,
        name: str | None = None,
        save_dir: Location | None = ".",
        version: str | None = None,
        offline: bool = False,
        dir: Location | None = None,
        id: str | None = None,
        anonymous: bool | None = None,
        project: str | None = None,
        log_model: Literal["all"] | bool = False,
        experiment: Any = None,
        prefix: str = "",
        checkpoint_name: str | None = None,
        add_file_policy: Literal["mutable", "immutable"] = "mutable",
        **kwargs: Any,
    ) -> None:
        ids = [self._checked_id("version", version), self._checked_id("id", id), os.environ.get("WANDB_RUN_ID")]
        super().__init__("wandb", next(filter(None, ids), None), log_model, prefix)
        save_dir = check.path(self, "save_dir", save_dir, optional=True)
        if check.path(self, "dir", dir, optional=True) and save_dir in (None, "."):
            save_dir = dir
        self.save_dir = None if save_dir is None else os.fspath(save_dir)
        self.add_file_policy = add_file_policy
        self._checkpoint_name: str | None = check.text(self, "checkpoint_name", checkpoint_name, optional=True)
        project = check.text(self, "project", project, optional=True) or os.environ.get("WANDB_PROJECT")
        self._wandb_init: dict[str, Any] = {
            "name": check.text(self, "name", name, optional=True),
            "project": project or "lightning_logs",
            "resume": None if any(map(kwargs.get, _CHOOSING_A_RUN)) else "allow",
            **({"anonymous": "allow"} if check.flag(self, "anonymous", anonymous) else {}),
            **({"mode": "offline"} if check.flag(self, "offline", offline) else {}),
            **self._checked_options(kwargs),
        }
        self._made_in = os.getpid()
        self._run_is_held_by: int | None = None
        """The process that started the run, until the logger finishes it."""
        if experiment is not None:
            if not callable(getattr(experiment, "log", None)):
                check.reject(self, "experiment", experiment, "give the run that wandb.init returned.")
            self._experiment, self._run_id, self._run_is_held_by = experiment, experiment.id, os.getpid()
        self._has_given_id |= experiment is not None

    def _checked_id(self, name: str, value: Any) -> str | None:
        return None if check.instance(self, name, value, (str, int), "a string", optional=True) is None else str(value)

    def _checked_options(self, options: dict[str, Any]) -> dict[str, Any]:
        import wandb

        known = inspect.signature(wandb.init).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
        for key in () if takes_any else options.keys() - known.keys():
            check.reject(self, key, options[key], f"there is no such argument. wandb.init takes {', '.join(known)}.")
        return options

    @property
    def name(self) -> str:
        return str(self._wandb_init["project"])

    @property
    def version(self) -> str | None:
        """The run's id. None until the run has started, unless it was given."""
        return self._run_id

    # The run

    def _connect(self) -> Any:
        import wandb

        run = self._run_in_progress() or self._run_of_parent()
        if run is None:
            run = wandb.init(**self._init_options())
            self._run_is_held_by = os.getpid()
            if self._wandb_init.get("sync_tensorboard"):
                run.define_metric("*", step_metric="global_step")
            else:
                run.define_metric(_STEP)
                run.define_metric("*", step_metric=_STEP, step_sync=True)
        self._run_id = run.id
        return run

    def _init_options(self) -> dict[str, Any]:
        options = {"dir": self.save_dir, "id": self._run_id} | self._wandb_init
        if self._run_id is not None and not self._has_given_id:  # A run that exists must not be rewound or forked.
            options |= {name: None for name in _CHOOSING_A_RUN if name in options} | {"resume": "allow"}
        return options

    def _run_in_progress(self) -> Any:
        import wandb

        if wandb.run is None or self._wandb_init.get("reinit") in (True, "finish_previous", "create_new"):
            return None
        if wandb.run.id != self._run_id:
            warn(
                f"WandbLogger writes to run {wandb.run.id}, which is in progress. For a run of its own, call "
                "wandb.finish() first. To silence this, pass experiment=wandb.run."
            )
        self._run_is_held_by = self._run_is_held_by or self._made_in
        return wandb.run

    def _run_of_parent(self) -> Any:
        """In a spawned rank, the run that the spawning process has open."""
        wandb: Any = import_module("wandb")  # Its stub file leaves out these two names.
        if self._run_is_held_by not in (None, os.getpid()):
            with suppress(wandb.UsageError):  # It has been finished since, and is opened anew.
                return wandb.attach(self._run_id)
        return None

    def __getstate__(self) -> dict[str, Any]:
        import wandb

        if self._experiment is None and wandb.run is not None:  # A spawned rank would not see it.
            self._start()
        return super().__getstate__()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state and state | {"project": self.name, "entity": self._wandb_init.get("entity")}

    def _can_continue(self, state: dict[str, Any]) -> bool:
        options = self._wandb_init
        if self._awaits_checkpoint and options["resume"] in ("never", False, None):
            return False
        return (state.get("project"), state.get("entity")) == (self.name, options.get("entity"))

    def finalize(self, status: str) -> None:
        if not self.writes:
            return
        try:
            if status == "success":
                self.save()
                self._upload_kept_checkpoints()
        finally:
            if self._experiment is not None and os.getpid() != self._made_in:
                self._leave_run(status)

    def _leave_run(self, status: str) -> None:
        """A spawned or forked rank ends without Python's exit handlers, in which wandb would send the rest."""
        if self._run_is_held_by == os.getpid():
            self._experiment.finish(exit_code=int(status != "success"))
            self._experiment = self._run_is_held_by = None
        else:
            self._experiment.status()  # The answer comes once all earlier messages have arrived.

    # Logging

    def watch(
        self, model: nn.Module, log: str | None = "gradients", log_freq: int = 100, log_graph: bool = True
    ) -> None:
        """Log histograms of the model's ``"gradients"``, its ``"parameters"`` or ``"all"``."""
        check.choice(None, "log", log, ("gradients", "parameters", "all", None))
        self._once_started(partial(self._watch, model, log=log, log_freq=log_freq, log_graph=log_graph))

    def _watch(self, model: nn.Module, **options: Any) -> None:
        self.experiment.watch(model, **options)

    def log_hyperparams(self, params: Params = None) -> None:
        named = {key: getattr(v, "__name__", v) if callable(v) else v for key, v in as_dict(params).items()}
        self._once_started(partial(self._update_config, readable(named)))

    def _update_config(self, params: dict[str, Any]) -> None:
        self.experiment.config.update(params, allow_val_change=True)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        row = {self.prefixed(name): value for name, value in metrics.items()}
        has_step = step is not None and not self._wandb_init.get("sync_tensorboard")
        self.experiment.log(row | {_STEP: step} if has_step else row)

    def log_table(
        self,
        key: str,
        columns: list[str] | None = None,
        data: list[list[Any]] | None = None,
        dataframe: Any = None,
        step: int | None = None,
    ) -> None:
        import wandb

        if self.writes:
            self.log_metrics({key: wandb.Table(columns=columns, data=data, dataframe=dataframe)}, step)

    log_text = log_table

    def log_image(self, key: str, images: list[Any], step: int | None = None, **kwargs: Any) -> None:
        """Each keyword, such as ``caption``, is a list with one value for each ``wandb.Image``."""
        self._log_media("Image", key, images, step, kwargs)

    def log_audio(self, key: str, audios: list[Any], step: int | None = None, **kwargs: Any) -> None:
        """Each keyword, such as ``sample_rate``, is a list with one value for each ``wandb.Audio``."""
        self._log_media("Audio", key, audios, step, kwargs)

    def log_video(self, key: str, videos: list[Any], step: int | None = None, **kwargs: Any) -> None:
        """Each keyword, such as ``fps``, is a list with one value for each ``wandb.Video``."""
        self._log_media("Video", key, videos, step, kwargs)

    def _log_media(self, kind: str, key: str, items: Sequence[Any], step: int | None, options: dict[str, Any]) -> None:
        import wandb

        if not self.writes:
            return
        method = f"log_{kind.lower()}"
        if not isinstance(items, (list, tuple)):
            raise _NotAList(f"{method} takes a list, and {key!r} is a {type(items).__name__}. Put it in a list.")
        for name, values in options.items():
            if isinstance(values, str) or not hasattr(values, "__len__") or len(values) != len(items):
                raise ConfigurationError(
                    f"{method}({name}={values!r}): give a list of {len(items)}, one for each item."
                )
        make = getattr(wandb, kind)
        media = [make(item, **{name: options[name][index] for name in options}) for index, item in enumerate(items)]
        self.log_metrics({key: media}, step)

    # Artifacts

    def use_artifact(self, artifact: str, artifact_type: str | None = None) -> Any:
        """Note that this run has the artifact as an input, and return it."""
        return self.experiment.use_artifact(artifact, type=artifact_type)

    @staticmethod
    @rank_zero_only
    def download_artifact(
        artifact: str,
        save_dir: Location | None = None,
        artifact_type: str | None = None,
        use_artifact: bool | None = True,
    ) -> str:
        """Returns the folder, on rank 0. With ``use_artifact`` it becomes an input of the run in progress, if any."""
        import wandb

        fetch = wandb.run.use_artifact if use_artifact and wandb.run is not None else wandb.Api().artifact
        return str(fetch(artifact, type=artifact_type).download(root=save_dir and os.fspath(save_dir)))

    def _upload(self, file: ModelFile) -> None:
        import wandb

        run, policy = self.experiment, "mutable" if file.is_temporary else self.add_file_policy
        name = self._checkpoint_name or f"model-{run.id}"
        artifact = wandb.Artifact(name, "model", metadata=file.metadata(type(file.callback).__name__))
        artifact.add_file(file.path, name="model.ckpt", policy=policy)
        for folder in file.shard_folders:
            artifact.add_dir(folder, name=os.path.basename(folder), policy=policy)
        run.log_artifact(artifact, aliases=file.aliases)
