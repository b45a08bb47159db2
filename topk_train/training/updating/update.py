"""Plans a run that starts from a model, and gives every trained model the memory that such a run needs.

A few new rows would pull a model their way at the cost of all that it knew. Two things prevent that. Adagrad goes on
with its old sums, so each vector takes steps as small as it took before. And old rows train beside the new ones.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from topk_train.data.dataset import Dataset, Split
from topk_train.data.featurizers.pretrained import PretrainedFeaturizer
from topk_train.inference.saved_model import SavedModel
from topk_train.models.reranking.source import Source
from topk_train.models.reranking.sources.neighbours import Neighbours
from topk_train.models.reranking.sources.sentences import Sentences
from topk_train.training.callbacks.ranking import RankingCallback
from topk_train.training.callbacks.sample import Sample
from topk_train.training.config import TrainConfig
from topk_train.training.continuation import retired_labels
from topk_train.training.presets import AUTO, CONF, flatten
from topk_train.training.reranking.measuring import measure_second_stage
from topk_train.training.result import RunResult
from topk_train.training.served_tables import LabelFinisher
from topk_train.training.updating import labels
from topk_train.training.updating.memory import LABEL_TABLE, Memory, has_input_among, kept_settings, row_keys
from topk_train.training.updating.rows import UpdateDataset, rows_of, sample_of, unseen_validation_rows, with_old_rows

log = logging.getLogger(__name__)

OLD_ROWS_PER_NEW_ROW = 2
LEAST_OLD_ROWS = 256  # A new label needs rows that it is wrong for, however few it is right for.
STEPS_PER_EPOCH = 16  # The least, for the rates to fall gradually.
INDEX_QUERIES = 500


@dataclass(frozen=True)
class Update:
    """The plan of a run with `init_from`. `plan_update` makes one.

    Attributes:
        start: The model to start from, without the retired labels.
        memory: Its memory, with this run's rows added.
        dataset: What the run trains on: the new rows and some old ones.
        new_rows: The same dataset with the new rows alone.
        is_small: Whether the run adds to the model. Otherwise it trains as fully as a first run does.
        lacks_old_rows: Whether it adds new rows with no old ones beside them.
        refits: Whether it has the validation rows to fit the calibration and the second stage's networks anew.
        measures_second_stage: Whether its validation rows are new to the networks that it keeps.
    """

    start: SavedModel
    memory: Memory
    dataset: UpdateDataset
    new_rows: Dataset
    is_small: bool
    lacks_old_rows: bool
    refits: bool
    measures_second_stage: bool

    def with_defaults(self, config: TrainConfig) -> TrainConfig:
        """`config` with the model's own loss, epochs and optimisers where it has `auto`. The usual rules follow."""
        name = self.start.loss.get("name")
        if (
            config.loss == TrainConfig().loss
            and config.k == self.start.k
            and (CONF / "loss" / f"{name}.yaml").is_file()
        ):
            config = config.with_options(
                {"loss": name, **{f"loss.{key}": value for key, value in self.start.loss.items()}}
            )
        if not self.is_small:
            return config
        settings = dict(self.memory.settings)
        for part in ("tables", "dense"):  # Another optimiser needs another rate.
            if getattr(config.optim, part).name not in (AUTO, settings.get(f"optim.{part}.name")):
                settings = {key: value for key, value in settings.items() if not key.startswith(f"optim.{part}.")}
        # The few validation rows of an update would choose the luckiest weights, so the last ones are kept.
        settings["trainer.check_val_every_n_epoch"] = 10**6
        usual_batch = settings.get("data.batch_size", 256)
        settings["data.batch_size"] = min(usual_batch, max(16, len(self.dataset.train) // STEPS_PER_EPOCH))
        open_keys = _open_keys(config)
        return config.with_options({key: value for key, value in settings.items() if key in open_keys})

    def with_gentler_rates(self, resolved: TrainConfig, as_given: TrainConfig) -> TrainConfig:
        """Where no old sums hold the steps back, an automatic rate shrinks to the new rows' share of all rows."""
        if not self.is_small:
            return resolved
        share = max(1, self.dataset.train_rows - self.start.train_rows) / self.dataset.train_rows
        rates = {"optim.dense.lr": resolved.optim.dense.lr}
        if resolved.optim.tables.name != "adagrad" or LABEL_TABLE not in self.memory.gradient_roots:
            rates["optim.tables.lr"] = resolved.optim.tables.lr
        open_keys = _open_keys(as_given)
        return resolved.with_options({key: rate * share for key, rate in rates.items() if key in open_keys})

    def label_finisher(self, usual: LabelFinisher | None) -> LabelFinisher | None:
        """`usual`, and then `align_new_labels` if no old rows have shown the new labels where they are wrong."""
        if not self.lacks_old_rows:
            return usual

        def finish(weight: Tensor, ids: range) -> None:
            if usual is not None:
                usual(weight, ids)
            labels.align_new_labels(weight, ids, self.dataset.label_counts, self.start)

        return finish

    def extended_sources(self) -> Sequence[Source] | None:
        """The sources of the second stage of `start`, which now also know the new rows and labels."""
        if self.start.second_stage is None:
            return None
        sources = self.start.second_stage.reranker.extended(self.new_rows).sources
        # An unchanged number of labels does not show that they are the same ones.
        return [
            Sentences.build(self.new_rows, source.encoder) or source
            if isinstance(source, Sentences) and self.memory.retired_labels
            else source
            for source in sources
        ]

    def fits_second_stage(self, config: TrainConfig) -> bool:
        """Whether the run fits new networks. A second stage that held only a small update's rows would mislead."""
        if self.start.second_stage is None:
            return not self.is_small or config.rerank == "always" or config.rerank_encoder is not None
        return self.refits

    def finish(
        self,
        config: TrainConfig,
        model: SavedModel,
        result: RunResult,
        samples: Mapping[str, Sample],
        callbacks: Sequence[object],
    ) -> tuple[SavedModel, RunResult]:
        """Give the trained first stage what it keeps of `start`: the calibration, the subsets and the second stage."""
        start, stage = self.start, self.start.second_stage
        model = model.changed(train_rows=self.dataset.train_rows, subsets=start.subsets)
        if start.is_calibrated and not self.refits:
            drops_stage = stage is not None and config.rerank == "none"  # The threshold was for its probabilities.
            model = model.changed(calibration=start.calibration, threshold=None if drops_stage else start.threshold)
        if stage is None or config.rerank == "none" or self.refits:
            return model, result
        reranker = replace(stage.reranker, sources=tuple(self.extended_sources() or ()))
        model = model.changed(second_stage=replace(stage, reranker=reranker))
        ranking = next((part for part in callbacks if isinstance(part, RankingCallback)), RankingCallback())
        measured = {name: rows for name, rows in result.samples.items() if name != "val" or self.measures_second_stage}
        reranked = measure_second_stage(
            model, self.dataset, replace(result, samples=measured), dict(samples), None, ranking
        )
        return model, replace(reranked, samples=result.samples | reranked.samples)

    def without_empty_figures(self, result: RunResult) -> RunResult:
        """`result` without the figures of validation rows, if there were none."""
        if len(self.dataset.val.labels.ids):
            return result

        def without_val(figures: Mapping[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in figures.items() if not key.startswith("val/")}

        return replace(result, metrics=without_val(result.metrics), history=list(map(without_val, result.history)))


def _open_keys(config: TrainConfig) -> set[str]:
    return {key for key, value in flatten(config.to_tree()) if value == AUTO}


def _without_retired(
    config: TrainConfig, dataset: Dataset, start: SavedModel, memory: Memory
) -> tuple[Dataset, SavedModel, Memory]:
    names = dataset.label_names or [str(label) for label in range(dataset.num_labels)]
    retired = retired_labels(config, names, memory.retired_labels)
    is_kept = labels.kept_labels(names, retired, config.k)
    memory = replace(memory, retired_labels=tuple(sorted(retired)))
    if is_kept.all():
        return dataset, start, memory
    was_kept, roots = is_kept[: len(start.label_counts)], dict(memory.gradient_roots)
    log.info("%d retired labels are left out, of which the model had %d.", (~is_kept).sum(), (~was_kept).sum())
    if LABEL_TABLE in roots:
        roots[LABEL_TABLE] = roots[LABEL_TABLE][was_kept]
    if memory.sample is not None:
        sample = replace(memory.sample, labels=labels.without_retired(memory.sample.labels, was_kept))
        memory = replace(memory, sample=sample)
    dataset, start = labels.dataset_with_only(dataset, names, is_kept), labels.model_with_only(start, was_kept)
    return dataset, start, replace(memory, gradient_roots=roots)


def _kept_rows(start: SavedModel, memory: Memory) -> Split | None:
    stored = None if start.second_stage is None else start.second_stage.reranker.stored_split()
    return stored or memory.sample


def plan_update(config: TrainConfig, dataset: Dataset, start: SavedModel) -> Update:
    """Decide what a run trains on, validates on and keeps, when it continues `start` with `dataset`."""
    if config.k != start.k:
        log.warning("The model was trained for k=%d, and this run has k=%d, which the new one gets.", start.k, config.k)
    memory = Memory.of(start.history)
    keys, val_keys = row_keys(dataset, dataset.train), row_keys(dataset, dataset.val)
    if keys is None or len(memory.trained_rows) == 0:
        log.warning("This model cannot tell which rows it was trained on. Validate on new rows alone.")
    dataset, start, memory = _without_retired(config, dataset, start, memory)

    # Which rows are new, and whether they are few.
    is_labelled = dataset.train.labels.lengths > 0
    is_new, trained = is_labelled, memory.trained_rows
    if keys is not None and val_keys is not None:
        is_new = is_labelled & ~np.isin(keys, trained)
        memory = replace(memory, trained_rows=np.union1d(trained, keys[is_new]))
        if len(val_keys) >= is_labelled.sum() and np.isin(val_keys, keys).all():  # A tiny update sets no row aside.
            trained = memory.trained_rows
    new, old = int(is_new.sum()), int((is_labelled & ~is_new).sum())
    # The same rows again ask for more training, and as many new rows as old ones can stand up to it.
    is_small = new < start.train_rows and (new > 0 or 2 * old < start.train_rows)

    # Which rows validate.
    may_validate, measures_second_stage = np.ones(len(dataset.val), bool), True
    unseen_rows = len(dataset.val) if val_keys is None else np.count_nonzero(~has_input_among(val_keys, trained))
    refits = not is_small and bool(unseen_rows >= max(1, _fitted_rows(start)))
    if val_keys is not None and len(dataset.val.labels.ids):
        reranked = Memory().reranked_rows if refits or config.rerank == "none" else memory.reranked_rows
        may_validate, measures_second_stage = unseen_validation_rows(val_keys, trained, reranked)
    new_rows = replace(dataset, train=rows_of(dataset.train, is_new), val=rows_of(dataset.val, may_validate))

    # Which old rows train again.
    wanted = max(OLD_ROWS_PER_NEW_ROW * new, LEAST_OLD_ROWS * (new > 0)) if is_small else max(start.train_rows, old)
    kept = _kept_rows(start, memory) if wanted > old else None
    rng = np.random.default_rng([config.seed, start.train_rows])  # Each update draws other rows.
    train = with_old_rows(dataset.train, is_new, kept, wanted, rng)
    if lacks_old_rows := bool(is_small and new and not (old or kept)):
        log.warning("This model keeps no old rows to train on again. It may lose accuracy unless you add some.")
    log.info(
        "init_from: %s new rows and %s new labels, after %s rows. %s old rows train beside them.",
        *(f"{new:,}", f"{dataset.num_labels - len(start.label_counts):,}", f"{start.train_rows:,}"),
        f"{np.count_nonzero(train.labels.lengths) - new:,}",
    )
    trained_on = UpdateDataset.of(new_rows, train, start)
    return Update(start, memory, trained_on, new_rows, is_small, lacks_old_rows, refits, measures_second_stage)


def _fitted_rows(model: SavedModel) -> int:
    """The held-out rows that the model's answers were calibrated on."""
    calibration = model.calibration if model.second_stage is None else model.second_stage.calibration
    return 0 if calibration is None else calibration.rows


def _sample(model: SavedModel, dataset: Dataset, update: Update | None) -> Split | None:
    """Some training rows for the next update, unless the second stage has them, or they are images or tensors."""
    has_rows = model.second_stage and any(isinstance(part, Neighbours) for part in model.second_stage.reranker.sources)
    if (
        has_rows
        or dataset.kind not in ("text", "sparse", "dense")
        or isinstance(model.featurizer, PretrainedFeaturizer)
    ):
        return None
    if update is not None and update.is_small:
        return update.memory.sample and sample_of(update.new_rows, update.memory.sample, model.train_rows)
    sample = sample_of(dataset, None, len(dataset.train))
    log.info(
        "This model keeps %s training rows' features for updates. To leave them out, set rerank=none.",
        f"{len(sample):,}",
    )
    return sample


def with_memory(
    model: SavedModel,
    config: TrainConfig,
    dataset: Dataset,
    gradient_roots: Mapping[str, np.ndarray],
    validated: Sample,
    update: Update | None,
    *,
    may_keep_rows: bool,
) -> SavedModel:
    """`model` with the `Memory` of the run that has just trained it on `dataset`, which is as it was read."""
    memory = Memory() if update is None else update.memory
    if update is None and (keys := row_keys(dataset, dataset.train)) is not None:
        keys.sort()
        memory = replace(memory, trained_rows=keys)
    if update is None or not update.is_small:
        memory = replace(memory, settings=kept_settings(config))
    if model.second_stage is None:
        memory = replace(memory, reranked_rows=Memory().reranked_rows)
    elif (update is None or update.fits_second_stage(config)) and (keys := row_keys(dataset, dataset.val)) is not None:
        memory = replace(memory, reranked_rows=np.unique(keys))
    memory = replace(memory, sample=_sample(model, dataset, update) if may_keep_rows else None)
    if model.index.codes is not None and len(validated.hidden) > len(memory.index_queries):
        memory = replace(memory, index_queries=validated.hidden[:INDEX_QUERIES].astype(np.float16))
    # A model that began without sums keeps its gentle rates, since the sums of a small update would hold nothing back.
    if update is None or not update.is_small or memory.gradient_roots:
        memory = replace(memory, gradient_roots=gradient_roots)
    return model.changed(history=memory.to_history())
