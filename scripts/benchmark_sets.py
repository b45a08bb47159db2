"""The ten real sets of the benchmarks: the files in each set's folder, by their `data.` key."""

from pathlib import Path

WITH_VALIDATION = {"train": "train.jsonl.xz", "val": "val.jsonl.xz", "test": "test.jsonl.xz"}
WORDNET = {"train": "train.jsonl.gz", "test": "test.jsonl.gz"}
XMC = {"train": "train.xmc.txt.gz", "test": "test.xmc.txt.gz"}
LABEL_TEXTS = {"label_texts": "label_texts.tsv"}
SETS = {
    "tib-en": WITH_VALIDATION | LABEL_TEXTS,
    "finna": WITH_VALIDATION | LABEL_TEXTS,
    "stackexchange": WITH_VALIDATION | LABEL_TEXTS,
    "wordnet-hypernym": WORDNET | LABEL_TEXTS,
    "wordnet-related": WORDNET,  # Its links are symmetric, so label texts would give the answers away.
    "cooking": {"train": "cooking.train", "test": "cooking.valid"},
    "codiesp": WITH_VALIDATION,
    "bibtex": XMC,
    "delicious": XMC,
    "yeast": {"train": "train.txt.xz", "test": "test.txt.xz"},
}
LARGE_SETS = list(SETS)[:5]


def files_of(data: Path, name: str) -> dict[str, str]:
    """The paths of a set's files, under the folder that holds all sets."""
    return {key: str(data.resolve() / name / file) for key, file in SETS[name].items()}
