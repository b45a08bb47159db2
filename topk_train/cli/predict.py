"""`predict`: the best labels for each row of a file."""

import logging
from pathlib import Path

from omegaconf import DictConfig

from topk_train.cli.model_input import encoded_input, listed, load_predictor, output_path, switch
from topk_train.data.reading.source import open_source
from topk_train.errors import UserError
from topk_train.inference.output_files import PREDICTION_FORMATS, format_for, open_predictions

log = logging.getLogger(__name__)


def _named_labels(config: DictConfig, option: str) -> list[str] | None:
    """The labels that `OPTION_labels` and `OPTION_file` name together, or None if neither is set."""
    given, path = config[f"{option}_labels"], config[f"{option}_file"]
    if given is None and path is None:
        return None
    names = list(map(str, listed(given)))
    if path is not None:
        with open_source(Path(path).expanduser(), config.encoding) as source:
            names += filter(None, (line.strip() for _, line in source.lines()))
    return names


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
        exclude=_named_labels(config, "exclude"),
        only=_named_labels(config, "only"),
        threshold=config.threshold,
        **{key: switch(config, key) for key in ("ignore_unknown", "probabilities", "variable_size", "exact")},
    )
    num_rows = num_blank_rows = 0
    with open_predictions(path, output_format, min(query.k, predictor.num_labels), query.probabilities) as writer:
        for rows in encoded_input(config, predictor, need_labels=False):
            writer.write(rows.first_row, rows.ids, predictor.answer(rows.hidden, query))
            num_rows += len(rows.hidden)
            num_blank_rows += int(predictor.blind_rows(rows.hidden).sum())
    if num_blank_rows:
        marks_them = predictor.model.encoder.marks_blind_rows
        outcome = "they get the commonest labels" if marks_them else "all of their scores are 0"
        log.warning("%s rows hold nothing that the model knows, so %s.", f"{num_blank_rows:,}", outcome)
    log.info("Predicted %s rows%s.", f"{num_rows:,}", f" into {path}" if path else "")
