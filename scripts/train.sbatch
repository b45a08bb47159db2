#!/bin/bash
# Trains with one task for each device, and requeues itself until the run is complete:
#
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 scripts/train.sbatch experiment=lk_wordnet
#
# Options before the script's name replace those below, and those after it are the trainer's. Submit it with the
# project's Python on PATH, or in $PYTHON. The run's folder is outputs/slurm-JOB_ID.
#
#SBATCH --job-name=topk_train
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

cpus=${SLURM_CPUS_PER_TASK:-1}
export OMP_NUM_THREADS=$cpus
# --gpus-per-task would show each task its own GPU alone, and NCCL could not reach the node's others.
# Without these, each sees the job's GPUs on its node. --gpu-bind=none could also show it those of other jobs.
unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK

# The warning comes to this script, since the exit code of srun does not tell it from a scancel. srun passes it on.
is_warned=false
trap 'is_warned=true; kill -USR1 "$step"' USR1
# After a pre-emption, Slurm requeues the job by itself. Stay until the trainer has saved.
trap 'is_warned=false' TERM

# Rank 0 builds the model after the others have ended, and without --wait=0 a site's WaitTime would kill it.
srun --kill-on-bad-exit --wait=0 --cpus-per-task="$cpus" "${PYTHON:-python}" -m topk_train \
    trainer.num_nodes="$SLURM_JOB_NUM_NODES" trainer.devices="$SLURM_NTASKS_PER_NODE" resume=auto "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do
    wait "$step" # Each trap interrupts this.
done
wait "$step"
status=$?

if $is_warned && ((status != 0)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
