import json
import urllib.error

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file

from tests.runs import run
from topk_train import Predictor
from topk_train.data.featurizers.base import load_featurizer, save_featurizer
from topk_train.data.featurizers.image_network import ImageNetwork
from topk_train.data.sets.image_sets import ImageSet, image_dataset
from topk_train.errors import UserError
from topk_train.models.encoder import build_encoder
from topk_train.models.encoders._pixels import augment
from topk_train.models.encoders.small_cnn import SmallCnn, whitening_filters
from topk_train.models.encoders.torchvision import TorchvisionEncoder
from topk_train.models.encoders.torchvision_frozen import FrozenTorchvisionEncoder
from topk_train.models.inputs import Inputs, to_inputs

PIXELS = np.random.default_rng(0).integers(256, size=(12, 16, 16, 3), dtype=np.uint8)
DATASET = image_dataset({"train": ImageSet(PIXELS, np.arange(12) % 3, "")}, "abc", 0.25, None)
TINY = "shufflenet_v2_x0_5"


@pytest.fixture(scope="module", params=["small_cnn", "resnet18"])
def encoder(request):
    torch.manual_seed(0)
    if request.param == "small_cnn":
        return SmallCnn.for_dataset(DATASET, width=4, dim=8)[0]
    return TorchvisionEncoder.for_dataset(DATASET, name="resnet18", small_stem=True, resize=8)[0]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """A torchvision classifier with fitted norms, and its weights' file."""
    torch.manual_seed(0)
    network = torchvision.models.get_model(TINY)
    for module in network.modules():
        module.momentum = 1.0
    network(torch.randn(8, 3, 32, 32))
    path = tmp_path_factory.mktemp("weights") / "model.safetensors"
    save_file(network.state_dict(), path)
    return network.eval(), str(path)


def test_augmentation_draws_every_shift_and_mirror_and_nothing_else():
    padded = np.pad(PIXELS[0], [(1, 1), (1, 1), (0, 0)], mode="reflect")
    crops = [padded[y : y + 16, x : x + 16] for y in range(3) for x in range(3)]
    torch.manual_seed(0)
    for flip, views in [(False, crops), (True, crops + [crop[:, ::-1] for crop in crops])]:
        drawn = augment(torch.from_numpy(PIXELS[[0] * 300]), 1, flip).numpy()
        assert {image.tobytes() for image in drawn} == {view.tobytes() for view in views}


def test_whitening_decorrelates_patches():
    pixels = torch.from_numpy(PIXELS)
    outputs = torch.conv2d((pixels / 255 - 0.5).permute(0, 3, 1, 2), whitening_filters(pixels), stride=4)
    outputs = outputs.transpose(0, 1).flatten(1)
    assert torch.allclose(outputs @ outputs.T / outputs.shape[1], torch.eye(32), atol=0.02)


def test_training_is_random_by_the_seed_alone(encoder):
    def encode(seed):
        torch.manual_seed(seed)
        return encoder.train()(to_inputs(DATASET.val.features))

    assert torch.equal(encode(0), encode(0))
    assert not torch.equal(encode(0), encode(1))


@pytest.mark.parametrize("rows", [0, 1])
def test_a_tiny_batch_gives_every_weight_a_gradient(encoder, rows):
    encoder.train().zero_grad()
    output = encoder(Inputs(dense=torch.from_numpy(PIXELS[:rows])))
    output.sum().backward()
    assert output.shape == (rows, encoder.dim)
    assert all(weight.grad.isfinite().all() for weight in encoder.parameters())
    assert all(module.training for module in encoder.modules())


def test_a_rebuilt_encoder_answers_alike_for_a_row_alone_or_mirrored(encoder):
    rebuilt = build_encoder(json.loads(json.dumps(encoder.spec())))
    rebuilt.load_state_dict(encoder.state_dict())
    pixels = torch.from_numpy(PIXELS[:3])
    expected = encoder.eval()(Inputs(dense=pixels))
    assert torch.allclose(rebuilt.eval()(Inputs(dense=pixels[1:2].flip(2))), expected[1], atol=1e-4)
    assert not torch.allclose(expected[0], expected[1], atol=1e-4)


@pytest.mark.parametrize("source", ["file", "hub", "torchvision"])
def test_pretrained_features_are_those_of_the_classifier(classifier, source, monkeypatch):
    network, path = classifier
    if source == "hub":
        hub = pytest.importorskip("huggingface_hub")
        monkeypatch.setattr(hub, "hf_hub_download", lambda *name: {("a/b.c", "model.safetensors"): path}[name])
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: network.state_dict())
    pretrained = {"file": path, "hub": "a/b.c", "torchvision": True}[source]
    encoder, _ = TorchvisionEncoder.for_dataset(DATASET, name=TINY, pretrained=pretrained, flip=False)
    pixels = torch.from_numpy(PIXELS[:2])
    preset = torchvision.models.get_model_weights(TINY).DEFAULT.transforms(crop_size=16, resize_size=16)
    expected = network(preset(pixels.permute(0, 3, 1, 2)))
    assert torch.allclose(network.fc(encoder.eval()(Inputs(dense=pixels))), expected, atol=1e-3)
    assert "pretrained" not in encoder.spec()


def test_frozen_features_are_cached_and_match_the_saved_featurizer(classifier, tmp_path, monkeypatch):
    options = {"name": TINY, "pretrained": classifier[1], "resize": 32, "device": "cpu", "scale": 2.0}
    encoder, dataset = FrozenTorchvisionEncoder.for_dataset(DATASET, **options)
    outputs = encoder(to_inputs(dataset.train.features))
    assert outputs.mean(0).abs().max() < 1e-4
    assert outputs.square().sum(1).mean() == pytest.approx(4, rel=1e-3)

    loaded = load_featurizer(tmp_path / "saved", save_featurizer(dataset.featurizer, tmp_path / "saved"))
    assert np.allclose(loaded.transform(PIXELS[9:]).dense, dataset.val.features.dense, atol=1e-5)
    monkeypatch.delattr(type(loaded), "embed")
    _, again = FrozenTorchvisionEncoder.for_dataset(DATASET, **options)
    assert np.array_equal(again.train.features.dense, dataset.train.features.dense)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "resnet19"}, "resnet18"),
        ({"name": TINY, "small_stem": True}, "for ResNets"),
        ({"name": TINY, "shift": 16}, "model.shift"),
        ({"name": TINY, "pretrained": "missing.pth"}, "safetensors file"),
        ({"name": "densenet121"}, "try model.resize"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(UserError, match=message):
        TorchvisionEncoder.for_dataset(DATASET, **options)


def test_weights_of_another_network_or_out_of_reach_are_explained(classifier, monkeypatch):
    with pytest.raises(UserError, match="do not fit"):
        ImageNetwork("mobilenet_v3_small", None, pretrained=classifier[1])

    def offline(*_, **__):
        raise urllib.error.URLError("no network")

    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", offline)
    with pytest.raises(UserError, match="no network.*put https.*checkpoints"):
        ImageNetwork(TINY, None, pretrained=True)


@pytest.mark.parametrize("experiment", ["lk_cifar", "lk_cifar_probe"])
def test_a_recipe_learns_class_folders_and_predicts_from_bytes(experiment, classifier, tmp_path):
    names = ["red", "green", "blue"]
    for index, pixels in enumerate(np.concatenate([PIXELS, 255 - PIXELS]) // 16):
        pixels[..., index % 3] += 200
        (tmp_path / "train" / names[index % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "train" / names[index % 3] / f"{index}.png")
    model = {
        "lk_cifar": ["model.width=4", "model.dim=16"],
        "lk_cifar_probe": [f"model.name={TINY}", f"model.pretrained='{classifier[1]}'", "model.resize=32"],
    }
    data = ["data=images", f"data.root='{tmp_path}'", "data.image_size=16", "k=1", "trainer.max_epochs=20"]
    once = "trainer.check_val_every_n_epoch=20"
    run(tmp_path / "run", f"experiment={experiment}", *data, *model[experiment], once, save_model=True)
    files = [(tmp_path / "train" / name / f"{index}.png").read_bytes() for index, name in enumerate(names)]
    assert [answer.labels[0] for answer in Predictor.load(tmp_path / "run" / "model").predict(files, k=1)] == names
