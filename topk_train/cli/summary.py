"""What a finished run prints."""

import shlex
from pathlib import Path

from topk_train.training.config import TrainConfig


def results_table(metrics: dict[str, float], k: int) -> str:
    """The main figures on the validation rows and any test rows, each beside that of naming the commonest labels."""
    stages = [stage for stage in ("val", "test") if f"{stage}/rows" in metrics]
    if not stages:
        return "There were no validation or test rows to measure the model on."
    shown = [f"top{k}_error", "p@1", f"p@{k}", f"r@{k}", f"ndcg@{k}", f"psp@{k}", "regret", "faiss_recall", "rows"]
    prefixes = [prefix for stage in stages for prefix in (f"{stage}/", f"{stage}/baseline_")]
    lines = [f"{'':14}" + "".join(f"{stage:>10}{'baseline':>10}" for stage in stages)]
    for name in dict.fromkeys(shown):
        if f"{stages[0]}/{name}" in metrics:
            form = ",.0f" if name == "rows" else ".4f"
            cells = [format(metrics[prefix + name], form) if prefix + name in metrics else "" for prefix in prefixes]
            lines.append((f"{name:14}" + "".join(cell.rjust(10) for cell in cells)).rstrip())
    lines.append("The baseline always names the commonest labels.")
    if (key := f"{stages[-1]}/first_stage_r@{k}") in metrics:
        lines.append(f"Without its second stage, the model's {stages[-1]}/r@{k} would be {metrics[key]:.4f}.")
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
