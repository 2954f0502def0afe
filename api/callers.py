"""What the holder of a run token may do: run models, read their signatures and its own results."""

import re
from dataclasses import dataclass

import msgspec

from api.problems import ForbiddenError
from app.errors import NotFoundError
from app.services.job_table import Job
from app.services.run_requests import RunRequest

_MODEL = r"/v2/models/(?!stats$)[^/]+(/versions/[^/]+)?"
_GRAPH = r"/api/v1/sessions/[^/]+/graphs/[^/]+"
_FLOW = r"/api/v1/sessions/[^/]+/flows/[^/]+"
_JOB = r"/api/v1/jobs/[^/]+"
_ALLOWED = {
    "GET": re.compile(rf"/v2|{_MODEL}(/ready|/config)?|{_GRAPH}|{_JOB}(/outputs|/events)?"),
    "POST": re.compile(rf"{_MODEL}/infer|{_GRAPH}/runs?|{_FLOW}/run|{_JOB}/cancel"),
}


@dataclass(frozen=True)
class Caller:
    runner: str | None = None
    """Stands for the run token that the request came with; None for full access."""

    def check_route(self, method: str, path: str) -> None:
        if self.runner and not (method in _ALLOWED and _ALLOWED[method].fullmatch(path)):
            raise _needs_full_token("do anything but run models and read their signatures")

    def confine(self, request: RunRequest) -> RunRequest:
        """Keeps a run away from the data of other callers."""
        if not self.runner:
            return request
        if request.is_wired:
            raise _needs_full_token("use regions or streams, which all callers share")
        if request.sequence_id is None:
            return request
        return msgspec.structs.replace(request, sequence_id=f"{self.runner}/{request.sequence_id}")

    def check_job(self, job: Job) -> None:
        if self.runner and job.arguments.get("runner") != self.runner:
            raise NotFoundError(f"This token has queued no job {job.id!r}.", "job_not_found")


def _needs_full_token(what: str) -> ForbiddenError:
    return ForbiddenError(f"A run token cannot {what}. Use the server's main token.", "run_only")
