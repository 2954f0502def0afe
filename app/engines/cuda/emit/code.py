"""The body of a Triton function, as lines of text in which equal values are computed once."""

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager


class Code:
    """A value is the name of a variable, or the digits of an integer."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._known: ChainMap[str, str] = ChainMap()

    def line(self, text: str) -> None:
        self.lines.append("    " * len(self._known.maps) + text)

    def variable(self, text: str) -> str:
        """A new name. Use it for a value that changes, or that depends on one which does."""
        name = f"v{len(self.lines)}"
        self.line(f"{name} = {text}")
        return name

    def let(self, text: str) -> str:
        if text.isidentifier():
            return text
        if text not in self._known:
            self._known[text] = self.variable(text)
        return self._known[text]

    @contextmanager
    def loop(self, count: str, unrolled: bool = False) -> Iterator[str]:
        """A loop of one step is left out, so that what it loads is known afterwards."""
        if count == "1":
            yield "0"
            return
        step = f"n{len(self.lines)}"
        self.line(f"for {step} in {'tl.static_range' if unrolled else 'range'}({count}):")
        self._known = self._known.new_child()
        yield self.variable(step)  # a tensor, also when unrolled or interpreted
        self._known = self._known.parents
