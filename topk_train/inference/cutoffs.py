"""Which cut-offs a model's loss aimed at, and the note for a user who asks for another."""

from typing import Any

LOSSES_WITH_CUTOFFS = ("lk", "lk_ranked", "lk_smooth", "lk_sparse", "l2", "l3", "l4")


def trained_cutoffs(loss: dict[str, Any], model_k: int) -> list[int] | None:
    """Each j for which the loss aimed at the best j labels as a set.

    Returns None for a loss that aims at the whole ranking, as cross-entropy does, and for one that we do not know.

    Example:
        >>> trained_cutoffs({"name": "lk_ranked", "top1_weight": 0.5}, 5)
        [1, 5]
    """
    if loss.get("name") not in LOSSES_WITH_CUTOFFS:
        return None
    k = loss.get("k", model_k)
    if loss.get("rank_weights"):
        return [cutoff for cutoff, weight in enumerate(loss["rank_weights"], start=1) if weight > 0]
    top1_weight = loss.get("top1_weight", 0.5) if loss["name"] == "lk_ranked" else 0
    return sorted({cutoff for cutoff, weight in [(1, top1_weight), (k, 1 - top1_weight)] if weight > 0})


def other_cutoff_note(loss: dict[str, Any], model_k: int, k: int) -> str | None:
    """What to tell a user who asks for the top `k`, or None if the loss serves that cut-off."""
    cutoffs = trained_cutoffs(loss, model_k)
    if cutoffs is None or k in cutoffs:
        return None
    advice = f"train with k={k}"
    if k < model_k:
        change_of_loss = "" if loss["name"] == "lk_ranked" else "use loss=lk_ranked and "
        advice += f", or {change_of_loss}give place {k} a weight in loss.rank_weights"
    aims = " and ".join(f"the top {cutoff}" for cutoff in cutoffs)
    return f"Note: {loss['name']} aimed at {aims}. A top {k} works, but is not what it promises; for that, {advice}."
