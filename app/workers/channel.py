"""Packets of messages over a local socket. Large tensors travel beside them, in shared memory."""

import array
import errno
import os
import select
import socket
import time
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import msgspec

from app.workers import blocks
from app.workers.messages import Message
from app.workers.tensors import Tensor
from app.workers.undeliverable import make_failure_message

_INLINE_BYTES = 96 * 1024
"""Copying so much through the socket takes less time than mapping it."""
_MOST_BLOCKS = 64
_DESCRIPTOR_SPACE = socket.CMSG_SPACE(_MOST_BLOCKS * array.array("i").itemsize)
_TRUNCATED = int(socket.MSG_CTRUNC)
_NO_DATA = memoryview(b"")

_encode = msgspec.msgpack.Encoder().encode


class Packet(NamedTuple):
    body: bytes
    large: dict[tuple[int, int], memoryview]
    """The data that `body` lacks, by the index of its message and of its tensor."""


class _Place(NamedTuple):
    message: int
    tensor: int
    block: int
    start: int
    size: int


class _Envelope(NamedTuple):
    places: list[_Place]
    body: memoryview


_open_envelope = msgspec.msgpack.Decoder(_Envelope).decode


def socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


@cache
def _tensor_field(kind: type[Message]) -> str | None:
    lists = (list[Tensor], list[Tensor] | None)
    return next((each.name for each in msgspec.structs.fields(kind) if each.type in lists), None)


def tensors_of(message: Message) -> list[Tensor]:
    """Its own list, if it has any."""
    field = _tensor_field(type(message))
    return (field and getattr(message, field)) or []


def with_tensors(message: Message, tensors: list[Tensor]) -> Message:
    return msgspec.structs.replace(message, **{_tensor_field(type(message)) or "": tensors})


def encode_packet(messages: Sequence[Message]) -> Packet:
    large: dict[tuple[int, int], memoryview] = {}
    sent = list(messages)
    for index, message in enumerate(messages):
        tensors = tensors_of(message)
        for tensor in tensors:
            if len(tensor.data) >= _INLINE_BYTES:
                sent[index] = with_tensors(message, _emptied(tensors, index, large))
                break
    return Packet(_encode(sent), large)


def _emptied(
    tensors: list[Tensor], message: int, large: dict[tuple[int, int], memoryview]
) -> list[Tensor]:
    emptied = list(tensors)
    for index, tensor in enumerate(tensors):
        if isinstance(tensor.data, memoryview) and len(tensor.data) >= _INLINE_BYTES:
            large[message, index] = tensor.data
            emptied[index] = msgspec.structs.replace(tensor, data=_NO_DATA)
    return emptied


class Channel[Incoming]:
    """One end. A packet is sent whole or not at all, so threads may send without a lock."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        self.socket = connection
        self._incoming = incoming
        self._decode = msgspec.msgpack.Decoder(list[incoming]).decode
        self._pool = blocks.Pool()

    def close(self) -> None:
        self.socket.close()
        self._pool.close()

    def send(self, messages: Sequence[Message]) -> None:
        """On a blocking socket. A response that cannot be sent is replaced by its failure."""
        try:
            self.send_packet(encode_packet(messages))
        except ConnectionError:
            raise
        except Exception as error:
            for message in messages:
                self.send([message if len(messages) > 1 else make_failure_message(message, error)])

    def send_packet(self, packet: Packet) -> None:
        """Data that came in a block is passed on as that block. The rest goes in a new one."""
        if not packet.large and len(packet.body) <= _INLINE_BYTES:
            self.socket.send(packet.body)
            return
        numbers: dict[int, int] = {}
        places, parts, end = [], [], 0
        for key, data in packet.large.items():
            if (found := blocks.locate(data)) and len(numbers) < _MOST_BLOCKS - 1:
                number = numbers.setdefault(found[0].descriptor, len(numbers))
                places.append(_Place(*key, number, found[1], len(data)))
            else:
                places.append(_Place(*key, -1, end, len(data)))
                parts.append(data)
                end += blocks.aligned(len(data))
        envelope = _encode(_Envelope(places, memoryview(packet.body)))
        if len(envelope) > _INLINE_BYTES:  # The socket gets only its span in the new block.
            parts.append(memoryview(envelope))
            envelope = b"@%d,%d" % (end, end + len(envelope))
        lent = [self._pool.lend(parts)] if parts else []
        try:
            socket.send_fds(self.socket, [envelope], [*numbers, *lent])
        finally:
            for descriptor in lent:
                os.close(descriptor)

    def linger(self, seconds: float) -> bool:
        """Whether a packet comes so soon. It keeps its core awake, but yields it to others."""
        end, arrival = time.perf_counter() + seconds, select.poll()
        arrival.register(self.socket, select.POLLIN)
        while time.perf_counter() < end:
            if arrival.poll(0):
                return True
            os.sched_yield()
        return False

    def receive(self) -> list[Incoming]:
        """The next packet, whose tensors are views of it. Raises EOFError once the peer is gone."""
        try:
            packet, attached, flags, _ = self.socket.recvmsg(
                _INLINE_BYTES, _DESCRIPTOR_SPACE, socket.MSG_CMSG_CLOEXEC
            )
        except ConnectionResetError:
            # Reported once if the peer left packets unread; what it sent is still to be had.
            return self.receive()
        if not packet:
            raise EOFError
        if not attached and not flags & _TRUNCATED:
            return self._decode(packet)
        descriptors = [number for *_, data in attached for number in array.array("i", data)]
        try:
            views = blocks.map_blocks(descriptors)
            if flags & _TRUNCATED:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        except OSError as error:
            if packet.startswith(b"@"):  # The messages themselves were in a block.
                raise
            return self._unpack_without_blocks(packet, error)
        return self._unpack(packet, views)

    def _unpack_without_blocks(self, packet: bytes, error: OSError) -> list[Incoming]:
        """Fail the messages whose tensors were in the blocks, and return the others."""
        locations, body = _open_envelope(packet)
        incomplete = {location.message for location in locations}
        received = []
        for index, message in enumerate(self._decode(body)):
            if index in incomplete:
                message = make_failure_message(message, error)
            if isinstance(message, self._incoming):
                received.append(message)
            else:
                self.send([message])
        return received

    def _unpack(self, packet: bytes, views: list[memoryview]) -> list[Incoming]:
        crowded, envelope = blocks.is_crowded(), memoryview(packet)
        if packet.startswith(b"@"):
            start, end = map(int, packet[1:].split(b","))
            envelope = _private(views[-1][start:end]) if crowded else views[-1][start:end]
        places, body = _open_envelope(envelope)
        messages: list[Any] = self._decode(body)
        for place in places:
            message: Message = messages[place.message]
            data = views[place.block][place.start : place.start + place.size]
            tensors = tensors_of(message)
            tensors[place.tensor] = msgspec.structs.replace(
                tensors[place.tensor], data=_private(data) if crowded else data
            )
        return messages


def _private(data: memoryview) -> memoryview:
    return memoryview(bytes(data))
