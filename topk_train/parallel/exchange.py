"""Moves embeddings and gradients between ranks."""

import inspect
import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from topk_train.kernels.rows import RowGradient
from topk_train.parallel.ranks import Ranks
from topk_train.parallel.tally import Tally


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, ranks: Ranks, total: int) -> Tensor:
        ctx.ranks, ctx.own = ranks, ranks.share(total)
        return torch.cat(ranks.gather_uneven(rows, [len(ranks.share(total, rank)) for rank in range(ranks.size)]))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return ctx.ranks.sum(upstream.clone())[ctx.own.start : ctx.own.stop], None, None


def gather_rows(rows: Tensor, ranks: Ranks, total: int) -> Tensor:
    """Collect a batch's rows from all ranks, differentiably. The backward pass sums the ranks' gradients.

    Args:
        rows: This rank's part of the batch, `ranks.share(total)`, with shape (own rows, dim).
        ranks: The processes that split the batch.
        total: The number of rows in the whole batch.

    Returns:
        Shape (total, dim).
    """
    return rows if ranks.size == 1 else _GatherRows.apply(rows, ranks, total)


def sum_gradients(parameters: Sequence[Tensor], ranks: Ranks) -> None:
    """Sum each parameter's `grad` over the ranks, in one all-reduce. One that no rank used keeps `grad=None`."""
    if ranks.size == 1 or not parameters:
        return
    gradients = [torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters]
    is_used = gradients[0].new_tensor([parameter.grad is not None for parameter in parameters])
    flat = ranks.sum(torch.cat([*(gradient.reshape(-1) for gradient in gradients), is_used]))
    *sums, use_counts = flat.split([*(parameter.numel() for parameter in parameters), len(parameters)])
    for parameter, gradient, total, count in zip(parameters, gradients, sums, use_counts.tolist(), strict=True):
        parameter.grad = gradient.copy_(total.view(parameter.shape)) if count else None


class _QuietDDP(DistributedDataParallel):
    """Hides the first forward pass's advice to turn `find_unused_parameters` off, which users cannot follow."""

    has_run = False

    def forward(self, *inputs: Any, **options: Any) -> Any:
        forward, outputs = super().forward, []
        if self.has_run or not self.require_backward_grad_sync:
            return forward(*inputs, **options)

        def run(value: float) -> float:
            outputs.append(forward(*inputs, **options))
            return value

        # DDP's C++ code prints its warnings, unless it runs inside a tensor's method. That makes them Python's.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "find_unused_parameters=True was specified")
            torch.zeros(1).apply_(run)
        self.has_run = True
        return outputs[0]


def summing_ddp(model: nn.Module, ranks: Ranks) -> DistributedDataParallel:
    """Wrap `model` in torch's DDP, which then sums its dense gradients over the ranks during the backward pass.

    The ranks must hold the same weights already. Buffers stay each rank's own.
    """
    # Looking for unused parameters also keeps DDP from regrouping its buckets after the first step. That would change
    # the order of the sums, so that a resumed run would differ from an unbroken one.
    options: dict[str, Any] = {"find_unused_parameters": True, "gradient_as_bucket_view": True, "init_sync": False}
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # By newer torch.
    options["forward_sync_buffers" if is_renamed else "broadcast_buffers"] = False
    wrapped = _QuietDDP(model, **options)
    wrapped.register_comm_hook(ranks, _sum_bucket)
    return wrapped


def _sum_bucket(ranks: Ranks, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    ranks.bytes_sent += bucket.buffer().nbytes
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


def gradient_sizes(gradient: RowGradient) -> list[Tensor | float]:
    """What other ranks must know before they receive `gradient`: its entries, its examples, and if it is dense too."""
    entries = len(gradient.ids) if gradient.ids.is_cpu else (gradient.ids >= 0).sum()
    return [entries, len(gradient.basis), gradient.dense is not None]


def without_padding(gradient: RowGradient, entries: int) -> RowGradient:
    """Drop the entries with the id -1, of which all but `entries` are. Knowing that count spares a wait."""
    if entries == len(gradient.ids):
        return gradient
    kept = torch.nonzero_static(gradient.ids >= 0, size=entries)[:, 0]
    return replace(gradient, ids=gradient.ids[kept], sources=gradient.sources[kept], coefs=gradient.coefs[kept])


def sum_row_gradients(gradient: RowGradient, table: Tensor, ranks: Ranks) -> RowGradient:
    """Sum the ranks' gradients of a `table` that each of them holds in full.

    Only the factored form travels: the touched ids, their coefficients and one vector for each example.
    """
    if ranks.size == 1:
        return gradient
    tally = Tally(ranks, table.device)
    sizes = tally.share(gradient_sizes(gradient))
    tally.settle()
    return sum_table_gradients([TableGradient(gradient, len(table), sizes.values.astype(int))], ranks)[0]


class TableGradient(NamedTuple):
    """This rank's gradient of a table of `table_rows`, and the `gradient_sizes` of all ranks, (ranks, 3)."""

    gradient: RowGradient
    table_rows: int
    sizes: np.ndarray


def _padded(tensor: Tensor, length: int) -> Tensor:
    return torch.cat([tensor, tensor.new_zeros(length - len(tensor), *tensor.shape[1:])])


def sum_table_gradients(tables: Sequence[TableGradient], ranks: Ranks) -> list[RowGradient]:
    """Do what `sum_row_gradients` does for several tables, in one message and without a wait."""
    outgoing = []
    for gradient, _, sizes in tables:
        own, (entries, examples, _) = without_padding(gradient, int(sizes[ranks.rank, 0])), sizes.max(axis=0)
        outgoing += [_padded(part, entries) for part in (own.ids.int(), own.sources.int(), own.coefs)]
        outgoing.append(_padded(own.basis, examples))
    incoming, sums = iter(ranks.gather_all(outgoing) if tables else ()), []
    for gradient, table_rows, sizes in tables:
        ids, sources, coefs, basis = islice(incoming, 4)
        dense = gradient.dense
        if sizes[:, 2].any():
            dense = ranks.sum(basis.new_zeros(table_rows, basis.shape[2]) if dense is None else dense)
        parts = [
            RowGradient(ids[at, :size].long(), sources[at, :size].long(), coefs[at, :size], basis[at, :examples])
            for at, (size, examples, _) in enumerate(sizes.tolist())
        ]
        sums.append(replace(RowGradient.join(parts), dense=dense))
    return sums
