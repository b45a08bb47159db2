"""`python -m topk_train paper`: the paper's pictures and two studies, as PNG and CSV."""

from typing import cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from topk_train.errors import UserError
from topk_train.theory.paper.run import run_parts
from topk_train.theory.paper.settings import Settings


def run(config: DictConfig) -> None:
    """Check the settings, and compute and draw the chosen parts."""
    try:
        settings = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Settings), config))
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"bad option {error.full_key or 'of paper'}: {cause} (see paper --help)") from error
    run_parts(cast(Settings, settings))
