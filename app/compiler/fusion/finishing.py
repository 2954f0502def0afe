"""Turns a finished group into a kernel, with as few loops as will do."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from app.compiler.expressions import Expression, Load, Loop, Reduction, reindex, rewrite, walk
from app.compiler.fusion.group import Group
from app.compiler.kernel import Kernel
from app.compiler.sizes import Size, bounds, stride_of, symbol, terms


def finish(group: Group) -> Kernel:
    # The store's address and the value are rewritten as one, so that they stay in step.
    both = _answered(Expression(group.value.dtype, (group.target, group.value), ()), group)
    operands = tuple(node.dtype for node in group.operands)
    if group.core:
        loops = tuple(group.core_loops)
        both = reindex(both, group.inverse)
        independent = len(loops)
    else:
        nested = group.nested_loops()
        split = min([len(nested) - group.ordered, *map(len, group.rows)])
        both = rewrite(both, _merge_reduction)
        outer, both = _merged(nested[:split], both)
        inner, both = _merged(nested[split:], both)
        loops, independent = (*outer, *inner), len(outer)
    target, value = both.arguments
    assert isinstance(target, Load)
    return Kernel(operands, loops, target, value, group.core, independent, bool(group.ordered))


def without_starts(
    kernel: Kernel, constants: Container[int], step: int
) -> tuple[Kernel, dict[str, int]]:
    """The kernel with a symbol for where it starts in each operand, and the symbols' values.

    Kernels that differ only in that, such as the parts of a concatenation, then share their code.
    A symbol counts in units of `step` elements.
    """
    starts: dict[str, int] = {}

    def general(operand: int, offset: Size) -> Size:
        start, name = dict(terms(offset)).get((), 0) // step, f"_start{operand}"
        if start <= 0 or operand in constants:
            return offset
        return offset + (symbol(name, 0, 2**62 // step) - starts.setdefault(name, start)) * step

    def rule(part: Expression) -> Expression:
        if not isinstance(part, Load):
            return part
        return part.rebuilt(part.arguments, (general(part.operand, part.sizes[0]), *part.sizes[1:]))

    both = Expression(kernel.value.dtype, (kernel.target, kernel.value), ())
    (target, value), core = rewrite(both, rule).arguments, kernel.core
    assert isinstance(target, Load)
    if core:
        moved = (replace(x, offset=general(x.operand, x.offset)) for x in core.operands)
        core = replace(core, operands=tuple(moved))
    return replace(kernel, target=target, value=value, core=core) if starts else kernel, starts


def _answered(root: Expression, group: Group) -> Expression:
    """The expression with each request replaced by what it became."""
    done: dict[Expression, Expression] = {}

    def resolve(old: Expression) -> Expression:
        if old not in done:
            if old in group.answers:
                done[old] = resolve(group.answers[old])
            else:
                done[old] = old.rebuilt(tuple(map(resolve, old.arguments)), old.sizes)
        return done[old]

    return resolve(root)


def _merge_reduction(step: Expression) -> Expression:
    if not isinstance(step, Reduction) or len(step.variables) == 1:
        return step
    (body,) = step.arguments
    loops, body = _merged(_by_falling_stride(step.loops, body), body)
    extents, variables = tuple(x.extent for x in loops), tuple(x.variable for x in loops)
    return replace(step, arguments=(body,), sizes=extents, variables=variables)


def _by_falling_stride(loops: Sequence[Loop], body: Expression) -> list[Loop]:
    """A loop that walks adjacent elements goes innermost."""
    loads = [step for step in walk(body) if isinstance(step, Load)]
    return sorted(loops, key=lambda loop: any(stride_of(x.sizes[0], loop.name) == 1 for x in loads))


def _merged(loops: Sequence[Loop], root: Expression) -> tuple[list[Loop], Expression]:
    """Join neighbouring loops that every index walks through as one."""
    kept: list[Loop] = []
    for loop in loops:
        sizes = (size for step in walk(root) for size in step.sizes)
        if kept and _count_as_one(kept[-1], loop, sizes):
            outer = kept.pop()
            extent = outer.extent * loop.extent
            joined = Loop(symbol(f"{loop.name}_", 0, bounds(extent)[1]), extent)
            root = reindex(root, {outer.name: 0, loop.name: joined.variable})
            kept.append(joined)
        else:
            kept.append(loop)
    return kept, root


def _count_as_one(outer: Loop, inner: Loop, sizes: Iterable[Size]) -> bool:
    for size in sizes:
        slow, fast = stride_of(size, outer.name), stride_of(size, inner.name)
        if slow is None or fast is None or slow != fast * inner.extent:
            return False
    return True
