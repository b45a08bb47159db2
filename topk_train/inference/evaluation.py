"""Measures a saved model on labelled rows, a chunk at a time."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from topk_train.data.rows import keep_entries
from topk_train.errors import UserError
from topk_train.inference.curve_drawing import curve_as_text
from topk_train.inference.encoded_rows import content_of
from topk_train.inference.index import search_recall
from topk_train.inference.input_files import EncodedRows
from topk_train.inference.predictor import Predictor
from topk_train.inference.ranking import BestLabels, best_labels
from topk_train.inference.thresholds import OperatingPoint, ThresholdMetrics
from topk_train.metrics import LabelMetrics, RankingMetrics, find_hits, propensity_weights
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
        precision: Find the lowest threshold at which the top k labels reach this precision.
        only, allow_repeats: As for `Predictor.predict`. With `only`, other true labels do not count.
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
        precision: float | None = None,
        only: Iterable[str] | str | None = None,
        allow_repeats: bool | None = None,
    ) -> None:
        model = predictor.model
        self.predictor, self.k, self.exact, self.propensity = predictor, k, exact, propensity
        self.filtered = filtered or {}
        self.ranking = RankingMetrics([k, *ks], propensity_weights(model.label_counts, model.train_rows, *propensity))
        self.by_label = LabelMetrics(k, model.label_counts)
        self.baseline = BaselineMetrics(k, model.label_counts, (10,) if predictor.input_kind == "history" else ())
        self._recall_sum = 0.0
        if precision is not None and not (type(precision) in (int, float) and 0 < precision <= 1):
            raise UserError(f"precision is a share above 0 and at most 1, as in precision=0.6; got {precision!r}")
        self.precision, self.thresholds = precision, ThresholdMetrics()
        wants_probabilities = model.is_calibrated or precision is not None
        query = predictor.query(only=only, probabilities=wants_probabilities, exact=exact, allow_repeats=allow_repeats)
        # The ranking's metrics are those of the whole top k, whatever threshold the model keeps.
        self._query = replace(query, k=min(self.ranking.ks[-1], predictor.num_labels), threshold=None)

    def update(self, rows: EncodedRows) -> None:
        """Rank these rows, and add them to the sums."""
        query, targets, num_rows = self._query, self._ids(rows.labels), len(rows.hidden)
        if isinstance(query.allowed, np.ndarray):
            targets = keep_entries(targets, np.isin(targets.ids, query.allowed))
        if self.filtered:
            ignored = self._ids(self.filtered.get(rows.first_row + row, ()) for row in range(num_rows))
            query = replace(query, excluded=[np.unique(ignored.row(row)) for row in range(num_rows)])
        answers = best_labels(self.predictor.model, rows.hidden, query)
        top_ids = np.full((num_rows, query.k), -1)
        for ids, answer in zip(top_ids, answers, strict=True):
            ids[: len(answer.ids)] = answer.ids
        self.ranking.update(top_ids, targets)
        self.by_label.update(top_ids, targets)
        content = content_of(rows.hidden)
        self.baseline.update(targets, content.bags if content and query.excludes_seen else None)
        self._recall_sum += num_rows * self._index_recall(np.asarray(rows.hidden))
        if query.probabilities and num_rows:
            self._count_by_probability(answers, top_ids[:, : self.k], targets)

    def _index_recall(self, hidden: np.ndarray) -> float:
        index = self.predictor.model.index
        if index.codes is None or len(hidden) == 0:
            return 1.0
        return search_recall(index.search(hidden, self.k)[0], index.search(hidden, self.k, exact=True)[0])

    def _count_by_probability(self, answers: list[BestLabels], shown_ids: np.ndarray, targets: Ragged) -> None:
        shown = [answer.probabilities[: self.k] for answer in answers if answer.probabilities is not None]
        hits = find_hits(shown_ids, targets)[shown_ids >= 0]
        self.thresholds.update(np.concatenate(shown), hits, rows=len(answers), true_labels=len(targets.ids))

    def chosen_threshold(self) -> OperatingPoint:
        """The threshold for the named `precision`; or else the one that the model keeps; or else the best for F1."""
        if self.precision is not None:
            return self.thresholds.for_precision(self.precision)
        kept = self.predictor.model.threshold
        return self.thresholds.best_f1() if kept is None else self.thresholds.at(kept)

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
        if self._query.probabilities:
            chosen, best = self.chosen_threshold()._asdict(), self.thresholds.best_f1()
            results["threshold"] = chosen.pop("threshold")
            results |= {f"threshold_{name}": value for name, value in chosen.items()}
            results |= {
                f"f1@{self.k}": self.thresholds.at(0).f1,
                "best_f1": best.f1,
                "best_f1_threshold": best.threshold,
            }
            results["calibration_error"] = self.thresholds.calibration_error()
        for bucket in self.by_label.buckets():
            name = f"bucket/{bucket['train_rows']}"
            results[f"{name}/true"] = bucket["true"]
            results[f"{name}/p@{self.k}"], results[f"{name}/r@{self.k}"] = bucket["precision"], bucket["recall"]
        return {f"test/{key}": value for key, value in results.items()}

    def per_label_table(self) -> Iterable[Sequence[Any]]:
        """A header, then a row for each label that was true or shown."""
        columns = self.by_label.per_label()
        ids = columns.pop("id")
        spellings = {"label": self.predictor.names_of(ids), "name": self.predictor.texts_of(ids)}
        table = {name: cells for name, cells in spellings.items() if cells is not None}
        table |= {name: column.tolist() for name, column in columns.items()}
        yield list(table)
        yield from zip(*table.values(), strict=True)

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
        return "\n".join(lines + (self._threshold_lines() if self._query.probabilities else []))

    def _threshold_lines(self) -> list[str]:
        thresholds, chosen = self.thresholds, self.chosen_threshold()
        lines = ["", f"{'probability':>13}{'labels':>12}{'stated':>9}{'true':>9}"]
        lines += map("{from:>12.0%}+{labels:>12,}{stated:>9.1%}{true:>9.1%}".format_map, thresholds.calibration())
        lines += [f"Probabilities in the top {self.k} are off by {thresholds.calibration_error():.1%} on average.", ""]
        lines += [curve_as_text(thresholds.curve(), chosen), ""]
        points = {"none": thresholds.at(0), "best F1": thresholds.best_f1()}
        if self.precision is not None or self.predictor.model.threshold is not None:
            points["the model's" if self.precision is None else f"precision {self.precision:g}"] = chosen
        lines.append(f"{'threshold':>24}{'precision':>11}{'recall':>9}{'F1':>9}{'labels a row':>14}")
        row_format = "{:>17}{:>7.3f}{:>11.2%}{:>9.2%}{:>9.2%}{:>14.2f}"
        return lines + [row_format.format(name, *point) for name, point in points.items()]

    def _ids(self, rows: Iterable[Sequence[str]]) -> Ragged:
        """Each row's label ids. A label that the model lacks gets an id past its last one, distinct within the row."""
        id_of, unknown = self.predictor.id_of, self.predictor.num_labels
        return Ragged.from_lists(
            [
                [unknown + place if label is None else label for place, label in enumerate(map(id_of, names))]
                for names in rows
            ]
        )
