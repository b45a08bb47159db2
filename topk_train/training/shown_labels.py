"""How the report and wandb write a label."""

from topk_train.data.dataset import Dataset

MOST_CHARACTERS = 60


def _shortened(text: str) -> str:
    return text if len(text) <= MOST_CHARACTERS else text[: MOST_CHARACTERS - 1] + "…"


def shown_label(dataset: Dataset, label: int) -> str:
    """The label as the data spells it, after its name if it has one: `Memristor (gnd:1022027832)`."""
    if not 0 <= label < dataset.num_labels:
        return "(a label unknown to the model)"
    spelling = str(label) if dataset.label_names is None else dataset.label_names[label]
    name = "" if dataset.label_texts is None else dataset.label_texts[label]
    return spelling if name in ("", spelling) else f"{_shortened(name)} ({spelling})"
