"""Refusing to train as one of several copies, each of which would take itself for rank 0."""

import os

from torchere.errors import ConfigurationError
from torchere.launcher_variables import RUN_ALONE, counts_several, number
from torchere.plugins.environments.slurm import is_shell_of_allocation

# Variables that differ between the processes of a job, each with those that may count them. A count alone is no sign,
# since a batch script has it too. Nor is the index of a job array, whose tasks are meant to train apart.
_COUNTS_OF_RANK = {
    "RANK": ("WORLD_SIZE",),
    "LOCAL_RANK": ("WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    "NODE_RANK": ("WORLD_SIZE", "NNODES", "NUM_NODES"),
    "PET_NODE_RANK": ("PET_NNODES",),
    "SLURM_PROCID": ("SLURM_NTASKS",),
    "JSM_NAMESPACE_RANK": ("JSM_NAMESPACE_SIZE",),
    "OMPI_COMM_WORLD_RANK": ("OMPI_COMM_WORLD_SIZE",),
    "MV2_COMM_WORLD_RANK": ("MV2_COMM_WORLD_SIZE",),
    "PMI_RANK": ("PMI_SIZE",),
    "PMI_ID": ("PMI_SIZE", "MPI_LOCALNRANKS"),
    "PMIX_RANK": (),
    "PALS_RANKID": ("PALS_LOCAL_SIZE",),
    "ALPS_APP_PE": (),
    "FLUX_TASK_RANK": ("FLUX_JOB_SIZE",),
    "HOROVOD_RANK": ("HOROVOD_SIZE",),
    "AWS_BATCH_JOB_NODE_INDEX": ("AWS_BATCH_JOB_NUM_NODES",),
}

HOW_TO_RUN_ALONE = f"If this process is meant to train on its own, set {RUN_ALONE}=1."


def refuse_signs_of_other_processes() -> None:
    """For a process that no environment has recognised as a rank."""
    if not (names := _signs()):
        return
    found = ", ".join(f"{name}={os.environ[name]}" for name in names)
    raise ConfigurationError(
        f"This process seems to be one of several ({found}), but torchere does not recognise their launcher, so each "
        f"would train a copy of its own. To train as one job, {_how_to_join(names)}. {HOW_TO_RUN_ALONE}"
    )


def _signs() -> list[str]:
    names = [name for rank, counts in _COUNTS_OF_RANK.items() for name in _signs_of(rank, counts)]
    if (number("LSF_PM_TASKID") or 0) > 1:  # LSF's blaunch counts from 1.
        names.append("LSF_PM_TASKID")
    most_pods = os.environ.get("PET_NNODES", "").rpartition(":")[2]  # An elastic PyTorchJob has "2:4", and no rank.
    if most_pods.isdecimal() and int(most_pods) > 1 and "PET_RDZV_ENDPOINT" in os.environ:
        names.append("PET_NNODES")
    return list(dict.fromkeys(names))


def _signs_of(rank_name: str, count_names: tuple[str, ...]) -> list[str]:
    rank = number(rank_name)
    if rank is None or (rank == 0 and is_shell_of_allocation()):
        return []
    if several := [name for name in count_names if counts_several(name)]:
        return [rank_name, *several]
    if rank == 0 or (number("WORLD_SIZE") == 1 and "WORLD_SIZE" in count_names):
        return []
    # Scripts use the bare word for other things too, such as the rank of a matrix.
    return [rank_name] if rank_name != "RANK" or "MASTER_ADDR" in os.environ else []


def _how_to_join(signs: list[str]) -> str:
    if "PET_NNODES" in signs:
        return "make the pod's command `torchrun train.py`"
    if "NODE_RANK" in signs and "LOCAL_RANK" not in signs:
        return "pass num_nodes to the Trainer, and set MASTER_ADDR and MASTER_PORT"
    needed = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    missing = [name for name in needed if name not in os.environ] or needed
    return (
        f"start them with torchrun, srun or mpirun, or set {', '.join(missing)} in each, or pass a "
        "ClusterEnvironment in plugins="
    )
