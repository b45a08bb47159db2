"""Finds or downloads the WordNet 3.0 database, and reads its synsets."""

import hashlib
import io
import logging
import re
import tarfile
from http.client import HTTPException
from operator import add
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.request import urlopen

from filelock import FileLock

from topk_train.atomic import atomic_folder
from topk_train.data.root import data_root
from topk_train.errors import UserError

logger = logging.getLogger(__name__)

URL = "https://wordnetcode.princeton.edu/3.0/WNdb-3.0.tar.gz"
SHA256 = "658b1ba191f5f98c2e9bae3e25c186013158f30ef779f191d2a44e5d25046dc8"
SYSTEM_FOLDER = Path("/usr/share/wordnet")  # Debian's wordnet-base
PARTS_OF_SPEECH = {"noun": "n", "verb": "v", "adj": "a", "adv": "r"}
FILES = [f"{kind}.{part}" for kind in ("data", "index") for part in PARTS_OF_SPEECH]
_TIMEOUT_SECONDS = 10
_MAX_ARCHIVE_BYTES = 1 << 26
_ADJECTIVE_POSITION = re.compile(r"\((?:a|p|ip)\)$")


class Synset(NamedTuple):
    name: str  # such as loaf.n.02
    text: str  # the lemmas, a colon and the gloss
    symbols: list[str]  # the kind of each pointer
    targets: list[str]  # the synset that each pointer leads to


def _database_in(folder: Path) -> Path | None:
    candidates = (folder / inner for inner in ("", "dict", "wordnet", "WordNet-3.0/dict"))
    return next((each for each in candidates if all((each / name).is_file() for name in FILES)), None)


def _download(folder: Path) -> None:
    logger.info("Downloading WordNet 3.0 (10 MB) from %s", URL)
    by_hand = (
        f"Install it (Debian and Ubuntu: apt-get install wordnet-base), or unpack {URL} and set data.root to its folder"
    )
    try:
        with urlopen(URL, timeout=_TIMEOUT_SECONDS) as response:
            archive = response.read(_MAX_ARCHIVE_BYTES)
    except (OSError, HTTPException) as error:
        raise UserError(f"WordNet is not in {folder}, and the download failed ({error}). {by_hand}") from None
    if hashlib.sha256(archive).hexdigest() != SHA256:
        raise UserError(f"the download from {URL} does not have the checksum of WordNet 3.0. {by_hand}")
    with tarfile.open(fileobj=io.BytesIO(archive)) as members, atomic_folder(folder) as draft:
        for member in members:
            name = PurePosixPath(member.name).name
            if name in FILES and (content := members.extractfile(member)):
                (draft / name).write_bytes(content.read())


def find_database(root: str | None) -> Path:
    """The folder of WordNet's files: in `root` if given, or else the system's, or else a download."""
    if root is not None:
        if found := _database_in(Path(str(root)).expanduser()):
            return found
        raise UserError(
            f"{root} does not hold WordNet's files ({', '.join(FILES)}). Set data.root to the dict folder of "
            "WordNet 3.0, or leave it unset to download them"
        )
    folder = data_root() / "wordnet"
    if found := _database_in(SYSTEM_FOLDER) or _database_in(folder):
        return found
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(".wordnet.topk_train-lock")):
        if _database_in(folder) is None:  # Another rank may have fetched it meanwhile.
            if folder.exists() and any(folder.iterdir()):
                raise UserError(f"{folder} is not a whole WordNet database; move it away to download one")
            _download(folder)
    return folder


def _entries(path: Path) -> list[str]:
    lines = path.read_text(encoding="utf-8").split("\n")
    return [line for line in lines if line and not line.startswith(" ")]  # The licence is indented.


def _senses(path: Path) -> dict[str, list[str]]:
    """Each lemma's synset offsets, in the order that numbers its senses."""
    return {fields[0]: fields[-int(fields[2]) :] for fields in map(str.split, _entries(path))}


def _read(folder: Path) -> list[Synset]:
    names, synsets = {}, []
    for part, letter in PARTS_OF_SPEECH.items():
        senses = _senses(folder / f"index.{part}")
        for line in _entries(folder / f"data.{part}"):
            head, _, gloss = line.partition("|")
            fields = head.split()
            offset, lemmas_end = fields[0], 4 + 2 * int(fields[3], 16)
            lemmas = fields[4:lemmas_end:2]
            if letter == "a":
                lemmas = [_ADJECTIVE_POSITION.sub("", lemma) for lemma in lemmas]
            first = lemmas[0].lower()
            name = names[letter + offset] = f"{first}.{letter}.{senses[first].index(offset) + 1:02}"
            if letter == "a":
                names["s" + offset] = name  # A satellite is a kind of adjective.
            # A pointer is four fields: symbol, offset, part of speech and word numbers.
            pointers = fields[lemmas_end + 1 : lemmas_end + 1 + 4 * int(fields[lemmas_end])]
            text = f"{', '.join(lemmas).replace('_', ' ')}: {gloss.strip()}"
            synsets.append(Synset(name, text, pointers[::4], list(map(add, pointers[2::4], pointers[1::4]))))
    for synset in synsets:
        synset.targets[:] = map(names.__getitem__, synset.targets)
    return synsets


def read_synsets(folder: Path) -> list[Synset]:
    """Every synset of the database in `folder`."""
    try:
        return _read(folder)
    except (ValueError, LookupError) as error:
        raise UserError(f"the WordNet files in {folder} are damaged ({error!r}); unpack them again") from None
