"""How a process learns its place in a job."""

from torch.utils.data import get_worker_info

from torchere.launcher_variables import is_told_to_run_alone
from torchere.plugins.environments.base import ClusterEnvironment
from torchere.plugins.environments.kubeflow import KubeflowEnvironment
from torchere.plugins.environments.local import LocalEnvironment
from torchere.plugins.environments.lsf import LSFEnvironment
from torchere.plugins.environments.mpi import MPIEnvironment
from torchere.plugins.environments.process_group import ProcessGroupEnvironment
from torchere.plugins.environments.slurm import SLURMEnvironment
from torchere.plugins.environments.torchelastic import TorchElasticEnvironment

LightningEnvironment = LocalEnvironment

# The innermost launcher comes first: ours may run inside any other, and torchrun inside a Slurm step.
# jsrun also sets Open MPI's variables, and under any launcher a script may set Kubeflow's.
_BY_PRECEDENCE: tuple[type[ClusterEnvironment], ...] = (
    LocalEnvironment,
    TorchElasticEnvironment,
    LSFEnvironment,
    MPIEnvironment,
    SLURMEnvironment,
    KubeflowEnvironment,
    ProcessGroupEnvironment,
)


def ignores_launchers() -> bool:
    """Whether a launcher's variables were only inherited: the user says so, or this is a loader's worker."""
    return is_told_to_run_alone() or get_worker_info() is not None


def detect_environment() -> ClusterEnvironment:
    """The environment of whatever started this process. If nothing did, torchere starts the ranks."""
    candidates = (LocalEnvironment, ProcessGroupEnvironment) if ignores_launchers() else _BY_PRECEDENCE
    return next((cls for cls in candidates if cls.detect()), LocalEnvironment)()


__all__ = [
    "ClusterEnvironment",
    "KubeflowEnvironment",
    "LSFEnvironment",
    "LightningEnvironment",
    "LocalEnvironment",
    "MPIEnvironment",
    "ProcessGroupEnvironment",
    "SLURMEnvironment",
    "TorchElasticEnvironment",
    "detect_environment",
]
