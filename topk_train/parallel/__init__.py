"""Training on several processes ("ranks"): starting and joining a job, and the collectives that a step uses."""
