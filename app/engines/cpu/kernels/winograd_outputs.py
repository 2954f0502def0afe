"""Turns the products of a Winograd patch into outputs that are within the error tolerance."""

from app.engines.cpu.emit.function import Variable
from app.engines.cpu.emit.values import F32, I1, I64, Type, Value
from app.engines.cpu.kernels.winograd_fallback import DirectRow, OutputRecheck
from app.engines.cpu.kernels.winograd_guard import WinogradGuard


class PatchOutputs:
    """The outputs of one patch for one panel of filters, as [output pixel, column of the panel]."""

    def __init__(
        self, guard: WinogradGuard, pixels: Value, direct_weights: Value, table: Value
    ) -> None:
        """`pixels` holds the input pixels' addresses. The last two arguments are the panel's."""
        self._guard, self._tile, self._transform = guard, guard.tile, guard.transform
        self._pixels, self._direct_weights, self._table = pixels, direct_weights, table
        self._function = function = pixels.function
        count = self._transform.outputs**2
        self._outputs, self._squared_errors = (
            function.allocate(guard.tile.type, count * guard.tile.vectors) for _ in range(2)
        )
        # Each output pixel has a 64-bit mask of failed checks, with whole bytes for each vector.
        self._failures = function.allocate(I64, count)
        self._mask_bits = max(guard.tile.lanes, 8)

    def compute(
        self, products: Value, squares: Value, position_stride: int, statistics: Value
    ) -> None:
        """Compute and check every output. Those that fail are left to `finish_pixel`."""
        self._failures.store(self._function.constant(Type("i64", self._transform.outputs**2), 0))
        self._function.either(
            self._guard.needs_direct_sums(statistics),
            self._compute_directly,
            lambda: self._transform_products(products, squares, position_stride, statistics),
        )

    def finish_pixel(self, row: Value, column: Value) -> Value:
        """Recheck the failed outputs of one pixel, and return the address of all its outputs."""
        function, tile, size = self._function, self._tile, self._transform.size
        pixel_index = row * self._transform.outputs + column
        outputs, squared_errors = (
            buffer.offset(pixel_index * tile.width)
            for buffer in (self._outputs, self._squared_errors)
        )
        remaining = Variable(self._failures.offset(pixel_index, "i64").load(I64))
        with function.repeat() as leave_if:
            leave_if(remaining.value.equals(0))
            bit = function.call(I64, "llvm.cttz.i64", remaining.value, function.constant(I1, 1))
            filter_index = bit // self._mask_bits * tile.lanes + bit % self._mask_bits
            function.call_shared(
                OutputRecheck(tile.lanes, self._guard.depth, size),
                self._pixels.offset(row * size + column, "ptr"),
                self._get_filter(filter_index),
                self._guard.compute_required_sum(
                    squared_errors.offset(filter_index).load(F32), self._table.offset(filter_index)
                ),
                outputs.offset(filter_index),
            )
            remaining.value &= remaining.value - 1
        return outputs

    def _get_filter(self, index: Value) -> Value:
        return self._direct_weights.offset(index * (9 * self._guard.depth))

    def _compute_directly(self) -> None:
        function, tile, side = self._function, self._tile, self._transform.outputs
        direct_row = DirectRow(tile, self._guard.depth, side)
        with (
            function.loop(tile.width, 0, direct_row.filter_count) as filter_index,
            function.loop(side) as row,
        ):
            function.call_shared(
                direct_row,
                self._pixels.offset(row * self._transform.size, "ptr"),
                self._get_filter(filter_index),
                self._outputs.offset(row * (side * tile.width) + filter_index),
            )

    def _transform_products(
        self, products: Value, squares: Value, position_stride: int, statistics: Value
    ) -> None:
        tile, transform, guard = self._tile, self._transform, self._guard
        size, side = transform.size, transform.outputs
        with self._function.loop(tile.vectors) as vector:
            start, table, squared_errors, outputs = (
                buffer.offset(vector * tile.lanes)
                for buffer in (products, self._table, self._squared_errors, self._outputs)
            )
            failures = self._failures.offset(vector, f"i{self._mask_bits}")

            def load_product(position: int) -> Value:
                return start.offset(position * position_stride).load(tile.type)

            guard.store_squared_errors(squares, position_stride, statistics, table, squared_errors)
            rows = [
                transform.apply_to_products([load_product(row * size + n) for n in range(size)])
                for row in range(size)
            ]
            for column, values in enumerate(zip(*rows, strict=True)):
                for row, value in enumerate(transform.apply_to_products(values)):
                    index = row * side + column
                    output, failed = guard.check_output(
                        value, index, statistics, table, squared_errors
                    )
                    outputs.offset(index * tile.width).store(output)
                    mask = failed.as_type(Type(f"i{tile.lanes}"))
                    if tile.lanes < self._mask_bits:
                        mask = mask.convert("zext", f"i{self._mask_bits}")
                    failures.offset(index, "i64").store(mask)
