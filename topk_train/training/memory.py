"""Works out the memory that a run needs before it is allocated, and refuses a run that cannot fit."""

import torch

from topk_train.data.dataset import Dataset
from topk_train.data.machine import MemoryLimit, memory_limits
from topk_train.errors import UserError
from topk_train.parallel.ranks import Ranks
from topk_train.training.builders import build_schedule
from topk_train.training.config import TrainConfig
from topk_train.training.presets import AUTO

BYTES_PER_LABEL = 24  # Counts and propensities, which every rank keeps for all labels.
COPIES_OF_SCORES = 2  # A dense head keeps a batch's scores and their gradient.
BEST_COPY, BOOKKEEPING = "a copy of the best weights", "the labels' counts"  # These stay on the host.


def size_text(size: float) -> str:
    """A number of bytes for a message.

    >>> size_text(3 * 2**30), size_text(2**20)
    ('3.0 GiB', '1 MiB')
    """
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{max(0, size) / 2**20:,.0f} MiB"


def needed_bytes(config: TrainConfig, labels: int, features: int, dim: int, keeps_copy: bool) -> dict[str, int]:
    """The large allocations of one rank, by what they hold.

    Temporary arrays and a deep encoder's activations are left out, so a run that is refused could not have fitted.

    Args:
        config: Resolved settings.
        labels: The number of labels.
        features: The rows of the table of features that is yet to be allocated, or 0.
        dim: The length of a vector.
        keeps_copy: Whether the best weights are copied in memory.
    """
    float_bytes = 8 if config.trainer.precision == "64-true" else 4
    entry_bytes = 2 if config.trainer.table_dtype == "bfloat16" else float_bytes
    own_labels = -(-labels // config.num_ranks) if config.strategy.name == "sharded" else labels
    state_bytes = {"adam": 2 * dim * float_bytes, "adagrad": float_bytes}.get(config.optim.tables.name, 0)
    needs = {
        f"{own_labels:,} label vectors": own_labels * dim * entry_bytes,
        f"{features:,} feature vectors": features * dim * entry_bytes,
        f"the state of {config.optim.tables.name}": (own_labels + features) * state_bytes,
        BOOKKEEPING: labels * BYTES_PER_LABEL,
    }
    if config.head.name == "dense":
        needs["a batch's scores"] = COPIES_OF_SCORES * config.data.batch_size * labels // config.num_ranks * float_bytes
    if keeps_copy:
        needs[BEST_COPY] = (own_labels + features) * dim * entry_bytes
    return needs


def _refusal(needs: dict[str, int], limit: MemoryLimit, sharers: int, config: TrainConfig, dim: int) -> str:
    total = sum(needs.values())
    parts = [f"{size_text(size)} for {name}" for name, size in needs.items() if size >= total / 20]
    fixes = {
        f"a smaller model.dim than {dim}": config.model.dim != AUTO,
        "fewer features (data.max_features for text, data.renumber_ids=true for ids)": "feature" in " ".join(parts),
        "trainer.table_dtype=bfloat16": config.trainer.table_dtype != "bfloat16",
        "optim.tables.name=adagrad": config.optim.tables.name == "adam",
        "head=fused": "a batch's scores" in " ".join(parts),
        "an output_dir, which keeps the best weights on disk": BEST_COPY in needs,
        "strategy=sharded on more machines or GPUs": True,
    }
    each = "" if sharers == 1 else f" for each of the {sharers} ranks on this machine"
    return (
        f"this run needs at least {size_text(total)} of memory{each} ({', '.join(parts)}), but {limit.name} leaves "
        f"{size_text(limit.free)}. Allow it more, or try {'; '.join(fix for fix, helps in fixes.items() if helps)}"
    )


def check_memory(
    config: TrainConfig, dataset: Dataset, ranks: Ranks, device: torch.device, encoder_dim: int | None = None
) -> None:
    """Raise `UserError` on every rank if the run cannot fit on one of them. Every rank calls this.

    Call it before the encoder is built, and again after that with `encoder_dim`. A bag, whose table is large and whose
    dimension is a setting, is checked the first time, and any other encoder the second.
    """
    is_bag = config.model.kind == "bag"
    if is_bag != (encoder_dim is None):
        return
    dim = config.model.dim if encoder_dim is None else encoder_dim
    schedule = build_schedule(config, len(dataset.train))
    # With a folder they go into a checkpoint, and the weights of the last step need no copy.
    keeps_copy = config.output_dir == AUTO and schedule.next_validation(0) < schedule.total_steps
    needs = needed_bytes(config, dataset.num_labels, dataset.num_features * is_bag, dim, keeps_copy)

    checks = []
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        gpu = MemoryLimit(f"the GPU {device}", torch.cuda.mem_get_info(device)[0] + cached, is_shared=False)
        checks.append(({name: size for name, size in needs.items() if name not in (BEST_COPY, BOOKKEEPING)}, gpu))
        needs = {name: size for name, size in needs.items() if name in (BEST_COPY, BOOKKEEPING) or "feature" in name}
    checks += [(needs, limit) for limit in sorted(memory_limits(), key=lambda limit: limit.free)]
    problem = None
    for own_needs, limit in checks:
        sharers = config.trainer.devices if limit.is_shared else 1
        if problem is None and sharers * sum(own_needs.values()) > limit.free:
            problem = _refusal(own_needs, limit, sharers, config, dim)
    # This also keeps a rank from allocating while another is still measuring what is free.
    if ranks.size > 1 and ranks.max(torch.tensor([int(problem is not None)], device=device)).item():
        problem = problem or "another rank has too little memory for this run; its log says how much it needs"
    if problem is not None:
        raise UserError(problem)
