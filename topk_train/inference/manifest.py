"""`model.json`: a saved model's format version, its settings, and the size and checksum of each of its files."""

import hashlib
import json
import zlib
from pathlib import Path
from typing import Any

from topk_train import __version__
from topk_train.errors import UserError

MANIFEST_FILE = "model.json"
FORMAT_NAME, FORMAT_VERSION = "topk_train model", 2  # Version 2 only adds options, whose absence means version 1.
LARGEST_FILE_ALWAYS_CHECKED = 2**29  # Reading all of a larger table would undo the point of mapping it.


def damaged(folder: Path, cause: str) -> UserError:
    """The error to raise for a model whose files are missing, changed or inconsistent."""
    return UserError(
        f"the model in {folder} is damaged: {cause}. Copy the whole folder again from the run that made it"
    )


def in_one_line(error: Exception) -> str:
    """An error's type and the start of its text, for a message."""
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def write_manifest(folder: Path, settings: dict[str, Any]) -> None:
    """Write `model.json` with these settings. Call this last, because it lists the files that are in `folder`."""
    files = {
        path.relative_to(folder).as_posix(): {"bytes": path.stat().st_size, "crc32": _checksum(path)}
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
    header = {"format": FORMAT_NAME, "format_version": FORMAT_VERSION, "written_by": __version__}
    (folder / MANIFEST_FILE).write_text(json.dumps({**header, **settings, "files": files}, indent=1) + "\n", "utf-8")


def identity_of(manifest: dict[str, Any]) -> str:
    """Twelve hexadecimal digits that change with the model's settings and with the checksum of any of its files."""
    content = {key: value for key, value in manifest.items() if key != "written_by"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def _parse(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST_FILE).is_file():
        if (folder / "model" / MANIFEST_FILE).is_file():
            raise UserError(f"{folder} is a run's folder; its model is in {folder / 'model'}")
        cause = f"it has no {MANIFEST_FILE}" if folder.is_dir() else "there is no such folder"
        raise UserError(f"{folder} is not a saved model: {cause}. Name the `model` folder of a finished training run")
    try:
        manifest = json.loads((folder / MANIFEST_FILE).read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(folder, f"{MANIFEST_FILE} is not JSON ({error})") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT_NAME:
        raise UserError(f"{folder} is not a saved model: its {MANIFEST_FILE} was not written by topk_train")
    return manifest


def checked_number(settings: dict[str, Any], key: str, least: float, most: float = 2**62, kind: Any = int) -> Any:
    """A number from the manifest. Raises `ValueError` if it is of another kind or out of range."""
    value = settings[key]
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most:
        expected = f"{least} or more" if most == 2**62 else f"from {least} to {most}"
        raise ValueError(f"it gives {key}={value!r:.40}, which must be {expected}" + ", and whole" * (kind is int))
    return value


def is_saved_model(folder: Path) -> bool:
    """Whether `folder` is a saved model, sound or not, with no file in it that its manifest does not list."""
    listed = {MANIFEST_FILE, *_parse(folder)["files"]}
    return all(path.is_dir() or path.relative_to(folder).as_posix() in listed for path in folder.rglob("*"))


def read_manifest(folder: Path, verify: bool = False) -> dict[str, Any]:
    """The manifest, once the files agree with it. Files over 512 MiB are checked by size alone, unless `verify`."""
    manifest = _parse(folder)
    version, files = manifest.get("format_version"), manifest.get("files")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"the model in {folder} has format version {version}, from topk_train {manifest.get('written_by')}; "
            f"this is topk_train {__version__}, which reads up to version {FORMAT_VERSION}. Upgrade topk_train"
        )
    if version not in range(1, FORMAT_VERSION + 1) or not isinstance(files, dict):
        raise damaged(folder, f"{MANIFEST_FILE} lacks its format version or its list of files")
    for name, expected in files.items():
        path = folder / name
        if Path(name).is_absolute() or ".." in Path(name).parts or not isinstance(expected, dict):
            raise damaged(folder, f"{MANIFEST_FILE} has a bad entry for {name!r}")
        if not path.is_file():
            raise damaged(folder, f"{name} is missing")
        size = path.stat().st_size
        if size != expected.get("bytes"):
            raise damaged(folder, f"{name} has {size} bytes instead of {expected.get('bytes')}")
        if (verify or size <= LARGEST_FILE_ALWAYS_CHECKED) and _checksum(path) != expected.get("crc32"):
            raise damaged(folder, f"{name} does not match its checksum")
    return manifest
