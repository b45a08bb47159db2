"""What a finished run prints."""

import shlex
from pathlib import Path

from topk_train.training.config import TrainConfig


def results_table(metrics: dict[str, float], k: int) -> str:
    """The main figures, with a column for the validation rows and one for any test rows."""
    stages = [stage for stage in ("val", "test") if f"{stage}/rows" in metrics]
    shown = [f"top{k}_error", "p@1", f"p@{k}", f"r@{k}", f"ndcg@{k}", f"psp@{k}", "regret", "faiss_recall", "rows"]
    lines = [f"{'':14}" + "".join(f"{stage:>10}" for stage in stages)]
    for name in dict.fromkeys(shown):
        if f"val/{name}" in metrics:
            form = ">10,.0f" if name == "rows" else ">10.4f"
            lines.append(f"{name:14}" + "".join(format(metrics[f"{stage}/{name}"], form) for stage in stages))
    return "\n".join(lines)


def summary(config: TrainConfig, metrics: dict[str, float]) -> str:
    """The results, where the files are, and a command to try next."""
    folder = Path(config.output_dir)
    if "val/regret" in metrics:  # The data was generated.
        next_command = "python -m topk_train data=files data.train=YOUR_FILE"
    else:
        next_command = f"python -m topk_train predict {shlex.quote(f'model_dir={folder}/model')} input=YOUR_FILE"
    return (
        f"{results_table(metrics, config.k)}\n\n"
        f"Trained in {metrics['train/seconds']:.1f} s. The model, metrics.json and report.html are in {folder}\n"
        f"Next, try: {next_command}"
    )
