"""LLVM functions with structured control flow: `with function.loop(n) as i:`.

Only generated names and numbers reach the text, never a string from a model.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from app.engines.cpu.emit.values import I64, POINTER, Integer, Type, Value

VOID = Type("void")


class Module:
    def __init__(self) -> None:
        self.functions: list[Function] = []
        self.declarations: dict[str, str] = {}
        self.subroutines: dict[Hashable, str] = {}

    def function(self, name: str, parameters: Sequence[Type], result: Type = VOID) -> Function:
        self.functions.append(Function(self, name, parameters, result))
        return self.functions[-1]

    def __str__(self) -> str:
        defined = {function.name for function in self.functions}
        declared = [text for name, text in self.declarations.items() if name not in defined]
        # Without the width, LLVM splits 512-bit vectors in two on processors that prefer 256.
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" }'
        return "\n".join([*declared, *map(str, self.functions), attributes])


class Variable:
    """A value that loops and branches may change."""

    def __init__(self, initial: Value) -> None:
        self._type = initial.type
        self._place = initial.function.allocate(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._place.function.emit(self._type, f"load {self._type}, {self._place}")

    @value.setter
    def value(self, new: Value) -> None:
        self._place.function.do(f"store {new.spread(self._type.lanes)}, {self._place}")


class Function:
    def __init__(self, module: Module, name: str, parameters: Sequence[Type], result: Type) -> None:
        self.module, self.name, self._result = module, name, result
        self.parameters = [Value(self, kind, f"%p{n}") for n, kind in enumerate(parameters)]
        self._numbers = itertools.count()
        self._entry: list[str] = []
        self._body: list[str] = []
        self._lines = self._body
        self._callees: set[str] = set()
        self.blocks = [0]
        """The branches and loops that the next instruction is inside."""

    def __str__(self) -> str:
        linkage = "internal " * (self.name in self.module.subroutines.values())
        parameters = ", ".join(map(str, self.parameters))
        head = f"define {linkage}{self._result} @{self.name}({parameters}) #0 {{"
        tail = "ret void" if self._result == VOID else "unreachable"
        return "\n".join([head, *self._entry, *self._body, tail, "}"])

    def listing(self) -> list[str]:
        """Its text, and that of the subroutines which it reaches."""
        callees = (each for each in self.module.functions if each.name in self._callees)
        return [str(self), *dict.fromkeys(text for each in callees for text in each.listing())]

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def emit(self, kind: Type, instruction: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return Value(self, kind, name, 0 if self._lines is self._entry else self.blocks[-1])

    def constant(self, kind: Type, number: float) -> Value:
        return Value(self, kind, kind.constant(number))

    def integer(self, number: Integer) -> Value:
        return number if isinstance(number, Value) else self.constant(I64, number)

    def vector(self, kind: Type, numbers: Iterable[float]) -> Value:
        lanes = (str(self.constant(Type(kind.element), number)) for number in numbers)
        return Value(self, kind, f"<{', '.join(lanes)}>")

    def lane_numbers(self, lanes: int, element: str = "i64") -> Value:
        return self.vector(Type(element, lanes), range(lanes))

    def first_lanes(self, count: Integer, lanes: int) -> Value | None:
        """A mask with the first `count` lanes on; None if that is known to be all."""
        if isinstance(count, int) and count >= lanes:
            return None
        few = self.integer(count).at_most(lanes).at_least(0).convert("trunc", "i32")
        return self.lane_numbers(lanes, "i32") < few

    def call(
        self, result: Type, callee: str | Value, *arguments: Value, signature: str = ""
    ) -> Value:
        """`signature` lists the parameters, and is needed only for a variadic function."""
        signature = signature or ", ".join(str(argument.type) for argument in arguments)
        if isinstance(callee, str):
            self.module.declarations[callee] = f"declare {result} @{callee}({signature})"
        name = f"@{callee}" if isinstance(callee, str) else callee.text
        instruction = f"call {result} ({signature}) {name}({', '.join(map(str, arguments))})"
        if result != VOID:
            return self.emit(result, instruction)
        self.do(instruction)
        return Value(self, VOID, "")

    def call_shared(self, body: Callable[..., None], *arguments: Integer) -> None:
        """Run `body(*arguments)` as a subroutine, which a module compiles once for equal bodies."""
        values, names = list(map(self.integer, arguments)), self.module.subroutines
        if body not in names:
            names[body] = f"subroutine{len(names)}"
            body(*self.module.function(names[body], [value.type for value in values]).parameters)
        self._callees.add(names[body])
        self.call(VOID, names[body], *values)

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """What is emitted here runs once, first, and is visible everywhere."""
        outer, self._lines = self._lines, self._entry
        yield
        self._lines = outer

    def allocate(self, kind: Type, count: int = 1) -> Value:
        with self.at_entry():
            return self.emit(
                POINTER, f"alloca {kind}, i64 {count}, align 64" if count > 1 else f"alloca {kind}"
            )

    def hidden_zero(self, element: str) -> Value:
        """An integer 0 that LLVM cannot see through."""
        place = self.allocate(kind := Type(element))
        with self.at_entry():
            self.do(f"store volatile {kind} 0, {place}")
            return self.emit(kind, f"load volatile {kind}, {place}")

    @contextmanager
    def _block(self) -> Iterator[None]:
        self.blocks.append(next(self._numbers) + 1)
        yield
        self.blocks.pop()

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(count)]

    @contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        if condition is True:
            yield
            return
        then, after = self._labels(2)
        test = "i1 false" if condition is False else condition
        self.do(f"br {test}, label %{then}, label %{after}\n{then}:")
        with self._block():
            yield
        self.do(f"br label %{after}\n{after}:")

    def either(
        self, condition: Value | bool, then: Callable[[], None], otherwise: Callable[[], None]
    ) -> None:
        if isinstance(condition, bool):
            (then if condition else otherwise)()
            return
        yes, no, after = self._labels(3)
        self.do(f"br {condition}, label %{yes}, label %{no}\n{yes}:")
        with self._block():
            then()
        self.do(f"br label %{after}\n{no}:")
        with self._block():
            otherwise()
        self.do(f"br label %{after}\n{after}:")

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. It gives a function that leaves the loop if its argument holds."""
        top, after = self._labels(2)

        def leave_if(condition: Value) -> None:
            (stay,) = self._labels(1)
            self.do(f"br {condition}, label %{after}, label %{stay}\n{stay}:")

        self.do(f"br label %{top}\n{top}:")
        with self._block():
            yield leave_if
        self.do(f"br label %{top}\n{after}:")

    @contextmanager
    def loop(self, stop: Integer, start: Integer = 0, step: Integer = 1) -> Iterator[Value]:
        counter = Variable(self.integer(start))
        with self.repeat() as leave_if:
            index = counter.value
            leave_if(index >= stop)
            yield index
            counter.value = index.binary("add nsw", step)

    def finish(self, result: Value | None = None) -> None:
        """Return from the function."""
        (dead,) = self._labels(1)
        self.do(f"ret {'void' if result is None else result}\n{dead}:")
