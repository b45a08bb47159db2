"""Compiles the Triton kernels for GPUs that are not here, from the arguments that training would launch them with.

It runs as a process of its own, since Triton decides between compiling and interpreting when it is imported.
Usage: python compile_for_gpus.py 80:float32 90:bfloat16. It prints one line of JSON for each kernel.
"""

import json
import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from topk_train.kernels import runtime
from topk_train.kernels.candidates import CandidateRule
from topk_train.kernels.clusters import try_score_clusters
from topk_train.kernels.precision import using_tf32
from topk_train.kernels.products import product_candidates
from topk_train.kernels.rows import RowGradient, descend, try_sum_rows

DIM = 768


def compile_all(architecture, dtype):
    compiled = {}

    def compile_instead(kernel, grid):
        def call(*arguments, **options):
            compiled[kernel.__name__] = kernel.warmup(*arguments, grid=grid, **options)

        return call

    JITFunction.__getitem__ = compile_instead
    pretended_gpu = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
    )
    driver.set_active(pretended_gpu)
    table, ids = torch.zeros(600, DIM, dtype=dtype), torch.arange(600)
    with runtime.using_kernels("triton"), using_tf32(True):
        product_candidates(table[:256], table, None, CandidateRule(64, 5.0, 1.0))
        try_score_clusters(table, torch.Generator())
        try_sum_rows(table, torch.Generator())
        descend(table, torch.ones(600), RowGradient(ids, ids, torch.ones(600), table.float()), 0.1, 0.0)
    return compiled


if __name__ == "__main__":
    for case in sys.argv[1:]:
        architecture, dtype = case.split(":")
        for name, kernel in compile_all(int(architecture), getattr(torch, dtype)).items():
            ptx = kernel.asm["ptx"]
            facts = {
                "kernel": name,
                "architecture": int(architecture),
                "binary_bytes": len(kernel.asm["cubin"]),
                "shared_bytes": kernel.metadata.shared,
                "uses_tensor_cores": "mma." in ptx or "wgmma" in ptx,
                "loads_ahead": "cp.async" in ptx,
            }
            print(json.dumps(facts))
