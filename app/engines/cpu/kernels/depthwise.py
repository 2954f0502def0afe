"""Convolutions with one filter for each channel. Channels run across the lanes."""

from collections.abc import Mapping

import numpy as np

from app.compiler.dtypes import Array
from app.compiler.expressions import counter
from app.compiler.kernel import Kernel, start_of
from app.compiler.primitives.windows import Convolution
from app.compiler.sizes import Size, ceil_divide, product, substitute, unravel
from app.engines.cpu.emit.frame import Frame
from app.engines.cpu.emit.function import Variable
from app.engines.cpu.emit.scope import Scope
from app.engines.cpu.emit.values import POINTER, Integer, Type, Value
from app.engines.cpu.emit.vectors import vector_loop
from app.engines.cpu.kernels.base import Epilogue, Generator, flattened
from app.engines.cpu.kernels.error_bound import MAX_BLOCK_STEPS
from app.engines.cpu.kernels.panels import pack_constant
from app.engines.cpu.target import Target


class DepthwiseConvolution(Generator):
    """A unit is one line of the output, taken a few neighbouring positions at a time.

    For each such block a table lists the address of every input position, or of zeros where the
    window reaches into the padding. So the loop over channels has no special case for borders.
    """

    def __init__(self, kernel: Kernel, target: Target) -> None:
        assert kernel.core and isinstance(kernel.core.primitive, Convolution)
        self._geometry = geometry = kernel.core.primitive.geometry
        self._x, self._weights = kernel.core.operands
        image, self._channel, *leading, self._position = kernel.loops
        self._line, variables = flattened("line", [image, *leading])
        self._epilogue, self._lanes = Epilogue(kernel, variables), target.lanes
        self._zeros = len(kernel.operands)
        length = self._position.extent
        self._block = (
            8
            if not isinstance(length, int)
            else min((8, 7, 6), key=lambda n: -length % n + 0.1 * (8 - n))
        )
        self._block = min(self._block, length) if isinstance(length, int) else self._block
        # The positions on the last axis that a block reads, counted from its first window's start.
        self._columns = sorted(
            {
                n * geometry.strides[-1] + t * geometry.dilations[-1]
                for n in range(self._block)
                for t in range(geometry.taps[-1])
            }
        )
        self._tap_row = counter("taps", product(geometry.taps[:-1]))
        at: tuple[Size, ...] = (*(loop.variable for loop in leading), self._position.variable)
        source = geometry.source(at, (*unravel(self._tap_row.variable, geometry.taps[:-1]), 0))
        self._source = tuple(substitute(size, variables) for size in source)
        self._start = substitute(start_of(self._x, (image.variable, 0, *source)), variables)
        self._blocks = ceil_divide(length, self._block)
        self.units = self._line.extent * self._blocks
        self.flops = 4 * product((*(loop.extent for loop in kernel.loops), *geometry.taps))
        self.description = f"depthwise, {self._block} positions x {self._lanes} channels"

    def pack(self, constants: Mapping[int, Array]) -> Mapping[int, Array]:
        weights = constants[self._weights.operand]
        taps = weights.reshape(len(weights), -1).T
        zeros = np.zeros(len(weights), np.float32)
        return {self._weights.operand: pack_constant(taps, self._lanes), self._zeros: zeros}

    def emit(self, frame: Frame) -> None:
        function, outer = frame.function, Scope(frame)
        tap_rows, blocks = self._tap_row.extent, outer.size(self._blocks)
        assert isinstance(tap_rows, int)
        table = function.allocate(POINTER, tap_rows * len(self._columns))
        outer.hoist(self._epilogue.value)
        with function.loop(frame.end, frame.begin) as unit:
            line, first = (
                outer.nested({self._line.name: unit // blocks}),
                unit % blocks * self._block,
            )
            with function.loop(tap_rows) as tap_row:
                scope = line.nested({self._tap_row.name: tap_row, self._position.name: first})
                self._list_addresses(scope, table.offset(tap_row * len(self._columns), "ptr"))
            vector_loop(
                function,
                outer.size(self._channel.extent),
                (self._lanes, self._lanes),
                lambda channel, _, mask: self._convolve(line, table, first, channel, mask),
            )

    def _list_addresses(self, scope: Scope, table: Value) -> None:
        *leading, (column, width) = zip(
            map(scope.index, self._source), map(scope.size, self._x.shape[2:]), strict=True
        )
        start = scope.frame.operand(self._x.operand).offset(scope.size(self._start))
        for number, step in enumerate(self._columns):
            inside = (column + step).within(width)
            for index, extent in leading:
                inside &= index.within(extent)
            address = start.offset(step * scope.size(self._x.strides[-1]))
            table.offset(number, "ptr").store(
                inside.select(address, scope.frame.operand(self._zeros))
            )

    def _convolve(
        self, scope: Scope, table: Value, first: Value, channel: Integer, mask: Value | None
    ) -> None:
        function, geometry, kind = scope.function, self._geometry, Type("float", self._lanes)
        taps = geometry.taps[-1]
        weights = scope.frame.operand(self._weights.operand).offset(
            channel * int(np.prod(geometry.taps))
        )
        sums = [Variable(function.constant(kind, 0)) for _ in range(self._block)]
        is_long = int(np.prod(geometry.taps)) > MAX_BLOCK_STEPS
        totals = [Variable(total.value) for total in sums] if is_long else sums

        def end_block() -> None:
            for total, block_sum in zip(totals, sums, strict=True):
                total.value += block_sum.value
                block_sum.value = function.constant(kind, 0)

        with function.loop(scope.size(self._tap_row.extent)) as tap_row:
            filters = [
                weights.offset((tap_row * taps + t) * self._lanes).load(kind) for t in range(taps)
            ]
            for number, step in enumerate(self._columns):
                address = table.offset(tap_row * len(self._columns) + number, "ptr").load(POINTER)
                value = address.offset(channel).load(kind, mask)
                for n, total in enumerate(sums):
                    tap, rest = divmod(step - n * geometry.strides[-1], geometry.dilations[-1])
                    if not rest and 0 <= tap < taps:
                        total.value = value.multiply_add(filters[tap], total.value)
                if is_long and (step == self._columns[-1] or (number + 1) % MAX_BLOCK_STEPS == 0):
                    end_block()
        length = scope.size(self._position.extent)
        for n, total in enumerate(totals):
            always = n == 0 or (
                isinstance(length, int) and n < (length % self._block or self._block)
            )
            with function.when(always or first + n < length):
                inner = scope.nested({self._position.name: first + n})
                self._epilogue.finish(inner, self._channel, channel, total.value, mask)
