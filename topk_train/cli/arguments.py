"""Rewrites a user's command line into one that Hydra accepts."""

import glob
import os
from dataclasses import dataclass

from topk_train.errors import UserError

COMMANDS = ("train", "prepare", "evaluate", "predict", "edit", "serve", "compare", "paper")
FLAGS_WITH_VALUE = {"--config-dir", "-cd", "--config-name", "-cn", "--config-path", "-cp", "--cfg", "-c", "--package"}
# Hydra's grammar rejects ordinary paths, column names and separators, so the values of these keys are quoted.
TEXT_KEYS = {"train", "val", "test", "root", "input", "output", "resume", "init_from", "label_texts", "label_names"}
TEXT_KEYS |= {"only", "subset", "remove_subset"}
TEXT_KEY_ENDINGS = ("_dir", "_file", "_column", "_columns", "_separator", "_prefix", "_labels", "delimiter", "_names")


@dataclass(frozen=True)
class CommandLine:
    """A command line in three parts: the command, Hydra's flags, and the `key=value` overrides."""

    command: str
    flags: list[str]
    overrides: list[str]


def quote(text: str) -> str:
    """`text` as a quoted string of Hydra's grammar, where only the backslashes before a quote are escapes."""
    pieces = [piece + "\\" * (len(piece) - len(piece.rstrip("\\"))) for piece in text.split("'")]
    return "'" + "\\'".join(pieces) + "'"


def _quote_override(override: str, multirun: bool) -> str:
    if override.startswith("+model.bias="):  # model=auto has this key now, and Hydra would refuse to add it again.
        return f"+{override}"
    key, _, value = override.partition("=")
    name = key.lstrip("+~").rpartition(".")[2]
    if not value or key.startswith("hydra") or not (name in TEXT_KEYS or name.endswith(TEXT_KEY_ENDINGS)):
        return override
    if not os.path.exists(value):
        is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        is_count = name.endswith(("_labels", "_column")) and value.replace("_", "").replace(",", "").isdigit()
        if value in ("null", "None"):  # A wandb sweep writes null as None.
            return f"{key}=null"
        if is_quoted or is_count or "${" in value:
            return override
        if value[0] == "[" and value[-1] == "]" and not glob.glob(value):
            if "'" in value or '"' in value or value == "[]":
                return override
            return f"{key}=[{','.join(quote(item.strip()) for item in value[1:-1].split(','))}]"
        if multirun and len(value) > 1:
            return f"{key}={','.join(map(quote, value.split(',')))}"
    return f"{key}={quote(value)}"


def parse(arguments: list[str]) -> CommandLine:
    """Split off the command, and put flags before overrides, which is the only order Hydra reads."""
    command, flags, overrides = None, [], []
    remaining = iter(arguments)
    for argument in remaining:
        if argument in FLAGS_WITH_VALUE:
            flags += [argument, next(remaining, "")]
        elif argument.startswith("-"):
            flags.append(argument)
        elif "=" in argument or argument.startswith("~"):
            overrides.append(argument)
        elif argument in COMMANDS and command is None:
            command = argument
        else:
            raise UserError(f"{argument!r} is neither a command ({', '.join(COMMANDS)}) nor a key=value override")
    multirun = "-m" in flags or "--multirun" in flags
    return CommandLine(command or "train", flags, [_quote_override(override, multirun) for override in overrides])
