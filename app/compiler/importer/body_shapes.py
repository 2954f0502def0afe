"""Records the shapes in a loop's body as formulas, for a loop that runs no iteration."""

from typing import TYPE_CHECKING

from app.compiler.folding import sizes_of
from app.compiler.formulas import FormulaTable
from app.compiler.sizes import Shape, Size, bounds, symbol
from app.compiler.slices import SliceStart
from app.compiler.variant import PortPattern, SliceShapes, SymbolSource

if TYPE_CHECKING:
    from app.compiler.importer.tracing import Traced


def record_shapes(start: SliceStart, traced: "Traced") -> SliceShapes:
    """The shapes of the slice from `start`. A size that no formula gives is recorded as 0."""
    table, simplify = FormulaTable(), traced.builder.sizes.simplify
    port_names = tuple(port.name for port in start.ports)
    native = {name: t for name, t in zip(port_names, traced.ports.patterns, strict=True) if t}
    native |= {name: native[port] for name, port in traced.aliases.items() if port in native}
    native |= {name: node.type for name, node in traced.graph.outputs.items()}
    sources = [
        SymbolSource(str(b.symbol), b.port, b.position, b.from_value, *bounds(b.symbol))
        for b in traced.ports.bindings
    ]
    by_label: dict[str, Size] = {}
    for index, port in enumerate(start.ports):  # tensors of strings, say, have no symbols yet
        for axis, label in enumerate(port.shape or ()):
            if isinstance(label, str) and port.name not in native:
                by_label[label] = size = symbol(f"port {index} axis {axis}")
                sources.append(SymbolSource(str(size), index, axis, False, *bounds(size)))
    by_label |= {str(simplify(size)): size for tensor in native.values() for size in tensor.shape}

    def add_formulas(sizes: Shape) -> tuple[int, ...]:
        return table.add_all(map(simplify, sizes))

    results = {}
    for name, port in traced.described.items():  # the host engine's results have only labels
        if port.shape is not None:
            shape = tuple(n if isinstance(n, int) else by_label.get(n or "", 0) for n in port.shape)
            results[name] = PortPattern(port.dtype, add_formulas(shape), None)
    for name, tensor in native.items():
        values = sizes_of(node) if (node := traced.graph.outputs.get(name)) else None
        slots = None if values is None else add_formulas(tuple(values.flat))
        results[name] = PortPattern(tensor.dtype.name, add_formulas(tensor.shape), slots)
    results = {name: pattern for name, pattern in results.items() if name not in port_names}
    return SliceShapes(port_names, tuple(sources), tuple(table.formulas), results, traced.loops)
