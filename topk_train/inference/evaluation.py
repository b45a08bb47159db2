"""Measures a saved model on labelled rows, a chunk at a time."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from topk_train.errors import UserError
from topk_train.inference.index import search_recall
from topk_train.inference.input_files import EncodedRows
from topk_train.inference.predictor import Predictor
from topk_train.metrics import LabelMetrics, RankingMetrics, drop_pairs, propensity_weights
from topk_train.metrics.baseline import BaselineMetrics
from topk_train.ragged import Ragged


class Evaluation:
    """Sums a model's metrics over chunks of labelled rows: call `update` for each, and then `results`.

    Args:
        predictor: The model.
        k: The cut-off of the per-label results and of the index's recall.
        ks: Further cut-offs for the ranking metrics.
        exact: Rank by exact search, instead of through the index.
        propensity: The constants A and B of propensity-scored precision.
        filtered: For a row's number, labels that are taken out of its ranking before the top k is cut.
    """

    def __init__(
        self,
        predictor: Predictor,
        k: int,
        ks: Iterable[int],
        *,
        exact: bool = True,
        propensity: tuple[float, float] = (0.55, 1.5),
        filtered: Mapping[int, Sequence[str]] | None = None,
    ) -> None:
        model = predictor.model
        self.predictor, self.k, self.exact, self.propensity = predictor, k, exact, propensity
        self.filtered = filtered or {}
        self.ranking = RankingMetrics([k, *ks], propensity_weights(model.label_counts, model.train_rows, *propensity))
        self.by_label = LabelMetrics(k, model.label_counts)
        self.baseline = BaselineMetrics(k, model.label_counts)
        self._recall_sum = 0.0

    def update(self, rows: EncodedRows) -> None:
        """Rank these rows, and add them to the sums."""
        index, hidden = self.predictor.model.index, np.asarray(rows.hidden)
        ignored = self._ids(self.filtered.get(rows.first_row + row, ()) for row in range(len(hidden)))
        width = self.ranking.ks[-1] + int(ignored.lengths.max(initial=0))
        top_ids = index.streamed_topk(hidden, width)[1]
        if index.codes is None:
            self._recall_sum += len(hidden)
        else:
            found = index.search(hidden, self.k)[0]
            self._recall_sum += len(hidden) * search_recall(found, index.scores_of(hidden, top_ids[:, : self.k]))
            if not self.exact:
                top_ids = index.search(hidden, width)[1]
        if rankings := self.predictor.rerank(rows.hidden, exact=self.exact):
            top_ids = np.stack([ranking.best(width)[1] for ranking in rankings])
        top_ids, targets = drop_pairs(top_ids, ignored), self._ids(rows.labels)
        self.ranking.update(top_ids, targets)
        self.by_label.update(top_ids, targets)
        self.baseline.update(targets)

    def results(self) -> dict[str, Any]:
        """Every metric so far, under the `test/` keys of a run's `metrics.json`."""
        results = self.ranking.compute()
        if self.filtered and max(self.filtered) >= results["rows"]:
            raise UserError(
                f"the filter file names row {max(self.filtered)}, but the input has {results['rows']} rows, counted "
                "from 0; check that it belongs to this input"
            )
        results |= self.by_label.compute() | self.baseline.compute()
        results["faiss_recall"] = self._recall_sum / results["rows"]
        results["propensity_a"], results["propensity_b"] = self.propensity
        for bucket in self.by_label.buckets():
            name = f"bucket/{bucket['train_rows']}"
            results[f"{name}/true"] = bucket["true"]
            results[f"{name}/p@{self.k}"], results[f"{name}/r@{self.k}"] = bucket["precision"], bucket["recall"]
        return {f"test/{key}": value for key, value in results.items()}

    def per_label_table(self) -> Iterable[Sequence[Any]]:
        """A header, then a row for each label that was true or shown."""
        columns = self.by_label.per_label()
        names = self.predictor.names_of(columns.pop("id"))
        yield ["label", *columns]
        yield from zip(names, *(column.tolist() for column in columns.values()), strict=True)

    def summary(self) -> str:
        """The results as tables to read, in percent."""
        ranking, baseline, k = self.ranking.compute(), self.baseline.compute(), self.k
        lines = [f"{'k':>5}{'error':>9}{'P':>9}{'R':>9}{'nDCG':>9}{'PSP':>9}"]
        for cut in self.ranking.ks:
            keys = [f"top{cut}_error", f"p@{cut}", f"r@{cut}", f"ndcg@{cut}", f"psp@{cut}"]
            lines.append(f"{cut:>5}" + "".join(f"{ranking[key]:>9.2%}" for key in keys))
        lines += ["", f"{'training rows':>13}{'labels':>12}{'true':>12}{f'P@{k}':>9}{f'R@{k}':>9}"]
        row_format = "{train_rows:>13}{labels:>12,}{true:>12,}{precision:>9.2%}{recall:>9.2%}"
        lines += map(row_format.format_map, self.by_label.buckets())
        lines += [
            "",
            ", ".join(f"{key} {value:.2%}" for key, value in self.by_label.compute().items()),
            f"{ranking['rows']:,} rows, {ranking['unlabelled_rows']:,} of them without labels. "
            "PSP uses a={}, b={}.".format(*self.propensity),
            f"Always naming the commonest labels gives P@1 {baseline['baseline_p@1']:.2%} "
            f"and R@{k} {baseline[f'baseline_r@{k}']:.2%}.",
            f"Search was {'exact' if self.exact else 'by the index'}. "
            f"The index's recall@{k} on these rows: {self._recall_sum / ranking['rows']:.2%}.",
        ]
        return "\n".join(lines)

    def _ids(self, rows: Iterable[Sequence[str]]) -> Ragged:
        """Each row's label ids. A label that the model lacks gets an id past its last one, distinct within the row."""
        id_of, unknown = self.predictor.id_of, self.predictor.num_labels
        return Ragged.from_lists(
            [
                [unknown + place if label is None else label for place, label in enumerate(map(id_of, names))]
                for names in rows
            ]
        )
