"""Noticing a Trainer that would train alone in each process of a job, though nobody asked for that."""

from torchere.errors import ConfigurationError
from torchere.plugins.environments import ClusterEnvironment, LocalEnvironment, detect_environment, ignores_launchers
from torchere.plugins.environments.local import has_been_a_node
from torchere.plugins.environments.unrecognised import HOW_TO_RUN_ALONE, refuse_signs_of_other_processes
from torchere.strategies import TrainingTypePlugin


def refuse(training_type: TrainingTypePlugin, given: ClusterEnvironment | None, num_nodes: int | None) -> None:
    """``given`` is the environment that the user passed, if any."""
    environment = given or training_type.cluster_environment or detect_environment()
    if environment.creates_processes_externally:
        _refuse_one_process_of_several(training_type, environment)
    elif given is None and type(environment) is LocalEnvironment:
        are_explained = (num_nodes or 1) > 1 or LocalEnvironment.detect() or has_been_a_node() or ignores_launchers()
        if not are_explained:
            refuse_signs_of_other_processes()


def _refuse_one_process_of_several(training_type: TrainingTypePlugin, environment: ClusterEnvironment) -> None:
    """An accelerator's own strategy, as XLA's, is chosen whatever the launcher."""
    if training_type.runs_lazy_devices and not training_type.cluster_environment and environment.world_size() > 1:
        raise ConfigurationError(
            f"strategy={training_type.strategy_name!r} is one process on one host, but {type(environment).__name__} "
            f"found {environment.world_size()} processes, and each would train a copy of its own. Start only one. "
            f"{HOW_TO_RUN_ALONE}"
        )
