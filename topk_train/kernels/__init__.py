"""The inner loops of training and parsing: numba kernels for the CPU, each with a plain version for GPUs and tests."""
