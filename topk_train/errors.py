"""Errors that the command line shows as one message, without a traceback."""


class UserError(ValueError):
    """A mistake in the user's input or settings. The message gives the cause and the fix."""


class DivergenceError(UserError):
    """Training produced a loss or a score that is not finite."""


class RowError(UserError):
    """A bad input in one row of a batch. A caller that knows where the batch came from can say which row that is."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(row, cause)
        self.row, self.cause = row, cause

    def __str__(self) -> str:
        return f"row {self.row}: {self.cause}"
