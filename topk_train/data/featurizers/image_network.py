"""torchvision's classifiers without their last layer, and where their weights come from."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from topk_train.errors import UserError

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# These have side outputs, or end in a convolution.
UNSUPPORTED = ("googlenet", "inception_v3", "squeezenet1_0", "squeezenet1_1")


def _read_weights(source: str) -> dict[str, Tensor]:
    """From a safetensors file, or from the `model.safetensors` of a repository on huggingface.co."""
    path = source
    if not Path(source).exists() and not Path(source).suffix.endswith((".safetensors", ".pt", ".pth", ".bin")):
        try:
            from huggingface_hub import hf_hub_download
        except ImportError as error:
            raise UserError(f"downloading {source!r} needs the hf extra: pip install '.[hf]' in a clone") from error
        try:
            path = hf_hub_download(source, "model.safetensors")
        except Exception as error:  # The client's errors share no base class.
            raise UserError(f"model.pretrained={source} is no file, and cannot be downloaded: {error}") from error
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read {source} ({error}); weights must be in a safetensors file") from error


def _classifier(name: str, download: bool) -> nn.Module:
    from torchvision import models

    known = [model for model in models.list_models(models) if model not in UNSUPPORTED]
    if name not in known:
        raise UserError(f"model.name must be one of torchvision's {', '.join(known)}; got {name!r}")
    try:
        return models.get_model(name, weights="DEFAULT" if download else None)
    except OSError as error:
        url = models.get_model_weights(name).DEFAULT.url
        raise UserError(
            f"cannot download the weights of {name} ({error}); put {url} into {torch.hub.get_dir()}/checkpoints, "
            "or give model.pretrained a safetensors file"
        ) from error


class ImageNetwork(nn.Module):
    """Maps (rows, height, width, 3) bytes to (rows, width) features.

    `pretrained` is False, True (torchvision's default weights), a safetensors file, or a repository on huggingface.co.
    """

    def __init__(self, name: str, resize: int | None, small_stem: bool = False, pretrained: bool | str = False) -> None:
        super().__init__()
        if resize is not None and resize < 1:
            raise UserError(f"model.resize must be null or positive, got {resize}")
        if small_stem and pretrained:
            raise UserError("model.small_stem replaces a pretrained layer; set it to false, and use model.resize")
        self.name, self.resize = name, resize
        self.body = _classifier(name, download=pretrained is True)
        path, last = [(path, part) for path, part in self.body.named_modules() if isinstance(part, nn.Linear)][-1]
        self.width = last.in_features
        self.body.set_submodule(path, nn.Identity())
        if isinstance(pretrained, str):
            self._load(pretrained, dropped=f"{path}.")
        if small_stem:
            if type(self.body).__name__ != "ResNet":
                raise UserError(f"model.small_stem is for ResNets and ResNeXts, not {name}; set it to false")
            self.body.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
            self.body.maxpool = nn.Identity()
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.mean, self.std = (
            nn.Buffer(255 * torch.tensor(values).view(3, 1, 1), persistent=False)
            for values in (IMAGENET_MEAN, IMAGENET_STD)
        )

    def _load(self, source: str, dropped: str) -> None:
        weights = {key: tensor for key, tensor in _read_weights(source).items() if not key.startswith(dropped)}
        try:
            self.body.load_state_dict(weights)
        except RuntimeError as error:
            raise UserError(f"the weights in {source} do not fit torchvision's {self.name}: {error!s:.300}") from error

    def forward(self, pixels: Tensor) -> Tensor:
        images = (pixels.permute(0, 3, 1, 2) - self.mean) / self.std
        if self.resize not in (None, images.shape[2]):
            images = nn.functional.interpolate(images, self.resize, mode="bilinear", antialias=True)
        return self.body(images)

    @torch.no_grad()
    def check_size(self, image_size: int) -> None:
        """Refuse now, with advice, a size that would fail in the first step."""
        was_training = self.training
        try:
            self.eval()(torch.zeros(1, image_size, image_size, 3, dtype=torch.uint8, device=self.mean.device))
        except (RuntimeError, AssertionError) as error:
            size = self.resize or image_size
            raise UserError(
                f"{self.name} cannot read images of {size} pixels ({error}); try model.resize=224"
            ) from error
        finally:
            self.train(was_training)
