"""Errors that a user can correct. Their messages are shown without a traceback."""


class FaultlineError(Exception):
    """An operation failed; the message gives the cause and the remedy."""


class UsageError(FaultlineError, ValueError):
    """A setting or an argument is invalid."""


class ImageError(FaultlineError):
    """One image cannot be inspected."""


class TooLargeError(ImageError):
    """An input exceeds a documented limit."""


class ModelError(FaultlineError):
    """A model directory or its backbone's weights cannot be used."""


class NotFoundError(FaultlineError):
    """A category, version or result does not exist."""


class StorageError(FaultlineError):
    """A read or a write failed on a disk or in a bucket."""


def describe_error(error: BaseException) -> str:
    """Returns one line for a summary or an error row."""
    return str(error) if isinstance(error, FaultlineError) else f"{type(error).__name__}: {error}"
