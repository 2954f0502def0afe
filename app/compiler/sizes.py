"""Sizes and indices: integers, or canonical integer polynomials over symbols, `//`, min and max.

Equal polynomials are equal objects, so most questions about sizes are a comparison.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping

LARGEST_DIMENSION = 2**31 - 1

type Size = int | Polynomial
type Shape = tuple[Size, ...]
type Monomial = tuple[Atom, ...]


class Atom:
    """A factor that a polynomial cannot see into: a symbol, or `operation` of two sizes."""

    __slots__ = ("arguments", "high", "low", "operation", "symbols", "text")

    def __init__(
        self, text: str, low: int, high: int, operation: str = "", arguments: Shape = ()
    ) -> None:
        self.text, self.low, self.high = text, low, high
        self.operation, self.arguments = operation, arguments
        self.symbols: frozenset[str] = symbols(*arguments) if operation else frozenset((text,))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __lt__(self, other: Atom) -> bool:
        return self.text < other.text


class Polynomial:
    """A size that is not a constant. Terms are sorted, highest degree first."""

    __slots__ = ("_hash", "symbols", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)
        self.symbols: frozenset[str] = frozenset().union(
            *(atom.symbols for monomial, _ in terms for atom in monomial)
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else _collect((*self.terms, *terms(other)))

    def __mul__(self, other: Size) -> Size:
        if other == 1:
            return self
        return _collect(
            (tuple(sorted(left + right)), a * b)
            for left, a in self.terms
            for right, b in terms(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - floor_divide(self, other) * other

    def __rmod__(self, other: Size) -> Size:
        return other - floor_divide(other, self) * self

    def __repr__(self) -> str:
        text = ""
        for monomial, coefficient in self.terms:
            factors = [atom.text for atom in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            text += (" - " if coefficient < 0 else " + ") + "*".join(factors)
        return text[3:] if text[1] == "+" else "-" + text[3:]


def terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(size, Polynomial):
        return size.terms
    return (((), size),) if size else ()


def _collect(items: Iterable[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in items:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    kept = [term for term in sums.items() if term[1]]
    kept.sort(key=lambda term: (-len(term[0]), term[0]))
    if not kept:
        return 0
    return Polynomial(tuple(kept)) if kept[0][0] else kept[0][1]


def from_atom(atom: Atom) -> Polynomial:
    return Polynomial((((atom,), 1),))


def as_atom(size: Size) -> Atom | None:
    match terms(size):
        case (((atom,), 1),):
            return atom
    return None


def symbol(name: str, low: int = 1, high: int = LARGEST_DIMENSION) -> Polynomial:
    return from_atom(Atom(name, low, high))


def symbols(*sizes: Size) -> frozenset[str]:
    return frozenset().union(*(size.symbols for size in sizes if isinstance(size, Polynomial)))


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def total(sizes: Iterable[Size]) -> Size:
    return _collect(term for size in sizes for term in terms(size))


def dot(left: Iterable[Size], right: Iterable[Size]) -> Size:
    return total(a * b for a, b in zip(left, right, strict=True))


def bounds(size: Size) -> tuple[int, int]:
    """An interval that holds every value of `size`."""
    low = high = 0
    for monomial, coefficient in terms(size):
        least = most = coefficient
        for atom in monomial:
            corners = (least * atom.low, least * atom.high, most * atom.low, most * atom.high)
            least, most = min(corners), max(corners)
        low, high = low + least, high + most
    return low, high


def _divide_term(term: tuple[Monomial, int], by: tuple[Monomial, int]) -> Size | None:
    rest = list(term[0])
    for atom in by[0]:
        if atom not in rest:
            return None
        rest.remove(atom)
    return None if term[1] % by[1] else _collect([(tuple(rest), term[1] // by[1])])


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """The polynomial q with q * divisor == dividend, if there is one."""
    if divisor == 0:
        return None
    quotient: Size = 0
    while dividend != 0:
        step = _divide_term(terms(dividend)[0], terms(divisor)[0])
        if step is None:
            return None
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def floor_divide(dividend: Size, divisor: Size) -> Size:
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor if divisor else 0  # a guard rejects the request in that case
    if (exact := exact_quotient(dividend, divisor)) is not None:
        return exact
    if divisor == 0:
        return 0
    if bounds(divisor)[1] < 0:
        return floor_divide(-dividend, -divisor)
    whole: Size = 0
    if len(terms(divisor)) == 1:
        parts = (_divide_term(term, terms(divisor)[0]) for term in terms(dividend))
        whole = total(part for part in parts if part is not None)
        dividend, divisor = _cancel(dividend - whole * divisor, divisor)
    if isinstance(divisor, int):
        constant = dict(terms(dividend)).get((), 0)
        whole, dividend = whole + constant // divisor, dividend - constant + constant % divisor
        inner = as_atom(dividend - constant % divisor)
        if inner and inner.operation == "//" and isinstance(by := inner.arguments[1], int):
            # (x // a + c) // b == (x + a*c) // (a*b)
            return whole + (inner.arguments[0] + by * (constant % divisor)) // (by * divisor)
    (low, high), (least, most) = bounds(dividend), bounds(divisor)
    if least < 1:
        corners = [-max(-low, high), max(-low, high)]
    else:
        corners = [low // least, low // most, high // least, high // most]
    if min(corners) == max(corners):
        return whole + corners[0]
    text = f"({_grouped(dividend)} // {_grouped(divisor)})"
    return whole + from_atom(Atom(text, min(corners), max(corners), "//", (dividend, divisor)))


def _cancel(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """Both, without the factors that all their terms share."""
    both = (*terms(dividend), *terms(divisor))
    shared = set(both[0][0]).intersection(*(monomial for monomial, _ in both))
    factor = math.gcd(*(coefficient for _, coefficient in both)) * product(map(from_atom, shared))
    return (dividend, divisor) if factor == 1 else (dividend // factor, divisor // factor)


def _grouped(size: Size) -> str:
    return str(size) if isinstance(size, int) or as_atom(size) else f"({size})"


def ceil_divide(dividend: Size, divisor: Size) -> Size:
    return (dividend + divisor - 1) // divisor


def _extreme(choose: Callable[[int, int], int], left: Size, right: Size) -> Size:
    low, high = bounds(left - right)
    if high <= 0 or low >= 0:
        return left if (high <= 0) == (choose is min) else right
    name = choose.__name__
    left, right = sorted((left, right), key=str)
    for outer, other in ((left, right), (right, left)):
        if (atom := as_atom(outer)) and atom.operation == name and other in atom.arguments:
            return outer
    low, high = map(choose, bounds(left), bounds(right))
    return from_atom(Atom(f"{name}({left}, {right})", low, high, name, (left, right)))


def minimum(left: Size, right: Size) -> Size:
    return _extreme(min, left, right)


def maximum(left: Size, right: Size) -> Size:
    return _extreme(max, left, right)


OPERATIONS: dict[str, Callable[[Size, Size], Size]] = {
    "//": floor_divide,
    "min": minimum,
    "max": maximum,
}


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """`size` with each atom whose text is a key of `values` replaced."""
    if isinstance(size, int) or not values:
        return size

    def replace(atom: Atom) -> Size:
        if atom.text in values:
            return values[atom.text]
        if atom.operation:
            left, right = (substitute(argument, values) for argument in atom.arguments)
            if (left, right) != atom.arguments:
                return substitute(OPERATIONS[atom.operation](left, right), values_of_atoms)
        return from_atom(atom)

    # Symbols are replaced all at once, so a rebuilt atom may only be looked up whole.
    values_of_atoms = {text: value for text, value in values.items() if not text.isidentifier()}
    if not values_of_atoms and size.symbols.isdisjoint(values):
        return size
    return total(scale * product(map(replace, monomial)) for monomial, scale in size.terms)


def stride_of(index: Size, variable: str) -> Size | None:
    """How far `index` moves when `variable` grows by one; None if that is not constant."""
    steps: list[tuple[Monomial, int]] = []
    for monomial, coefficient in terms(index):
        moving = [atom for atom in monomial if variable in atom.symbols]
        if len(moving) > 1 or (moving and moving[0].operation):
            return None
        if moving:
            steps.append((tuple(atom for atom in monomial if atom is not moving[0]), coefficient))
    return _collect(steps)


def row_major_strides(shape: Shape) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def unravel(flat: Size, shape: Shape) -> Shape:
    """The row-major coordinates of position `flat`."""
    index: list[Size] = []
    for axis in reversed(range(len(shape))):
        if all(extent == 1 for extent in shape[:axis]) and shape[axis] != 1:
            return (0,) * axis + (flat, *reversed(index))
        index.append(flat % shape[axis])
        flat = flat // shape[axis]
    return tuple(reversed(index))


def static(shape: Iterable[Size]) -> tuple[int, ...] | None:
    """The shape, if all of it is known."""
    sizes = tuple(shape)
    known = tuple(size for size in sizes if isinstance(size, int))
    return known if len(known) == len(sizes) else None


def shape_text(shape: Iterable[object]) -> str:
    return "[" + ", ".join(map(str, shape)) + "]"
