"""`predict`: the best labels for each row of a file."""

import logging
from pathlib import Path

from omegaconf import DictConfig

from topk_train.cli.label_options import allow_repeats, allowed_labels, named_labels
from topk_train.cli.model_input import encoded_input, load_predictor, output_path, switch
from topk_train.errors import UserError
from topk_train.inference.output_files import PREDICTION_FORMATS, format_for, open_predictions

log = logging.getLogger(__name__)


def _output_format(chosen: str, path: Path | None) -> str:
    if chosen != "auto" and chosen not in PREDICTION_FORMATS.values():
        raise UserError(f"output_format must be auto, parquet, tsv, jsonl or csv, got {chosen!r}")
    return format_for(path, PREDICTION_FORMATS, None if chosen == "auto" else chosen)


def run(config: DictConfig) -> None:
    """Run the command with the options of conf/predict.yaml."""
    path = output_path(config, "output")
    output_format = _output_format(config.output_format, path)
    predictor = load_predictor(config)
    query = predictor.query(
        config.k,
        exclude=named_labels(config, "exclude"),
        only=allowed_labels(config),
        threshold=config.threshold,
        explain="explain" in config and switch(config, "explain"),
        allow_repeats=allow_repeats(config),
        **{key: switch(config, key) for key in ("ignore_unknown", "probabilities", "variable_size", "exact")},
    )
    num_rows = num_blank_rows = 0
    width, has_names = min(query.k, predictor.num_labels), predictor.model.label_texts is not None
    with open_predictions(
        path, output_format, width, query.probabilities, names=has_names, reasons=query.explain
    ) as writer:
        for rows in encoded_input(config, predictor, need_labels=False):
            writer.write(rows.first_row, rows.ids, predictor.answer(rows.hidden, query))
            num_rows += len(rows.hidden)
            num_blank_rows += int(predictor.blind_rows(rows.hidden).sum())
    if num_blank_rows:
        marks_them = predictor.model.row_encoder.marks_blind_rows
        outcome = "they get the commonest labels" if marks_them else "all of their scores are 0"
        log.warning("%s rows hold nothing that the model knows, so %s.", f"{num_blank_rows:,}", outcome)
    log.info("Predicted %s rows%s.", f"{num_rows:,}", f" into {path}" if path else "")
