# `-m hydra/launcher=slurm resume=auto`: one Slurm job for each trial, with one task for each device.
defaults:
  - submitit_slurm
  - _self_

nodes: ${trainer.num_nodes}
tasks_per_node: ${trainer.devices}
cpus_per_task: 1
timeout_min: 240
signal_delay_s: 300 # So long before the time limit, the trial saves and is requeued,
max_num_timeout: 20 # up to so many times.
setup:
  - export SLURM_KILL_BAD_EXIT=1 # A dead rank ends the trial at once.
