"""Seeded runs, made through the Python interface of release 3a47c21 alone, so that later ones can repeat them."""

from pathlib import Path

import numpy as np
from hydra import compose, initialize_config_dir
from safetensors.numpy import load_file
from topk_train.cli.fitting import train

from topk_train.cli.main import CONF

SHORT = "device=cpu trainer.precision=64 trainer.max_epochs=3 trainer.log_every_n_steps=1 k=3"
DENSE = f"{SHORT} data.num_labels=40 data.train_rows=90 data.val_rows=9 data.test_rows=9 data.dim=6 model=mlp"
DENSE += " model.width=8 model.dropout=0.1"
TEXT = f"{SHORT} data=files data.train='{CONF.parent}/data/samples/kitchen.jsonl' data.cache=false model.dim=8"
# Later releases read text in a richer way by default, and give a bag a bias.
TEXT += " ++data.word_pieces=false ++data.fold_marks=false ++data.mend_typos=false ++data.start_weight=0"
TEXT += " ++model.bias=false"
# The ranks of each run, and its overrides.
RUNS = {
    "dense head": (1, f"{DENSE} head=dense loss=cross_entropy"),
    "fused head": (1, f"{TEXT} head=fused loss=lk_sparse rare_label_power=0.5 trainer.gradient_clip_val=1"),
    "shortlist head": (1, f"{DENSE} head=shortlist"),
    "ddp": (2, f"{TEXT} strategy=ddp"),
    "sharded": (2, f"{DENSE} head=shortlist loss=lk strategy=sharded"),
}


def make_run(name, folder, more=()):
    """The run's loss curve, its last weights and their optimiser state."""
    ranks, overrides = RUNS[name]
    with initialize_config_dir(str(CONF), version_base="1.3"):
        config = compose("config", [*overrides.split(), *more, f"trainer.devices={ranks}", f"output_dir='{folder}'"])
    history = train(config, save_model=False).history
    assert config.trainer.check_val_every_n_epoch != "auto"  # That release wrote its choices into the config.
    arrays = {"losses": np.array([entry["train/loss"] for entry in history if "train/loss" in entry])}
    for path in max(Path(folder).glob("checkpoints/step-*")).glob("*.safetensors"):
        arrays |= {f"{path.stem}:{key}": array for key, array in load_file(path).items()}
    return arrays
