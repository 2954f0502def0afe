"""HTTP at the ASGI level: reading a bounded body and writing a reply."""

import asyncio
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Send

from app.services.errors import BusyError, RequestError, TooLargeError

Headers = Mapping[bytes, bytes]

JSON = b"application/json"


class Reply(NamedTuple):
    body: bytes
    content_type: bytes = JSON
    status: int = 200
    headers: Sequence[tuple[bytes, bytes]] = ()

    async def send(self, send: Send, *more_headers: tuple[bytes, bytes]) -> None:
        length = b"%d" % len(self.body)
        headers = [(b"content-type", self.content_type), (b"content-length", length), *self.headers]
        headers += more_headers
        await send({"type": "http.response.start", "status": self.status, "headers": headers})
        await send({"type": "http.response.body", "body": self.body})

    def response(self) -> Response:
        headers = {name.decode(): value.decode() for name, value in self.headers}
        return Response(self.body, self.status, headers, self.content_type.decode())


class Backlog:
    """The bytes of all requests that are still being received or decoded, which no queue counts."""

    def __init__(self, limit: float = math.inf) -> None:
        self._limit = limit
        self._bytes = 0

    @contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that adds bytes. A request that is alone is never refused."""
        own = 0

        def add(size: int) -> None:
            nonlocal own
            if self._bytes > own and self._bytes + size > self._limit:
                raise BusyError(
                    f"Requests that are still arriving hold {self._bytes:,} bytes "
                    "(GRAPHKILN_MAX_QUEUED_BYTES). Try again shortly."
                )
            own, self._bytes = own + size, self._bytes + size

        try:
            yield add
        finally:
            self._bytes -= own


class SizeLimit(NamedTuple):
    bytes: int
    setting: str
    backlog: Backlog = Backlog()
    pixels: int | None = None
    """Of all its pictures."""

    def check(self, size: int) -> None:
        if size > self.bytes:
            raise TooLargeError(f"The request is over {self.bytes:,} bytes ({self.setting}).")


async def read_body(receive: Receive, headers: Headers, limit: SizeLimit) -> bytes:
    """The whole body, decompressed, and within `limit` both before and after."""
    limit.check(int(headers.get(b"content-length", 0)))
    body, more = _piece(await receive())
    limit.check(len(body))
    encoding = headers.get(b"content-encoding", b"identity")
    if not more and encoding == b"identity":
        return body
    with limit.backlog.share() as count:
        pieces, size = [body], len(body)
        count(size)
        while more:
            piece, more = _piece(await receive())
            limit.check(size := size + len(piece))
            count(len(piece))
            pieces.append(piece)
        body = b"".join(pieces)
        pieces.clear()
        if encoding == b"identity":
            return body
        return await asyncio.to_thread(_decompress, body, encoding.lower(), limit)


def _piece(message: Message) -> tuple[bytes, bool]:
    """Some of a body, and whether more is to come."""
    if message["type"] == "http.disconnect":
        raise ClientDisconnect
    return message.get("body", b""), message.get("more_body", False)


def _decompress(body: bytes, encoding: bytes, limit: SizeLimit) -> bytes:
    name = encoding.decode("latin-1")
    if name not in ("gzip", "deflate"):
        raise RequestError(f"Content-Encoding may be gzip or deflate, not {name!r:.40}.")
    stream = zlib.decompressobj(zlib.MAX_WBITS + (16 if name == "gzip" else 0))
    try:
        content = stream.decompress(body, limit.bytes + 1)
    except zlib.error as error:
        raise RequestError(f"The body is not valid {name}: {error}") from None
    limit.check(len(content))
    if not stream.eof or stream.unused_data:
        raise RequestError(f"The body is not one whole {name} stream.")
    return content
