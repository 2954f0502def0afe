"""An HTTP/1.1 connection, with two changes to uvicorn's.

It can send a reply's head and body in one system call: uvicorn writes them apart, and for a small
model the second write costs as much as the run. And it serves a request that offers a protocol
upgrade, whose body httptools would skip, as an ordinary one.
"""

import asyncio
import sys
from typing import Any, cast, override

from httptools import HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

JOIN_WRITES = "join_writes"
"""The key, in a request's ASGI state, of a function that makes the next two writes one."""

_WORTH_COPYING_BYTES = 64 * 1024


class _JoiningTransport:
    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._joining = False
        self._head = b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def join_writes(self) -> None:
        self._joining = True

    def write(self, data: bytes) -> None:
        if self._joining:
            self._joining, self._head = False, data
        elif self._head and len(data) > _WORTH_COPYING_BYTES:
            self._transport.writelines((self._head, data))
            self._head = b""
        else:
            self._transport.write(self._head + data)
            self._head = b""


class Connection(HttpToolsProtocol):
    """Declines upgrades, as RFC 9110 section 7.8 allows, by parsing the head again without one.

    It uses uvicorn's hooks for WebSockets, which only an upgrade reaches. Overriding the parser's
    callbacks instead would cost every request about 1 µs.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        joining = _JoiningTransport(transport)
        super().connection_made(cast(asyncio.Transport, joining))
        self.app_state = {JOIN_WRITES: joining.join_writes}
        self._body_offset: int | None = None

    @override
    def data_received(self, data: bytes | memoryview) -> None:
        HttpToolsProtocol.data_received(self, data)
        while self._body_offset is not None:
            data = self._encode_head_without_upgrade() + data[self._body_offset :]
            self._body_offset = None
            # The old parser has ended the message, and ignores all data if it said `close`.
            self.parser = HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's
            HttpToolsProtocol.data_received(self, data)

    @override
    def _should_upgrade(self) -> bool:
        """True makes uvicorn start no request, and call `handle_websocket_upgrade` instead."""
        return self.parser.get_method() != b"CONNECT"

    @override
    def handle_websocket_upgrade(self) -> None:
        upgrade = sys.exception()
        assert isinstance(upgrade, HttpParserUpgrade)
        self._body_offset = upgrade.args[0]

    def _encode_head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([*lines, b"", b""])
