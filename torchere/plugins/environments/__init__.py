"""How a process learns its place in a job."""

from torchere.plugins.environments.base import ClusterEnvironment
from torchere.plugins.environments.local import LocalEnvironment
from torchere.plugins.environments.mpi import MPIEnvironment
from torchere.plugins.environments.process_group import ProcessGroupEnvironment
from torchere.plugins.environments.slurm import SLURMEnvironment
from torchere.plugins.environments.torchelastic import TorchElasticEnvironment

LightningEnvironment = LocalEnvironment

# The innermost launcher comes first: ours may run inside any other, and torchrun inside a Slurm step.
_BY_PRECEDENCE: tuple[type[ClusterEnvironment], ...] = (
    LocalEnvironment,
    TorchElasticEnvironment,
    MPIEnvironment,
    SLURMEnvironment,
    ProcessGroupEnvironment,
)


def detect_environment() -> ClusterEnvironment:
    """The environment of whatever started this process. If nothing did, torchere starts the ranks."""
    return next((cls for cls in _BY_PRECEDENCE if cls.detect()), LocalEnvironment)()


__all__ = [
    "ClusterEnvironment",
    "LightningEnvironment",
    "LocalEnvironment",
    "MPIEnvironment",
    "ProcessGroupEnvironment",
    "SLURMEnvironment",
    "TorchElasticEnvironment",
    "detect_environment",
]
