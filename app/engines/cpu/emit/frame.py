"""How a kernel is called: `kernel(regions, arguments, begin, end, scratch)`.

It does the units of work from `begin` up to `end`. `arguments` holds its size symbols, the number
of threads, and then a (region, byte offset) pair for each operand. `regions` holds addresses.
"""

from app.compiler.engine import THREADS
from app.compiler.kernel import Kernel
from app.engines.cpu.emit.function import Module
from app.engines.cpu.emit.values import I64, POINTER, Value
from app.engines.cpu.target import Target

WORKSPACE_REGION = 1
"""It starts with the error record, and each thread's scratch follows."""
ERROR_WORDS = 3
"""The failed site plus 1, the value at fault, and the limit that it broke (-1 for a divisor)."""
SCRATCH_HEADER = 64
"""Bytes. The first word is -1 when a thread starts on a task, and is the kernel's to change."""


class Frame:
    def __init__(self, module: Module, name: str, kernel: Kernel, target: Target) -> None:
        self.kernel, self.target = kernel, target
        self.function = module.function(name, (POINTER, POINTER, I64, I64, POINTER))
        self._regions, self._arguments, self.begin, self.end, self.memo = self.function.parameters
        self._operands: dict[int, Value] = {}
        with self.function.at_entry():
            names = (*kernel.symbols, str(THREADS))
            self.symbols = {name: self._argument(number) for number, name in enumerate(names)}
            self.scratch = self.memo.offset(SCRATCH_HEADER, "i8")

    def _argument(self, number: int) -> Value:
        return self._arguments.offset(number, "i64").load(I64)

    def operand(self, number: int) -> Value:
        if number not in self._operands:
            with self.function.at_entry():
                at = len(self.symbols) + 2 * number
                region = self._regions.offset(self._argument(at), "ptr").load(POINTER)
                self._operands[number] = region.offset(self._argument(at + 1), "i8")
        return self._operands[number]

    def report(self, site: int, value: Value, limit: Value) -> None:
        """Fail this run once the task is done. The kernel goes on, with a harmless value."""
        record = self._regions.offset(WORKSPACE_REGION, "ptr").load(POINTER)
        for word, content in enumerate((self.function.integer(site + 1), value, limit)):
            record.offset(word, "i64").store(content)
