"""What each source adds to the second stage, and its loss against others, on one first stage for each set.

DATA is as for bench_peers.py. Every variant gets the same tuning: its learning rate is the one of three with the
best cross-fitted P@1 + R@5 on the validation rows. The figures are of the test rows. No folds are used.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import yaml
from benchmark_sets import SETS, files_of

from topk_train.data.dataset import Dataset
from topk_train.data.files import load_files
from topk_train.inference.saved_model import SavedModel
from topk_train.losses import CrossEntropy, Surrogate, ranked_lk, surrogate_loss
from topk_train.metrics import find_hits
from topk_train.models.reranking.network_fitting import LEARNING_RATE, ScoreGradient, fit_ensemble, left_out_by
from topk_train.models.reranking.pool import FirstStageOutput, Pool, first_stage_candidates
from topk_train.models.reranking.reranker import build_sources, order_pool
from topk_train.models.reranking.source import Source
from topk_train.models.reranking.sources.sentences import load_sentence_encoder
from topk_train.ragged import Ragged
from topk_train.training.config import TrainConfig
from topk_train.training.fit import fit
from topk_train.training.reranking.held_out import labels_to_bar, pools_of

K = 5
RATES = (LEARNING_RATE / 2, LEARNING_RATE, LEARNING_RATE * 2)
OTHER_LOSSES = {"ranked Lk": ranked_lk(K), "cross-entropy": CrossEntropy()}


def accuracy(ids: np.ndarray, labels: Ragged) -> tuple[float, float]:
    hits = find_hits(ids[:, :K], labels)
    return 100 * hits[:, 0].mean(), 100 * (hits.sum(axis=1) / labels.lengths.clip(1)).mean()


def pools(model: SavedModel, dataset: Dataset, sources: list[Source]) -> Iterator[Pool]:
    """Those of the validation rows, and of the test rows."""
    for split, barred in ((dataset.val, labels_to_bar(dataset)), (dataset.test, None)):
        hidden = model.row_encoder.encode(split.features)
        top_ids = model.index.streamed_topk(hidden, first_stage_candidates(K))[1]
        first = FirstStageOutput(hidden, top_ids, model.index.vectors, model.label_counts)
        yield pools_of(split, np.arange(len(split)), first, sources, barred)


def gradient_of(loss: Surrogate) -> ScoreGradient:
    def gradient(scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        leaf = torch.from_numpy(scores).requires_grad_()
        return torch.autograd.grad(surrogate_loss(loss, leaf, torch.from_numpy(targets)), leaf)[0].numpy()

    return gradient


def tuned_accuracy(val: Pool, test: Pool, dataset: Dataset, gradient: ScoreGradient | None) -> tuple[float, float]:
    labels = dataset.val.labels
    targets = find_hits(val.ids, labels) / labels.lengths.clip(1)[:, None]
    trials = [fit_ensemble(val, targets, K, seed=0, gradient=gradient, learning_rate=rate) for rate in RATES]
    rankings = [order_pool(val, networks.scores(val.evidence, left_out_by(len(labels))))[1] for networks in trials]
    best = trials[np.argmax([sum(accuracy(ids, labels)) for ids in rankings])]
    return accuracy(order_pool(test, best.scores(test.evidence))[1], dataset.test.labels)


def measure(dataset: Dataset, overrides: dict, encoder: str | None) -> Iterator[tuple[str, tuple[float, float]]]:
    settings = {"k": K, "rerank": "none", "callbacks.retrieval.kind": "exact", "trainer.enable_progress_bar": False}
    trained = fit(TrainConfig.from_options(settings | overrides), dataset)
    yield "the first stage alone", (100 * trained.metrics["test/p@1"], 100 * trained.metrics[f"test/r@{K}"])
    model, sources = (
        trained.predictor.model,
        build_sources(dataset, encoder and load_sentence_encoder(encoder, dataset)),
    )
    for count, source in enumerate(sources, 1):
        val, test = pools(model, dataset, sources[:count])
        yield f"+ {source.kind}", tuned_accuracy(val, test, dataset, None)
    for name, loss in OTHER_LOSSES.items():
        yield f"all sources, with {name}", tuned_accuracy(val, test, dataset, gradient_of(loss))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=["tib-en", "stackexchange", "finna"])
    parser.add_argument("--overrides", nargs="*", default=[], metavar="KEY=VALUE", help="of the first stage's training")
    parser.add_argument("--encoder", help="a pretrained sentence encoder, as one more source")
    options = parser.parse_args()
    overrides = {key: yaml.safe_load(value) for key, value in (pair.split("=", 1) for pair in options.overrides)}
    print("| set | second stage | test P@1 | test R@5 |\n|---|---|---:|---:|")
    for name in options.sets:
        dataset = load_files(**files_of(options.data, name))
        for variant, (precision, recall) in measure(dataset, overrides, options.encoder):
            print(f"| {name} | {variant} | {precision:.1f} | {recall:.1f} |", flush=True)


if __name__ == "__main__":
    main()
