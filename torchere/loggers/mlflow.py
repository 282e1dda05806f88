"""Metrics and checkpoints in a run of MLflow."""

import os
import re
import time
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import yaml

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.errors import ConfigurationError, warn
from torchere.loggers.artifacts import ModelFile
from torchere.loggers.hosted import HostedLogger
from torchere.loggers.values import Params, as_dict, flattened
from torchere.plugins.io.base import Location

_STATUSES = {"success": "FINISHED", "finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_REFUSED_IN_NAMES = re.compile(r"[^\w/. -]")
_MOST_UNCONFIRMED = 1000
"""How many calls may be on their way under ``synchronous=False``, before the logger waits for them."""


class MLFlowLogger(HostedLogger):
    """``experiment`` is an ``MlflowClient``. ``name`` is the experiment's id, and ``version`` the run's.

    The store is ``tracking_uri``, or else ``MLFLOW_TRACKING_URI``, or else the folder ``save_dir``. ``log_model=True``
    uploads the checkpoints that are left at the end, and ``"all"`` each as it is written.
    """

    _ID_ARGUMENT = "run_id"
    tags: dict[str, Any] | None = checked(check.instance, kind=Mapping, wanted="a dict", optional=True)

    def __init__(
        self,
        experiment_name: str = "lightning_logs",
        run_name: str | None = None,
        tracking_uri: str | None = None,
        tags: dict[str, Any] | None = None,
        save_dir: Location | None = "./mlruns",
        log_model: Literal["all"] | bool = False,
        prefix: str = "",
        artifact_location: str | None = None,
        run_id: str | None = None,
        synchronous: bool | None = None,
    ) -> None:
        super().__init__("mlflow", check.text(self, "run_id", run_id, optional=True), log_model, prefix)
        folder = check.path(self, "save_dir", save_dir, optional=True) or "./mlruns"
        uri = check.path(self, "tracking_uri", tracking_uri, optional=True) or os.environ.get("MLFLOW_TRACKING_URI")
        self._tracking_uri: str = os.fspath(uri or f"file:{folder}")
        self.save_dir = _folder_of(self._tracking_uri)
        self.tags = tags
        self._experiment_name: str = check.text(self, "experiment_name", experiment_name)
        self._run_name: str | None = check.text(self, "run_name", run_name, optional=True)
        location = check.path(self, "artifact_location", artifact_location, optional=True)
        self._artifact_location = location and os.fspath(location)
        self._synchronous: bool | None = check.flag(self, "synchronous", synchronous, optional=True)
        self._experiment_id: str | None = None
        self._unconfirmed: list[Any] = []
        self._keys: dict[str, str] = {}

    @cached_property
    def _mlflow_client(self) -> Any:
        from mlflow.tracking import MlflowClient

        return MlflowClient(self._tracking_uri)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__() | {"_unconfirmed": []}
        state.pop("_mlflow_client", None)
        return state

    @property
    def run_id(self) -> str | None:
        """Asking for it starts the run."""
        _ = self.experiment
        return self._run_id

    @property
    def experiment_id(self) -> str | None:
        """Asking for it makes the experiment if there is none, but starts no run."""
        if self._experiment_id is None and self.writes:
            self._experiment_id = self._find_experiment()
        return self._experiment_id

    @property
    def name(self) -> str | None:
        return self.experiment_id

    @property
    def version(self) -> str | None:
        """As ``run_id``, but None while a fit has yet to load the checkpoint that may name the run."""
        return self._run_id or (None if self._awaits_checkpoint else self.run_id)

    # The run

    def _find_experiment(self) -> str:
        from mlflow.exceptions import MlflowException

        client, name = self._mlflow_client, self._experiment_name
        if self._run_id is not None:
            return str(client.get_run(self._run_id).info.experiment_id)
        if (found := client.get_experiment_by_name(name)) is None:
            try:
                return str(client.create_experiment(name, artifact_location=self._artifact_location))
            except MlflowException:  # Another job may have been quicker.
                if (found := client.get_experiment_by_name(name)) is None:
                    raise
        if found.lifecycle_stage == "deleted":
            raise ConfigurationError(
                f"MLflow's experiment {name!r} is deleted, and still holds its name. Give another experiment_name, or "
                f"run mlflow experiments restore --experiment-id {found.experiment_id}."
            )
        return str(found.experiment_id)

    def _connect(self) -> Any:
        from mlflow.tracking.context.registry import resolve_tags
        from mlflow.utils.mlflow_tags import MLFLOW_RUN_NAME

        experiment_id = self.experiment_id
        if self._run_id is None:
            tags = {**(self.tags or {}), **({MLFLOW_RUN_NAME: self._run_name} if self._run_name else {})}
            tags = {key: str(value) for key, value in resolve_tags(tags).items()}
            self._run_id = self._mlflow_client.create_run(experiment_id, tags=tags).info.run_id
        return self._mlflow_client

    def _start(self) -> None:
        super()._start()
        self.experiment.update_run(self._run_id, status="RUNNING")  # An earlier call or job may have ended it.

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state and state | {"experiment_id": self._experiment_id, "experiment_name": self._experiment_name}

    def _take(self, state: dict[str, Any]) -> None:
        super()._take(state)
        self._experiment_id = state.get("experiment_id")

    def _can_continue(self, state: dict[str, Any]) -> bool:
        if state.get("experiment_name") != self._experiment_name:
            return False
        if not self.writes or self._run_id is not None or self._has_run(state["run_id"]):
            return True
        warn(f"The checkpoint's run {state['run_id']} is deleted, or in another MLflow store, so a new run begins.")
        return False

    def _has_run(self, run_id: str) -> bool:
        from mlflow.exceptions import MlflowException

        try:
            return bool(self._mlflow_client.get_run(run_id).info.lifecycle_stage == "active")
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def finalize(self, status: str = "success") -> None:
        if status == "success":
            self.save()
        if not self.writes or self._experiment is None:
            return
        ended_as = "FAILED"
        try:
            self._confirm()
            self._upload_kept_checkpoints()
            ended_as = _STATUSES.get(status, status)
        finally:
            self.experiment.set_terminated(self._run_id, ended_as)

    # Logging

    def log_hyperparams(self, params: Params = None) -> None:
        if self.writes:
            texts = {self._key(name): str(value) for name, value in flattened(as_dict(params))}
            self._once_started(partial(self._log_params, texts))

    def _log_params(self, params: dict[str, str]) -> None:
        """MLflow refuses a second value for a parameter, which must not end a resumed run."""
        from mlflow.entities import Param
        from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH

        self._confirm()
        params = {key: value[:MAX_PARAM_VAL_LENGTH] for key, value in params.items()}
        known = self.experiment.get_run(self.run_id).data.params
        if changed := [f"{key}={known[key]}, not {new}" for key, new in params.items() if known.get(key, new) != new]:
            warn(f"MLflow keeps a parameter's first value, so run {self._run_id} shows {'; '.join(changed)}.")
        self._send(params=[Param(key, value) for key, value in params.items() if key not in known])

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if not self.writes:
            return
        from mlflow.entities import Metric

        now, entries = int(time.time() * 1000), []
        for name, value in metrics.items():
            if isinstance(value, str):
                warn(f"MLflow's metrics are numbers, so {name!r} is left out. Use logger.experiment.log_text.")
            else:
                entries.append(Metric(self._key(self.prefixed(name)), float(value), now, step or 0))
        self._send(metrics=entries)

    def _key(self, name: str) -> str:
        if name not in self._keys:
            self._keys[name] = _REFUSED_IN_NAMES.sub("", name)
            if self._keys[name] != name:
                warn(f"{name!r} is {self._keys[name]!r} in MLflow, which takes letters, digits, spaces and _ / . -")
        return self._keys[name]

    def _send(self, **entries: list[Any]) -> None:
        receipt = self.experiment.log_batch(self.run_id, **entries, synchronous=self._synchronous)
        if receipt is not None:
            self._unconfirmed.append(receipt)
        if len(self._unconfirmed) >= _MOST_UNCONFIRMED:
            self._confirm()

    def _confirm(self) -> None:
        """Wait for what was sent in the background, and raise if it failed."""
        while self._unconfirmed:
            self._unconfirmed.pop().wait()

    def _upload(self, file: ModelFile) -> None:
        client, folder = self.experiment, Path(file.path).stem
        client.log_artifact(self._run_id, file.path, folder)
        for shards in file.shard_folders:
            client.log_artifacts(self._run_id, shards, f"{folder}/{os.path.basename(shards)}")
        client.log_text(self._run_id, yaml.safe_dump(file.metadata("Checkpoint")), f"{folder}/metadata.yaml")
        client.log_text(self._run_id, str(file.aliases), f"{folder}/aliases.txt")


def _folder_of(uri: str) -> str | None:
    """The folder of a ``file:`` store. None for a database or a server."""
    if uri.startswith("file://"):
        from mlflow.utils.file_utils import local_file_uri_to_path

        return str(local_file_uri_to_path(uri))
    return uri.removeprefix("file:") if uri.startswith("file:") else None
