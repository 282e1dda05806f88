#!/bin/bash
# A job that survives its time limit and pre-emption. From the folder that holds examples/:
#
#     sbatch examples/slurm_job.sh --epochs 500
#
# A minute before the limit Slurm sends SIGUSR1, on which the ranks save and the job is requeued.
# The same command then finds that checkpoint, because of --resume. In a job array, give each task its own folder.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=01:00:00
#SBATCH --signal=USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append

srun "${PYTHON:-python}" examples/digits.py --resume "$@"
