#!/bin/bash
# Trains across any number of time limits and pre-emptions. From the project folder:
#
#   sbatch scripts/slurm.sbatch data.root=photos
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 scripts/slurm.sbatch data.root=photos
#
# Options before the script's name override those below. A task is a rank: ask for one a GPU.
#SBATCH --job-name=onward
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Time enough for a validation, a step and a save. Slurm may send it up to a minute earlier.
#SBATCH --signal=USR1@120

set -u
SAVED_AT_TIME_LIMIT=$((128 + $(kill -l USR1)))

# A requeued job keeps its id, so every launch finds the same run. A typed run_dir wins.
settings=(ckpt_path=last "$@")
[[ " $*" == *" run_dir="* ]] || settings+=("run_dir=runs/slurm-$SLURM_JOB_ID")

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 \
    "${PYTHON:-.venv/bin/python}" -m onward train "${settings[@]}"
status=$?

if ((status == SAVED_AT_TIME_LIMIT)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
