"""The array that `Predictor.encode` returns for a model with a second stage."""

from typing import Any

import numpy as np

from topk_train.models.reranking.source import RowContent


class VectorsWithContent(np.ndarray):
    """The encoder's (rows, dim) vectors, which carry along what the second stage reads of those rows.

    The content follows a choice of whole rows, by slice, index array, mask or `np.split`, and a copy or a pickle.
    Any other result has none, since its vectors may no longer be those of the rows.

    Example:
        >>> vectors = with_content(np.eye(3), RowContent(texts=["a", "b", "c"]))
        >>> content_of(np.split(vectors, [1])[1]).texts, content_of(vectors * 2)
        (['b', 'c'], None)
    """

    content: RowContent | None = None

    def __getitem__(self, index: Any) -> Any:
        result = super().__getitem__(index)
        parts = index if isinstance(index, tuple) else (index,)
        keeps_columns = all(part is Ellipsis or (isinstance(part, slice) and part == slice(None)) for part in parts[1:])
        if self.content is not None and parts and keeps_columns and np.shape(result)[1:] == self.shape[1:]:
            result.content = self.content.take(np.arange(len(self))[parts[0]].reshape(-1))
        return result

    def __array_wrap__(self, array: np.ndarray, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array  # Arithmetic gives plain arrays and numbers.

    def swapaxes(self, axis1: Any, axis2: Any) -> Any:
        # np.split swaps axis 0 with itself, before and after it slices.
        return self if axis1 == axis2 == 0 else super().swapaxes(axis1, axis2)

    def copy(self, order: Any = "C") -> Any:
        return with_content(np.array(self, order=order), self.content)

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return with_content, (np.asarray(self), self.content)


def with_content(vectors: np.ndarray, content: RowContent | None) -> VectorsWithContent:
    """A view of `vectors` that carries `content`."""
    view = vectors.view(VectorsWithContent)
    view.content = content
    return view


def content_of(vectors: Any) -> RowContent | None:
    """What `vectors` carry, or None for a plain array."""
    return vectors.content if isinstance(vectors, VectorsWithContent) else None
