"""What bfloat16 tables and TF32 cost in recall on validation rows, and the memory of a bfloat16 head. All on the CPU.

    python scripts/bench_table_types.py recall DATA_FOLDER
    python scripts/bench_table_types.py memory

A CPU has no TF32, so it is imitated: the operands of every matrix product are cut to 10 bits. Cutting, which Triton's
products do, is worse than the rounding of cuBLAS.
"""

import argparse
import logging
import re
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import scipy.sparse
import torch
from benchmark_sets import files_of
from pytorch_lightning import Callback
from torch import Tensor
from torch.overrides import TorchFunctionMode

from topk_train import TrainConfig, fit, from_arrays
from topk_train.kernels import runtime
from topk_train.training.sources import load_dataset

TORCH_PRODUCTS = ("mm", "bmm", "matmul", "__matmul__")
KERNEL_PRODUCTS = ("multiply", "score_clusters")


def _with_cut_operands(arguments: tuple[Any, ...]) -> list[Any]:
    def cut(operand: Tensor) -> Tensor:
        is_float32 = operand.dtype == torch.float32
        return (operand.detach().view(torch.int32) & -(2**13)).view(torch.float32) if is_float32 else operand

    return [cut(arguments[0]), cut(arguments[1]), *arguments[2:]]


class _CutProducts(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = getattr(func, "__name__", "") in TORCH_PRODUCTS
        return func(*(_with_cut_operands(args) if is_product else args), **(kwargs or {}))


@contextmanager
def imitated_tf32() -> Iterator[None]:
    run = runtime.run

    def run_cut(module: str, kernel: str, *arguments: Any) -> Any:
        return run(module, kernel, *(_with_cut_operands(arguments) if kernel in KERNEL_PRODUCTS else arguments))

    with _CutProducts(), patch.object(runtime, "run", run_cut):
        yield


def recall(options: argparse.Namespace) -> None:
    print(
        "| set | validation rows | R@5 in float32, % | change with bfloat16 | change with TF32 |\n" + "|---" * 5 + "|"
    )
    for name in options.sets:
        files = {f"data.{key}": path for key, path in files_of(options.data, name).items() if key != "test"}
        common = {"data": "files", **files, "rerank": "none", "trainer.enable_progress_bar": False}
        common |= {"data.val_fraction": 0.2, "data.val_max_rows": 20_000}  # A change of 0.3 points needs many rows.
        dataset = load_dataset(TrainConfig.from_options(common), None)
        found: dict[str, list[float]] = {"float32": [], "bfloat16": [], "TF32": []}
        for seed in range(options.seeds):
            for kind, recalls in found.items():
                dtype = "bfloat16" if kind == "bfloat16" else "float32"
                config = TrainConfig.from_options(common | {"seed": seed, "trainer.table_dtype": dtype})
                with imitated_tf32() if kind == "TF32" else nullcontext():
                    recalls.append(100 * fit(config, dataset, build_model=False).metrics["val/r@5"])
        plain = found.pop("float32")
        changes = [np.subtract(recalls, plain) for recalls in found.values()]
        cells = [f"{change.mean():+.2f} ({change.min():+.2f} to {change.max():+.2f})" for change in changes]
        print(f"| {name} | {len(dataset.val):,} | {statistics.mean(plain):.2f} | {' | '.join(cells)} |", flush=True)


def _resident_gib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20


class HeadSize(Callback):
    """Counts the bytes of the label vectors and of their optimiser's state, as they are after training."""

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        table = pl_module.head.table
        self.bytes = sum(tensor.nbytes for tensor in (table.weight, *pl_module.optimizer.table_state[table].values()))


def memory(options: argparse.Namespace) -> None:
    """Run `fit` through the start of the label vectors, two steps and a validation, on a few rows."""
    rows = 64
    truth = (np.ones(rows), (np.arange(rows), np.arange(rows) * (options.labels // rows)))
    labels = scipy.sparse.csr_matrix(truth, (rows, options.labels))
    inputs = scipy.sparse.random(rows, 100, 0.1, "csr", random_state=0)
    dataset = from_arrays(inputs, labels, validation=(inputs[:8], labels[:8]))
    settings = {"model.dim": options.dim, "head": options.head, "data.batch_size": 32, "trainer.max_epochs": 1}
    settings |= {"trainer.table_dtype": "bfloat16", "rerank": "none", "trainer.enable_progress_bar": False}
    before, size = _resident_gib("VmRSS"), HeadSize()
    fit(TrainConfig.from_options(settings), dataset, callbacks=[size], build_model=False)
    print(f"{dataset.num_labels:,} labels of dimension {options.dim}, head={options.head}:")
    print(f"The vectors and Adagrad's state take {size.bytes / 2**30:.2f} GiB.")
    print(f"The peak of the whole process was {_resident_gib('VmHWM'):.2f} GiB, from {before:.2f} before `fit`.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    of_recall, of_memory = commands.add_parser("recall"), commands.add_parser("memory")
    of_recall.add_argument("data", type=Path, help="the folder of the benchmark sets")
    of_recall.add_argument("--sets", nargs="+", default=["cooking", "wordnet-hypernym"])
    of_recall.add_argument("--seeds", type=int, default=1)
    of_recall.set_defaults(run=recall)
    of_memory.add_argument("--labels", type=int, default=3_000_000)
    of_memory.add_argument("--dim", type=int, default=768)
    of_memory.add_argument("--head", default="shortlist")
    of_memory.set_defaults(run=memory)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    options.run(options)


if __name__ == "__main__":
    main()
