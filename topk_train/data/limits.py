"""Sizes above real use. Input beyond them is refused before anything is allocated for it."""

MAX_LINE_BYTES = 1 << 24
MAX_FEATURES = 100_000_000
MAX_LABELS = 100_000_000
MAX_DENSE_WIDTH = 1_000_000
MAX_RECORD_KEYS = 10_000  # Every key of a list of records becomes a whole column.
MAX_MATRIX_ROWS = 1_000_000_000
MAX_LABEL_NUMBER = 2**31 - 1  # Without a declared label set a number is only a name, so it costs no memory.
