"""`edit`: changes what a saved model keeps beside its weights, which is a threshold and named subsets of labels."""

import logging

from omegaconf import DictConfig

from topk_train.cli.label_options import named_labels
from topk_train.cli.model_input import load_predictor, switch
from topk_train.errors import UserError

log = logging.getLogger(__name__)


def run(config: DictConfig) -> None:
    """Run the command with the options of conf/edit.yaml."""
    labels = named_labels(config, "subset")
    if (config.subset is None) != (labels is None):
        raise UserError("a subset needs both a name and labels, as in subset=physics subset_file=physics.txt")
    if labels is None and config.remove_subset is None and config.threshold is None:
        raise UserError("there is nothing to change; give subset, remove_subset or threshold")
    predictor = load_predictor(config)
    if config.remove_subset is not None:
        predictor = predictor.with_subset(str(config.remove_subset), None)
    if labels is not None:
        predictor = predictor.with_subset(str(config.subset), labels, ignore_unknown=switch(config, "ignore_unknown"))
    if config.threshold is not None:
        predictor = predictor.with_threshold(None if config.threshold == 0 else config.threshold)
    folder, model = str(config.output_dir or config.model_dir), predictor.model
    predictor.save(folder)
    subsets = ", ".join(f"{name} ({len(ids):,} labels)" for name, ids in sorted(model.subsets.items()))
    log.info("Wrote %s. Threshold: %s. Subsets: %s.", folder, model.threshold or "none", subsets or "none")
