"""`data=interactions` beside the most popular items and a tuned item-kNN, on a log of user, item and time.

Each user's last item tests, and the one before validates. All items but the seen ones are ranked. The item-kNN gets the
same weights by recency, and its settings are chosen on validation rows. With --encoders, it compares ways of reading
order instead, in one plain loop and on the validation rows alone.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from topk_train.data.dataset import Dataset, Split
from topk_train.data.rows import row_of_each
from topk_train.data.sets.interactions import load_interactions
from topk_train.losses import QuadraticLk
from topk_train.models.bags import embed_bags
from topk_train.models.inputs import Inputs
from topk_train.models.table import Table, random_rows
from topk_train.ragged import Ragged
from topk_train.training.config import TrainConfig
from topk_train.training.fit import fit
from topk_train.training.label_head import LabelHead, RowOptimizer

TUNING_ROWS = 4000
DIM, WINDOW, EVENTS_PER_BATCH = 128, 30, 1024


def measure(split: Split, scores_of: Callable[[np.ndarray], np.ndarray], most_rows: int | None = None) -> np.ndarray:
    """HR@10 and nDCG@10 in percent, of evenly spaced rows. Equal scores are ranked by id."""
    chosen, ranks = np.arange(len(split))[:: -(-len(split) // (most_rows or len(split)))], []
    for rows in np.array_split(chosen, -(-len(chosen) // 256)):
        scores, seen, true = scores_of(rows), split.excluded.take(rows), split.labels.ids[rows, None]
        scores[row_of_each(seen), seen.ids] = -np.inf
        own = np.take_along_axis(scores, true, axis=1)
        ahead = (scores > own) | ((scores == own) & (np.arange(scores.shape[1]) < true))
        ranks.append(ahead.sum(axis=1))
    ranks = np.concatenate(ranks)
    return 100 * np.array([np.mean(ranks < 10), np.mean((ranks < 10) / np.log2(ranks + 2))])


def as_matrix(rows: Ragged, width: int) -> sparse.csr_array:
    values = np.ones(len(rows.ids), np.float32) if rows.values is None else rows.values
    return sparse.csr_array((values, rows.ids, rows.offsets), (len(rows), width))


def item_knn(dataset: Dataset, recency: float, backwards: float, power: float, shrink: float) -> Callable:
    """Counts how often items follow each other, by recency, and divides by powers of both items' popularity."""
    items, featurizer = dataset.num_labels, replace(dataset.featurizer, recency=recency)

    def bags(split: Split, rows: np.ndarray) -> sparse.csr_array:
        return as_matrix(replace(split.features.bags, featurizer=featurizer).take(rows), items)

    follows = bags(dataset.train, np.arange(len(dataset.train))).T @ as_matrix(dataset.train.labels, items)
    counts = (dataset.label_counts + shrink).astype(np.float32)
    left, right = sparse.diags_array(counts**-0.5), sparse.diags_array(counts**-power)
    similarity = (left @ (follows + backwards * follows.T) @ right).tocsr()
    return lambda split, most=None: measure(split, lambda rows: (bags(split, rows) @ similarity).toarray(), most)


def compare_with_peers(dataset: Dataset) -> None:
    started = time.process_time()
    metrics = fit(TrainConfig.from_options({"trainer.enable_progress_bar": False}), dataset).metrics
    print("| Test rows | HR@10 | nDCG@10 | CPU s |\n|---|---|---|---|")
    for title, prefix, seconds in (
        ("Defaults", "test/", f"{time.process_time() - started:.0f}"),
        ("The most popular items", "test/baseline_", ""),
    ):
        print(
            f"| {title} | {100 * metrics[prefix + 'r@10']:.2f} | {100 * metrics[prefix + 'ndcg@10']:.2f} | {seconds} |"
        )
    grid = list(itertools.product((0.5, 1.0, 2.0), (0.0, 0.5, 1.0), (0.0, 0.2, 0.5), (1, 20)))
    best = max(grid, key=lambda settings: item_knn(dataset, *settings)(dataset.val, TUNING_ROWS).sum())
    started = time.process_time()
    hit_rate, ndcg = item_knn(dataset, *best)(dataset.test)
    seconds = time.process_time() - started
    print(f"| Item-kNN, the best of {len(grid)} settings | {hit_rate:.2f} | {ndcg:.2f} | {seconds:.0f} |")
    print("\nThe item-kNN has recency {}, backwards {}, power {} and shrink {}.".format(*best))


class SequenceModel(nn.Module):
    """Gives a vector after each item of a sequence. Items are embedded as in `model=history`."""

    def __init__(self, items: int, kind: str) -> None:
        super().__init__()
        self.head = LabelHead(
            DIM, items, k=10, loss=QuadraticLk(10), init_norm=0.1, probes=8, max_probes=8, kind="shortlist"
        )
        self.own = Table(random_rows(range(items), DIM, 0.5, seed=1))
        by_age = -0.8 * torch.arange(1, WINDOW + 1).log()
        self.log_weights = nn.Parameter(by_age * (kind != "no order"), requires_grad=kind == "learned position weights")
        self.positions, self.layer = nn.Parameter(torch.zeros(WINDOW, DIM)), None
        if kind == "causal transformer":
            self.layer = nn.TransformerEncoderLayer(DIM, 2, 2 * DIM, 0.3, batch_first=True)

    def forward(self, ids: Tensor) -> Tensor:
        alone = Inputs(torch.arange(ids.numel() + 1), ids.flatten(), torch.ones(ids.numel()))
        vectors = (embed_bags(self.own, alone) + 4 * embed_bags(self.head.head.table, alone)).view(*ids.shape, DIM)
        ages = torch.arange(ids.shape[1])[:, None] - torch.arange(ids.shape[1])
        if self.layer is None:
            hidden = nn.functional.normalize(self.log_weights.exp()[ages.clamp(min=0)] * (ages >= 0)) @ vectors
        else:
            inputs = nn.functional.dropout(vectors + self.positions[: ids.shape[1]], 0.3, self.training)
            hidden = self.layer(inputs * DIM**0.5 / 2, src_mask=ages < 0) * 2 / DIM**0.5
        return nn.functional.dropout(hidden, 0.3 if self.layer else 0.5, self.training)


def compare_encoders(dataset: Dataset, epochs: int) -> None:
    histories = dataset.val.excluded.take(np.arange(len(dataset.val)))
    by_length = {}
    for row in range(len(histories)):
        by_length.setdefault(min(WINDOW, len(histories.row(row))), []).append(row)
    batches = [
        (rows, torch.from_numpy(np.stack([histories.row(row)[-length:] for row in rows])).long())
        for length, alike in by_length.items()
        for rows in np.array_split(alike, -(-len(alike) * length // EVENTS_PER_BATCH))
    ]
    training = [ids for _, ids in batches if ids.shape[1] > 1]
    print("| Validation rows | HR@10 | nDCG@10 | CPU s |\n|---|---|---|---|")
    for kind in ("no order", "weights by recency", "learned position weights", "causal transformer"):
        torch.manual_seed(0)
        started, model = time.process_time(), SequenceModel(dataset.num_labels, kind)
        dense = torch.optim.AdamW(model.parameters(), 1e-3 if model.layer else 1e-2, weight_decay=0)
        optimizer, steps = RowOptimizer(model, dense, lr=0.03), epochs * len(training)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
        for place in torch.cat([torch.randperm(len(training)) for _ in range(epochs)]):
            ids = training[place]
            model.head(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        seconds, hidden = time.process_time() - started, torch.empty(len(histories), DIM)
        with torch.no_grad():
            for rows, ids in batches:
                hidden[rows] = model.eval()(ids)[:, -1]
            weight = model.head.weight.detach()
        hit_rate, ndcg = measure(
            dataset.val, lambda rows, hidden=hidden, weight=weight: (hidden[rows] @ weight.T).numpy()
        )
        print(f"| {kind} | {hit_rate:.2f} | {ndcg:.2f} | {seconds:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", metavar="LOG")
    parser.add_argument("--encoders", action="store_true")
    parser.add_argument("--epochs", type=int, default=4, help="for --encoders")
    arguments = parser.parse_args()
    dataset = load_interactions(arguments.log)
    if arguments.encoders:
        compare_encoders(dataset, arguments.epochs)
    else:
        compare_with_peers(dataset)


if __name__ == "__main__":
    main()
