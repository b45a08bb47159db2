"""`evaluate`: a saved model's metrics on a labelled file."""

import json
import logging
from pathlib import Path

from omegaconf import DictConfig

from topk_train.cli.label_options import allow_repeats, allowed_labels
from topk_train.cli.model_input import encoded_input, listed, load_predictor, output_path, switch
from topk_train.data.reading.label_files import read_label_names
from topk_train.data.reading.streams import numbered_names, read_filter_pairs
from topk_train.errors import UserError
from topk_train.inference.curve_drawing import curve_as_svg
from topk_train.inference.evaluation import Evaluation
from topk_train.inference.output_files import (
    CURVE_FORMATS,
    RESULT_FORMATS,
    TABLE_FORMATS,
    format_for,
    open_output,
    write_table,
)
from topk_train.inference.predictor import Predictor
from topk_train.inference.thresholds import OperatingPoint

log = logging.getLogger(__name__)


def _filtered_labels(config: DictConfig, predictor: Predictor) -> dict[int, list[str]]:
    """The labels to take out of each row's ranking. A filter's label numbers mean what they would in the input."""
    if config.filter_file is None:
        return {}
    if config.label_names:
        return read_filter_pairs(config.filter_file, read_label_names(config.label_names, config.encoding))
    model = predictor.model
    filtered = read_filter_pairs(config.filter_file, numbered_names(model.featurizer, model.label_names))
    if filtered and all(predictor.id_of(name) is None for names in filtered.values() for name in names):
        raise UserError(
            f"{config.filter_file} numbers its labels, and the model knows none of them; "
            "give label_names=FILE, with the name of label 0, 1, …"
        )
    return filtered


def _write_curve(path: Path, curve_format: str, evaluation: Evaluation) -> None:
    curve = evaluation.thresholds.curve()
    with open_output(path) as file:
        if curve_format == "svg":
            file.write(curve_as_svg(curve, evaluation.chosen_threshold()).encode())
        else:
            write_table(file, curve_format, [OperatingPoint._fields, *curve])


def run(config: DictConfig) -> None:
    """Run the command with the options of conf/evaluate.yaml."""
    path, per_label_path = output_path(config, "output"), output_path(config, "per_label_file")
    output_format, per_label_format = format_for(path, RESULT_FORMATS), format_for(per_label_path, TABLE_FORMATS)
    # A config that was written for an earlier release lacks these keys.
    curve_path = output_path(config, "curve_file") if "curve_file" in config else None
    curve_format = format_for(curve_path, CURVE_FORMATS)
    keeps_threshold = "keep_threshold" in config and switch(config, "keep_threshold")
    ks, propensity = listed(config.ks), (config.propensity_a, config.propensity_b)
    if any(type(k) is not int for k in ks):
        raise UserError(f"ks must list whole numbers, as in 'ks=[1,3,5]'; got {config.ks}")
    if any(type(constant) not in (int, float) for constant in propensity):
        raise UserError(f"propensity_a and propensity_b must be numbers, got {propensity}")
    predictor = load_predictor(config)
    if curve_path or keeps_threshold:
        predictor.query(probabilities=True)  # A model without probabilities is refused before any row is read.
    if keeps_threshold and config.k not in (None, predictor.model.k):
        raise UserError(
            f"a kept threshold serves the model's own k={predictor.model.k}; leave k out with keep_threshold"
        )
    evaluation = Evaluation(
        predictor,
        predictor.checked_k(config.k),
        ks,
        exact=switch(config, "exact"),
        propensity=propensity,
        filtered=_filtered_labels(config, predictor),
        precision=config.get("precision"),
        only=allowed_labels(config),
        allow_repeats=allow_repeats(config),
    )
    with open_output(path) as file:
        for rows in encoded_input(config, predictor, need_labels=True):
            evaluation.update(rows)
        results = evaluation.results()
        log.info("%s", evaluation.summary())
        if all(bucket["train_rows"] == "unknown" for bucket in evaluation.by_label.buckets() if bucket["true"]):
            log.warning("The model knows none of the input's labels; check label_separator and label_names.")
        file.write(json.dumps(results, indent=None if output_format == "jsonl" else 1).encode() + b"\n")
    if per_label_path:
        with open_output(per_label_path) as file:
            write_table(file, per_label_format, evaluation.per_label_table())
    if curve_path:
        _write_curve(curve_path, curve_format, evaluation)
    if keeps_threshold:
        threshold = (
            evaluation.thresholds.best_f1() if config.precision is None else evaluation.chosen_threshold()
        ).threshold
        predictor.with_threshold(threshold).save(str(config.model_dir))
        log.info("The model in %s now keeps the threshold %g.", config.model_dir, threshold)
