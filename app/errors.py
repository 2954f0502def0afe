"""Errors whose cause lies with the caller, shared by every layer."""


class GraphkilnError(Exception):
    """A failure with a stable `code` and a `detail` that names the cause and the remedy."""

    code = "error"

    def __init__(self, detail: str, code: str | None = None) -> None:
        super().__init__(detail)
        self.detail = detail
        if code is not None:
            self.code = code


class ModelError(GraphkilnError):
    """The uploaded files are not a model that can run."""

    code = "invalid_model"


class OptionError(GraphkilnError):
    """An option is malformed, or does not fit the model."""

    code = "invalid_option"


class InputError(GraphkilnError):
    """A request's tensors do not fit the model."""

    code = "invalid_input"


class RunError(GraphkilnError):
    """A node could not compute its result from this request's values."""

    code = "run_failed"


class NotFoundError(GraphkilnError):
    """The named thing does not exist."""

    code = "not_found"


class LimitError(GraphkilnError):
    """The work needs more time or memory than the operator allows."""

    code = "limit_exceeded"
