import os

# Triton reads this when it is imported, and then runs its kernels on the CPU. scripts/check_gpu.py tests a real GPU.
os.environ.setdefault("TRITON_INTERPRET", "1")

# These hold no doctest, and cannot be imported where Triton is missing.
collect_ignore_glob = ["topk_train/kernels/triton_*.py"]
