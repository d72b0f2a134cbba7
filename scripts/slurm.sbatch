#!/bin/bash
# Trains across any number of time limits and pre-emptions. From the project folder:
#
#   sbatch scripts/slurm.sbatch data.root=photos
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 scripts/slurm.sbatch data.root=photos
#
# Options before the script's name override those below. A task is a rank: give
# --ntasks-per-node and --gpus-per-node the same number.
#SBATCH --job-name=onward
#SBATCH --nodes=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Time enough for a validation, a step and a save. Slurm may send it up to a minute earlier.
#SBATCH --signal=B:USR1@120

set -u

# A requeued job keeps its id, so every launch finds the same run. A typed run_dir wins.
settings=(ckpt_path=last "$@")
[[ " $*" == *" run_dir="* ]] || settings+=("run_dir=runs/slurm-$SLURM_JOB_ID")

# Asking for GPUs by the task would hide each rank's GPU from the others, and NCCL needs to see them.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 \
    ${SLURM_GPUS_PER_TASK:+--gpu-bind=none} \
    "${PYTHON:-.venv/bin/python}" -m onward train "${settings[@]}" &
ranks=$!

# srun's status cannot tell a time limit from a failure, so the signal comes by way of this script.
time_is_up=false
trap 'time_is_up=true; kill -USR1 "$ranks"' USR1
wait "$ranks"
status=$?

if $time_is_up; then
    wait "$ranks" || scontrol requeue "$SLURM_JOB_ID" # the signal cut the first wait short
    exit
fi
exit "$status"
