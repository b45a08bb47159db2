# `-m hydra/launcher=slurm resume=auto`: one Slurm job for each trial, with one task for each device.
defaults:
  - submitit_slurm
  - _self_

nodes: ${trainer.num_nodes}
tasks_per_node: ${trainer.devices}
cpus_per_task: 4 # A GPU needs several to be fed.
timeout_min: 240
signal_delay_s: 300 # So long before the time limit, the trial saves and is requeued,
max_num_timeout: 20 # up to so many times.
setup:
  - export SLURM_KILL_BAD_EXIT=1 # A dead rank ends the trial at once.
  - export SLURM_WAIT=0 # Rank 0 builds the model after the others have ended.
  - export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
  - unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK # They would hide a node's other GPUs from NCCL.
