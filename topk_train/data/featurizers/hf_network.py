"""Loads and runs Hugging Face text encoders: safetensors weights only, and never code from a repository."""

import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from topk_train.errors import UserError

log = logging.getLogger(__name__)

POOLINGS = ("mean", "cls", "last")
POOLING_FILE = "1_Pooling/config.json"
SENTENCE_TRANSFORMERS_POOLINGS = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last"}
TOKENS_PER_PASS = 1024  # On a CPU; small enough for the activations to stay in its cache.
GPU_TOKENS_PER_PASS = 32768


class Pretrained(NamedTuple):
    """A loaded text encoder, and how its tokens' states are pooled."""

    network: nn.Module
    tokenizer: Any  # tokenizers.Tokenizer, which truncates and does not pad
    pooling: str


def import_transformers() -> Any:
    """The `transformers` module, or a message that says how to install it."""
    try:
        import transformers
    except ImportError as error:
        raise UserError("Hugging Face encoders need the hf extra: run pip install '.[hf]' in a clone") from error
    return transformers


def _auto_class(config: Any) -> Any:
    transformers = import_transformers()
    # This one leaves out the decoder of T5 and its kin, but knows fewer architectures.
    known = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    return transformers.AutoModelForTextEncoding if known else transformers.AutoModel


def _without_pooler(network: nn.Module) -> nn.Module:
    """BERT's pooler is never read here, and many checkpoints leave it random."""
    if getattr(network, "pooler", None) is not None:
        network.pooler = None  # type: ignore[assignment]
    return network


def _pooling_file(name: str) -> str | Path | None:
    """Where a sentence-transformers model states its pooling, or None if the model is known to have no such file."""
    if Path(name).is_dir():
        return Path(name, POOLING_FILE) if Path(name, POOLING_FILE).is_file() else None
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return hub.hf_hub_download(name, POOLING_FILE)
    except (EntryNotFoundError, OSError) as error:
        hub_has_none = isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError)
        cached = hub.try_to_load_from_cache(name, POOLING_FILE)
        if hub_has_none or cached is not None:  # The cache also records the files that a model lacks.
            return cached if isinstance(cached, str) else None
        raise UserError(
            f"model.pooling=auto needs {POOLING_FILE} of {name!r}, but the hub is out of reach and the cache does not "
            f"say whether there is one; connect once, or set model.pooling to one of {', '.join(POOLINGS)}"
        ) from error


def _stated_pooling(name: str) -> str:
    """What a sentence-transformers model was trained with; the mean for any other."""
    path = _pooling_file(name)
    if path is None:
        return "mean"
    stated = json.loads(Path(path).read_text(encoding="utf-8"))
    modes = [key.removeprefix("pooling_mode_") for key, on in stated.items() if key.startswith("pooling_mode_") and on]
    mode = str(stated.get("pooling_mode") or "+".join(modes))
    pooling = SENTENCE_TRANSFORMERS_POOLINGS.get(mode, mode)
    if pooling not in POOLINGS:
        raise ValueError(f"it pools by {mode!r}; set model.pooling to one of {', '.join(POOLINGS)}")
    return pooling


def load_pretrained(name: str, max_length: int, pooling: str) -> Pretrained:
    """Load a text encoder in float32 and evaluation mode.

    Args:
        name: A model on the hub, or a folder.
        max_length: Texts are cut to this many tokens.
        pooling: mean, cls or last. With auto, what the model states, or the mean if it states none.
    """
    if pooling not in ("auto", *POOLINGS):
        raise UserError(f"model.pooling must be auto, {', '.join(POOLINGS)}; got {pooling!r}")
    transformers = import_transformers()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        network, report = _auto_class(config).from_pretrained(
            name, trust_remote_code=False, use_safetensors=True, output_loading_info=True
        )
        wrapper = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        pooling = _stated_pooling(name) if pooling == "auto" else pooling
    except UserError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(
            f"cannot load the text encoder {name!r}: {error}\nmodel.name must be a model on huggingface.co, or a "
            "folder, with config.json, a tokenizer and safetensors weights, that needs no code of its own"
        ) from error
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise UserError(f"the weights of {name!r} lack {len(missing)} tensors, such as {missing[0]}; download it again")
    if not wrapper.is_fast:
        raise UserError(f"{name!r} has no tokenizer.json; choose a model with a fast tokenizer")
    tokenizer = wrapper.backend_tokenizer
    shortest = tokenizer.num_special_tokens_to_add(False) + 1
    longest = min(wrapper.model_max_length, getattr(config, "max_position_embeddings", wrapper.model_max_length))
    if not shortest <= max_length <= longest:
        raise UserError(f"model.max_length must be in [{shortest}, {longest}] for {name!r}, got {max_length}")
    log.info("Encoding up to %d tokens of each text with %s, pooled by %s.", max_length, name, pooling)
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_length)
    return Pretrained(_without_pooler(network).float().eval(), tokenizer, pooling)


def _architecture_only(config: dict[str, Any]) -> dict[str, Any]:
    """Drop the source's path, and the keys that can name code to fetch."""
    return {
        key: value
        for key, value in config.items()
        if not key.startswith("_") and not key.endswith("_implementation") and key != "auto_map"
    }


def architecture(network: Any) -> dict[str, Any]:
    """JSON from which `build_network` makes the same network."""
    return _architecture_only(json.loads(network.config.to_json_string(use_diff=False)))


def build_network(config: dict[str, Any]) -> nn.Module:
    """A network with untrained weights; reads no file and no network."""
    try:
        parsed = import_transformers().AutoConfig.for_model(**_architecture_only(config))
        return _without_pooler(_auto_class(parsed).from_config(parsed, trust_remote_code=False)).float()
    except UserError:
        raise
    except (TypeError, ValueError) as error:
        kind = config.get("model_type")
        raise UserError(f"cannot rebuild the saved {kind!r} text encoder; try upgrading transformers") from error


def _pooled(network: Any, ids: Tensor, mask: Tensor, pooling: str) -> Tensor:
    states = network(input_ids=ids, attention_mask=mask.long())[0].float()
    if pooling == "mean":
        return (states * mask[..., None]).sum(1)  # The length is divided out by the normalisation.
    return states[torch.arange(len(ids), device=ids.device), 0 if pooling == "cls" else mask.sum(1) - 1]


def embed(network: Any, offsets: Tensor, ids: Tensor, pooling: str) -> Tensor:
    """A unit vector for each row of token ids, or zeros for a row with none.

    Rows go through the network in passes of like length, so that little is spent on padding.

    Args:
        network: A Hugging Face encoder.
        offsets: Where each row starts in `ids`, shape (rows + 1,).
        ids: The token ids of all rows, one after the other.
        pooling: mean, cls or last.

    Returns:
        Shape (rows, hidden size).
    """
    rows, device = len(offsets) - 1, ids.device
    if rows == 0:  # DDP needs a gradient for every weight from every rank.
        return embed(network, offsets.new_zeros(2), ids, pooling)[:0]
    lengths = offsets.diff()
    visible, order = lengths.clamp(min=1).sort(descending=True, stable=True)  # Attention over nothing is NaN.
    widths, budget = visible.tolist(), TOKENS_PER_PASS if device.type == "cpu" else GPU_TOKENS_PER_PASS
    padded = torch.cat([ids, ids.new_full((1,), getattr(network.config, "pad_token_id", None) or 0)])
    parts, start = [], 0
    while start < rows:
        part = slice(start, start + max(1, budget // widths[start]))
        places = torch.arange(widths[start], device=device)
        is_token = places < lengths[order[part], None]
        picks = (offsets[order[part], None] + places).where(is_token, -1)  # The last entry of `padded` is the padding.
        parts.append(_pooled(network, padded[picks], places < visible[part, None], pooling))
        start = part.stop
    return nn.functional.normalize(torch.cat(parts)[order.argsort()], dim=1) * (lengths > 0)[:, None]
