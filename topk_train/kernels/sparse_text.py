"""Parses lines such as `3,7 0:0.5 12:1`. `data.reading.formats.sparse_lines.parse_plainly` is its plain twin."""

from typing import Any

import numpy as np
from numba import njit

TAB, NEWLINE, SPACE, PLUS, COMMA, MINUS, POINT, ZERO, NINE, COLON, UPPER_E, LOWER_E = b"\t\n +,-.09:Ee"
_MAX_ID = 2**31 - 1
_MAX_DIGITS = 10**17  # Later digits cannot change a float32.
_POWERS = 10.0 ** np.arange(64)
_LARGEST = float(np.finfo(np.float32).max)


@njit(inline="always")
def _whole_number(data: np.ndarray, at: int) -> tuple[int, int]:
    """The digits at `at` as a number, or -1 if there are none or it is too large; and where they end."""
    start, number = at, 0
    while ZERO <= data[at] <= NINE and number <= _MAX_ID:
        number = number * 10 + (data[at] - ZERO)
        at += 1
    return (number if at > start and number <= _MAX_ID else -1), at


@njit(inline="always")
def _sign(data: np.ndarray, at: int) -> tuple[int, int]:
    return (-1 if data[at] == MINUS else 1), (at + 1 if data[at] == MINUS or data[at] == PLUS else at)


@njit(inline="always")
def _decimal(data: np.ndarray, at: int) -> tuple[float, int]:
    """The decimal number at `at`, or NaN if it is malformed or extreme; and where it ends."""
    sign, at = _sign(data, at)
    digits, exponent, has_digits, after_point = 0, 0, False, False
    while True:
        if ZERO <= data[at] <= NINE:
            has_digits = True
            if digits < _MAX_DIGITS:
                digits = digits * 10 + (data[at] - ZERO)
                exponent -= after_point
            elif not after_point:
                exponent += 1
        elif data[at] == POINT and not after_point:
            after_point = True
        else:
            break
        at += 1
    if data[at] == LOWER_E or data[at] == UPPER_E:
        power_sign, at = _sign(data, at + 1)
        power, at = _whole_number(data, at)
        has_digits = has_digits and power >= 0
        exponent += power_sign * power
    if not has_digits or abs(exponent) >= len(_POWERS):
        return np.nan, at
    return sign * (digits * _POWERS[exponent] if exponent >= 0 else digits / _POWERS[-exponent]), at


def _compiled(function: Any) -> Any:
    """Cached on disk, if numba finds a folder that it may write to. `jit.cached` would import torch."""
    try:
        return njit(cache=True, nogil=True)(function)
    except RuntimeError:
        return njit(nogil=True)(function)


@_compiled
def parse_block(data: np.ndarray, empty_lines_are_rows: bool) -> tuple:
    """Whether all of `data` was understood; the labels' offsets and numbers; the features' offsets, ids and values.

    `data` must be empty or end in a newline, which is what stops every scan.
    """
    lines = commas = colons = 0
    for byte in data:
        lines += byte == NEWLINE
        commas += byte == COMMA
        colons += byte == COLON
    label_offsets, offsets = np.zeros(lines + 1, np.int64), np.zeros(lines + 1, np.int64)
    labels, ids, values = np.empty(lines + commas, np.int32), np.empty(colons, np.int32), np.empty(colons, np.float32)
    at = rows = num_labels = num_ids = 0
    is_tidy, is_empty, label_may_follow = len(data) == 0 or data[-1] == NEWLINE, True, True
    while is_tidy and at < len(data):
        if data[at] == SPACE or data[at] == TAB:
            at += 1
        elif data[at] == NEWLINE:
            if empty_lines_are_rows or not is_empty:
                rows += 1
                label_offsets[rows], offsets[rows] = num_labels, num_ids
            at, is_empty, label_may_follow = at + 1, True, True
        else:
            sign, start = _sign(data, at)
            has_sign = start > at
            number, at = _whole_number(data, start)
            if number >= 0 and data[at] == COLON:
                value, at = _decimal(data, at + 1)
                ids[num_ids], values[num_ids] = number, value
                num_ids += 1
                is_tidy = abs(value) <= _LARGEST and not has_sign and data[at] <= SPACE
                label_may_follow = False
            elif number >= 0 and label_may_follow:
                labels[num_labels] = sign * number
                num_labels += 1
                label_may_follow = data[at] == COMMA
                at += label_may_follow
                # In `1,2:3` the comma joins a label to a pair, which the plain parser refuses.
                is_tidy = data[at] <= SPACE or (label_may_follow and data[_whole_number(data, at)[1]] != COLON)
            else:
                is_tidy = False
            is_empty = False
    return is_tidy, label_offsets[: rows + 1], labels[:num_labels], offsets[: rows + 1], ids[:num_ids], values[:num_ids]
