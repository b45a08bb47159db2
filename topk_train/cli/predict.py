"""`predict`: the best labels for each row of a file."""

import logging
from pathlib import Path

from omegaconf import DictConfig

from topk_train.cli.model_input import encoded_input, listed, load_predictor, output_path, switch
from topk_train.data.reading.source import open_source
from topk_train.errors import UserError
from topk_train.inference.output_files import PredictionWriter, open_output

log = logging.getLogger(__name__)


def _named_labels(config: DictConfig, option: str) -> list[str] | None:
    given, path = config[f"{option}_labels"], config[f"{option}_file"]
    if given is None and path is None:
        return None
    names = list(map(str, listed(given)))
    if path is not None:
        with open_source(Path(path).expanduser(), config.encoding) as source:
            names += filter(None, (line.strip() for _, line in source.lines()))
    return names


def _is_csv(output_format: str, path: Path | None) -> bool:
    if output_format not in ("auto", "jsonl", "csv"):
        raise UserError(f"output_format must be auto, jsonl or csv, got {output_format!r}")
    if output_format == "auto":
        return path is not None and path.name.lower().endswith((".csv", ".csv.gz"))
    return output_format == "csv"


def run(config: DictConfig) -> None:
    path = output_path(config, "output")
    as_csv = _is_csv(config.output_format, path)
    predictor = load_predictor(config)
    query = predictor.query(
        config.k,
        exclude=_named_labels(config, "exclude"),
        only=_named_labels(config, "only"),
        threshold=config.threshold,
        **{key: switch(config, key) for key in ("ignore_unknown", "probabilities", "variable_size", "exact")},
    )
    count = blank = 0
    with open_output(path) as file:
        writer = PredictionWriter(file, as_csv, min(query.k, predictor.num_labels), query.probabilities)
        for rows in encoded_input(config, predictor, need_labels=False):
            writer.write(rows.first_row, rows.ids, predictor.answer(rows.hidden, query))
            count += len(rows.hidden)
            blank += int((~rows.hidden.any(axis=1)).sum())
    if blank:
        log.warning("%s rows hold nothing that the model knows, so all of their scores are 0.", f"{blank:,}")
    log.info("Predicted %s rows%s.", f"{count:,}", f" into {path}" if path else "")
