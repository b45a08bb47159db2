"""Errors that the command line shows as one message, without a traceback."""


class UserError(ValueError):
    """A mistake in the user's input or settings. The message gives the cause and the fix."""


class DivergenceError(UserError):
    """Training produced a loss or a score that is not finite."""
