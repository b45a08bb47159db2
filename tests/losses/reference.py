"""The losses by their definitions: sorts and autograd, sharing no code with the package."""

import torch

from topk_train import losses

K = 3
SURROGATES = {
    "lk": losses.Lk(K),
    "lk_ranked": losses.Lk(K, [0.25, 0.25, 0.5]),
    "lk_sparse": losses.QuadraticLk(K, 0.5),
    "lk_smooth": losses.EntropyLk(K, 0.5),
    "l2": losses.L2(K),
    "l3": losses.L3(K),
    "l4": losses.L4(K),
    "cross_entropy": losses.CrossEntropy(),
    "bce": losses.BinaryCrossEntropy(),
}


def _bisect(falling, low, high):
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if falling(middle) > 0 else (low, middle)
    return low


def _residual(u, k):
    plain = u.detach().numpy()
    t = _bisect(lambda t: (plain - t).clip(0, 1).sum() - k, plain.min() - 2, plain.max())
    return u - (u.detach() - t).clamp(0, 1)


def single_label_loss(surrogate, u, y):
    """`u` is one row of float64 scores; -inf removes a label."""
    one_hot = torch.eye(len(u), dtype=u.dtype)[y][u != -torch.inf]
    u = u[u != -torch.inf]
    true, name, k = u @ one_hot, surrogate.name, surrogate.k
    if name in ("lk", "lk_ranked"):
        weights = surrogate.rank_weights or [0] * (k - 1) + [1]
        m = torch.arange(1, len(u) + 1, dtype=u.dtype)
        bonus = sum(weight * (1 - j / m).clamp(min=0) for j, weight in enumerate(weights, 1))
        return (u.sort(descending=True).values.cumsum(0) / m + bonus).max() - true
    if name == "lk_smooth":
        return 1 + surrogate.smoothing * (_residual(u, k) / surrogate.smoothing).logsumexp(0) - true
    if name == "lk_sparse":
        r, epsilon = _residual(u, k), surrogate.smoothing
        plain = r.detach().numpy()
        s = _bisect(lambda s: (plain - s).clip(0).sum() - epsilon, plain.max() - epsilon, plain.max())
        p = (r.detach() - s).clamp(min=0) / epsilon
        return 1 + p @ r + epsilon * (1 - p @ p) / 2 - true
    if name == "cross_entropy":
        return u.logsumexp(0) - true
    k = min(k, len(u) - 1)
    if k == 0:
        return 0 * true
    margins = 1 - true + (u[one_hot == 0] if name == "l4" else u - one_hot).topk(k).values
    return margins.relu().mean() if name == "l3" else margins.mean().relu()


def row_losses(surrogate, scores, target):
    """The mean over each row's labels; `target` is (rows, labels), padded with negative ids."""
    rows = []
    for u, labels in zip(scores, target.reshape(len(scores), -1).tolist(), strict=True):
        labels = [label for label in labels if label >= 0]
        if not labels:
            rows.append(u.new_zeros(()))
        elif surrogate.name == "bce":
            hot, left = torch.eye(len(u), dtype=u.dtype)[labels].sum(0), u != -torch.inf
            rows.append(torch.nn.functional.binary_cross_entropy_with_logits(u[left], hot[left], reduction="sum"))
        else:
            rows.append(sum(single_label_loss(surrogate, u, y) for y in labels) / len(labels))
    return torch.stack(rows)


def random_target(rows, labels, generator, most=3):
    """Rows with 0 to `most` distinct labels."""
    ids = torch.rand(rows, labels, generator=generator).argsort(dim=1)[:, :most]
    return ids.where(torch.arange(most) < (torch.arange(rows)[:, None] + 1) % (most + 1), -100)


def value_and_gradients(function, *tensors):
    """The row losses, and the gradients of a sum with a different weight on each row."""
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    loss = function(*leaves)
    gradients = torch.autograd.grad(loss @ torch.linspace(0.5, 2, len(loss), dtype=loss.dtype), leaves)
    return loss.detach(), *(gradient.to_dense() for gradient in gradients)
