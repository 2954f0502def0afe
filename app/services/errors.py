"""Failures that come from the state of the service, not from a model or its inputs."""

from app.errors import GraphkilnError


class RequestError(GraphkilnError):
    """The request itself is malformed."""

    code = "invalid_request"


class ConflictError(GraphkilnError):
    """The call does not fit the state that its subject is in."""

    code = "conflict"


class CompileError(GraphkilnError):
    """The compile that the caller waited for failed. The code is that of its cause."""


class TooLargeError(GraphkilnError):
    code = "too_large"


class BusyError(GraphkilnError):
    """A queue is full; the same request may succeed in a moment."""

    code = "queue_full"


class DeadlineError(GraphkilnError):
    code = "deadline_exceeded"


class StartError(GraphkilnError):
    """The server cannot start."""
