"""What replaces a message that cannot be transferred, so that only its own request fails."""

import msgspec

from app.workers import function_messages, messages
from app.workers.errors import Fault, TransferError
from app.workers.messages import Message

_PREFIX = "A message between the server and a worker could not be transferred."


def make_failure_message(message: Message, error: Exception) -> Message:
    """Return the message that reports `error` to whoever waits for `message` or its response.

    The result is a response, which goes to the requester, except for `Apply`: a function's process
    responds in order, so it is sent the fault and returns it. Raises `error` if `message` belongs
    to no single request, or is itself such a replacement.
    """
    previous_fault = getattr(message, "fault", None)
    if previous_fault and previous_fault.detail.startswith(_PREFIX):
        raise error
    if isinstance(message, messages.Call | messages.Reply):
        return messages.CallFailed(message.id, _make_fault(error))
    if isinstance(message, messages.ToCompiler | messages.FromCompiler):
        if not isinstance(message, messages.Progress):
            return messages.TaskFailed(_make_fault(error))
    elif isinstance(message, function_messages.Apply):
        return msgspec.structs.replace(message, inputs=None, fault=_make_fault(error))
    elif isinstance(message, function_messages.Applied | function_messages.Invoked):
        return msgspec.structs.replace(message, outputs=[], fault=_make_fault(error))
    raise error


def _make_fault(error: Exception) -> Fault:
    if isinstance(error, OSError | MemoryError):
        return Fault.of(TransferError(f"{_PREFIX} {type(error).__name__}: {error}"))
    cause = Fault.of(error)
    # The cause may quote the very text that could not be encoded.
    detail = cause.detail.encode(errors="backslashreplace").decode()
    return Fault(cause.kind, cause.code, f"{_PREFIX} {detail}")
