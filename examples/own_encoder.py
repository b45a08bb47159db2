"""Trains an encoder of your own on texts, saves it, and loads it again.

`python examples/own_encoder.py` passes it in as a module. The command line takes it by name:

    export PYTHONPATH=examples
    python -m topk_train data=files data.train=data/samples/kitchen.csv k=2 output_dir=outputs/gated \\
        +model._target_=own_encoder.GatedBag model.dim=32
    python -m topk_train serve model_dir=outputs/gated/model allow_imports=own_encoder
"""

import tempfile

from torch import Tensor, nn

from topk_train import Predictor, TrainConfig, fit, from_arrays


class GatedBag(nn.Module):
    """Sums a text's word vectors, and lets half of the sum gate the other half."""

    def __init__(self, num_features: int, dim: int = 64) -> None:
        super().__init__()
        self.words = nn.EmbeddingBag(num_features, 2 * dim, mode="sum")

    def forward(self, ids: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
        return nn.functional.glu(self.words(ids, offsets, weights))


def main() -> list[str]:
    dataset = from_arrays(["green tea", "black ink", "oak desk"] * 20, ["drink", "pen", "wood"] * 20)
    model = fit(TrainConfig(k=1), dataset, encoder=GatedBag(dataset.num_features))
    with tempfile.TemporaryDirectory() as folder:
        model.save(folder)
        # A saved model holds weights and no code, so you supply the module again.
        predictor = Predictor.load(folder, encoder=GatedBag(dataset.num_features))
        return [prediction.labels[0] for prediction in predictor.predict(["green tea", "oak desk"])]


if __name__ == "__main__":
    print(main())
