"""What `effort=quick|normal|thorough` changes: the size and length of the first stage, and the work on the second."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    """One level of effort.

    Attributes:
        epoch_factor: Multiplies the automatic number of epochs.
        light_from_rows: From so many training rows, a bag that a second stage will follow is a light one. That stage
            makes up for nearly all that a smaller and shorter first stage loses.
        light_dim: The most dimensions of a light bag.
        light_epochs: Its epochs.
        network_steps: The most steps of the second stage's networks.
        held_out_rows: With fewer validation rows than half of this, folds of the training rows make up this many.
        index_from_labels: With fewer labels, search is exact, and no time goes into trying an index.
    """

    epoch_factor: float
    light_from_rows: float
    light_dim: int
    light_epochs: float
    network_steps: int
    held_out_rows: int
    index_from_labels: int = 0


EFFORTS = {
    "quick": Effort(
        1 / 3, 2000, light_dim=64, light_epochs=0.5, network_steps=120, held_out_rows=200, index_from_labels=250_000
    ),
    "normal": Effort(1, 5000, light_dim=256, light_epochs=3, network_steps=400, held_out_rows=1000),
    "thorough": Effort(1.5, float("inf"), light_dim=0, light_epochs=0, network_steps=1200, held_out_rows=10_000),
}
