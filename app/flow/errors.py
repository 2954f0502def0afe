"""Failures of a flow's definition, and of its transactions."""

import copy

from app.errors import GraphkilnError, ModelError
from app.integrity import DamagedFileError
from app.workers.errors import DeviceDownError, DiskFullError, explained

MOST_PROBLEMS = 100


class FlowError(ModelError):
    """The definition is not a flow that can run."""

    code = "invalid_flow"

    @classmethod
    def listing(cls, problems: list[str], code: str | None = None) -> "FlowError":
        distinct = list(dict.fromkeys(problems))
        more = ["There are more problems."] * (len(problems) > MOST_PROBLEMS)
        return cls("\n".join(distinct[:MOST_PROBLEMS] + more), code)


def combined(errors: list[GraphkilnError]) -> GraphkilnError:
    """One error for all. It is no FlowError if only the server's present state is at fault."""
    listed = FlowError.listing([error.detail for error in errors], errors[0].code)
    if all(
        isinstance(error, DamagedFileError | DeviceDownError | DiskFullError) for error in errors
    ):
        return type(errors[0])(listed.detail)
    return listed


def at_stage(stage: str, error: Exception) -> GraphkilnError:
    """The same kind of error, with the stage's name."""
    known = copy.copy(explained(error))
    known.detail = f"Stage {stage!r}: {known.detail}"
    known.args = (known.detail,)
    return known
