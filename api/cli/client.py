"""Calls a server, and turns what goes wrong into a message and an exit code."""

import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Annotated, Any
from urllib.parse import quote

import httpx
import typer

from api.cli.terminal import Exit, fail, printable, progress_bar

DEFAULT_URL = "http://127.0.0.1:8000"

ServerOption = Annotated[
    str,
    typer.Option("--url", envvar="GRAPHKILN_URL", help="The server. Its token is GRAPHKILN_TOKEN."),
]
GraphArgument = Annotated[
    str, typer.Argument(help="A graph of the default session, or SESSION:GRAPH.")
]

_CONNECT_SECONDS = 10
_PAGE = 1000
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_EXITS = {401: Exit.NOT_ALLOWED, 403: Exit.NOT_ALLOWED, 404: Exit.NOT_FOUND}


class RefusedError(Exception):
    """The server said no, or a job failed."""

    def __init__(
        self, detail: str, code: Exit = Exit.FAILED, problem_code: str | None = None
    ) -> None:
        super().__init__(detail)
        self.code = code
        self.problem_code = problem_code


def path_of(name: str, kind: str = "graphs") -> str:
    session, colon, own = name.rpartition(":")
    if not own.strip(".") or (colon and not session.strip(".")):
        fail(f"{name!r} is not a name.", Exit.USAGE)
    return f"/sessions/{quote(session or 'default', safe='')}/{kind}/{quote(own, safe='')}"


class Client:
    """Its paths are those under /api/v1."""

    def __init__(self, url: str) -> None:
        base = httpx.URL(f"{'' if '://' in url else 'http://'}{url.rstrip('/')}/api/v1")
        token = os.environ.get("GRAPHKILN_TOKEN", "").strip()
        self.http = httpx.Client(
            base_url=base,
            headers={b"authorization": f"Bearer {token}".encode()} if token else None,
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            trust_env=base.host not in _LOOPBACK,
        )

    def close(self) -> None:
        self.http.close()

    def call(self, method: str, path: str, **details: Any) -> httpx.Response:
        return checked(self.http.request(method, path, **details))

    def get(self, path: str, **params: Any) -> Any:
        return self.call("GET", path, params=params).json()

    def items(self, path: str) -> list[Any]:
        """All pages of a list."""
        found: list[Any] = []
        while True:
            page = self.get(path, offset=len(found), limit=_PAGE)
            found += page["items"]
            if not page["items"] or len(found) >= page["total"]:
                return found

    def finish(self, job: dict[str, Any]) -> dict[str, Any]:
        """Wait for a job behind a progress bar. Only one that succeeded is returned."""
        subject = f"{job['kind']} {job['graph']}"
        with progress_bar() as bar, self.http.stream("GET", f"/jobs/{job['id']}/events") as events:
            task = bar.add_task(subject, total=1)
            for line in checked(events).iter_lines():
                if line.startswith("data:"):
                    job = json.loads(line.removeprefix("data:"))
                    stage = printable(f"{subject}: {job['stage'] or job['state']}")
                    bar.update(task, completed=job["progress"], description=stage)
        if job["error"]:
            raise RefusedError(f"The {job['kind']} job failed: {job['error']['detail']}")
        if job["state"] != "succeeded":
            raise RefusedError(f"The {job['kind']} job {job['id']} is {job['state']}.")
        return job


def checked(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    try:
        problem = json.loads(response.read())
        detail, problem_code = problem["detail"], problem.get("code")
    except (ValueError, KeyError, TypeError):
        detail = f"{response.url} answered {response.status_code} {response.reason_phrase}."
        problem_code = None
    if response.status_code == httpx.codes.UNAUTHORIZED:
        detail = "The server wants its token. Set GRAPHKILN_TOKEN to it."
    raise RefusedError(detail, _EXITS.get(response.status_code, Exit.FAILED), problem_code)


@contextmanager
def connected(url: str) -> Iterator[Client]:
    """A failure inside ends the command."""
    try:
        with closing(Client(url)) as client:
            yield client
    except RefusedError as error:
        fail(str(error), error.code)
    except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
        fail(f"{url} is not the address of a server: {error}", Exit.USAGE)
    except httpx.TransportError as error:
        advice = "Start one with `graphkiln serve`, or give --url."
        fail(f"Cannot reach a server at {url} ({error}). {advice}", Exit.UNREACHABLE)
    except json.JSONDecodeError:
        fail(f"What answers at {url} is not a Graphkiln server.", Exit.UNREACHABLE)
    except BrokenPipeError:
        raise
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}." if error.filename else str(error))
