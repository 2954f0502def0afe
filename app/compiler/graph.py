"""The graph form: nodes that each apply one primitive and give one tensor."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from app.compiler.dtypes import DType
from app.compiler.primitives.base import Primitive, TensorType
from app.compiler.primitives.maps import Map
from app.compiler.sizes import Shape


@dataclass(eq=False)
class Node:
    primitive: Primitive
    inputs: tuple[Node, ...]
    type: TensorType
    origins: frozenset[int]
    """The ids of the ONNX nodes that it computes, in whole or part."""
    name: str = ""
    users: dict[Node, None] = field(default_factory=dict)
    """An ordered set."""
    is_output: bool = False
    is_dead: bool = False

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def has_one_user(self) -> bool:
        return len(self.users) == 1 and not self.is_output

    def __repr__(self) -> str:
        return f"<{self.primitive} {self.type}>"


class Graph:
    """The nodes that `outputs` depend on."""

    def __init__(self, outputs: dict[str, Node]) -> None:
        self.outputs = outputs
        for node in outputs.values():
            node.is_output = True

    def nodes(self) -> list[Node]:
        """Every node, after its inputs. Drops users that no output depends on."""
        ordered = ancestors(self.outputs.values())
        live = set(ordered)
        for node in ordered:
            for user in [user for user in node.users if user not in live]:
                user.is_dead = True
                del node.users[user]
        return ordered

    def replace(self, old: Node, new: Node) -> None:
        """Make the users of `old` use `new`, which inherits the origins of all that dies."""
        for user in [user for user in old.users if user is not new]:
            user.inputs = tuple(new if given is old else given for given in user.inputs)
            new.users[user] = None
            del old.users[user]
        if old.is_output:
            self.outputs = {name: new if n is old else n for name, n in self.outputs.items()}
            old.is_output, new.is_output = False, True
        new.name = new.name or old.name
        dying = [old]
        while dying:
            node = dying.pop()
            if node.users or node.is_output or node.is_dead:
                continue
            node.is_dead = True
            new.origins |= node.origins
            for given in node.inputs:
                given.users.pop(node, None)
                dying.append(given)

    def check(self) -> None:
        """Raise AssertionError unless use lists and types agree with the nodes' inputs.

        It changes nothing, so a checked compile gives the same code as an unchecked one.
        """
        outputs = set(self.outputs.values())
        for node in ancestors(outputs):
            assert type(node) is Node, f"{node} is an importer's {type(node).__name__}"
            assert not node.is_dead, f"{node} is used after its removal"
            assert node.is_output == (node in outputs), f"{node} has is_output={node.is_output}"
            assert all(node in given.users for given in node.inputs), f"{node} is not a listed user"
            assert all(node in user.inputs for user in node.users), f"{node} lists a stale user"
            _check_type(node)

    def __str__(self) -> str:
        numbers = {node: f"%{number}" for number, node in enumerate(self.nodes())}
        lines = [
            f"{name}: {node.type} = {node.primitive} {' '.join(numbers[n] for n in node.inputs)}"
            for node, name in numbers.items()
        ]
        lines += [f"output {name!r} = {numbers[node]}" for name, node in self.outputs.items()]
        return "\n".join(line.rstrip() for line in lines)


def _check_type(node: Node) -> None:
    """Symbolic sizes are not compared: guards can make two different expressions equal."""
    inferred = node.primitive.infer(*(operand.type for operand in node.inputs))
    problem = f"{node} has the inputs {node.inputs}, which give {inferred}"
    assert (inferred.dtype, len(inferred.shape)) == (node.dtype, node.rank), problem
    for size, inferred_size in zip(node.shape, inferred.shape, strict=True):
        if isinstance(size, int) and isinstance(inferred_size, int):
            assert size == inferred_size, problem
    if isinstance(node.primitive, Map):
        operands = node.inputs[node.primitive.operation == "where" :]
        assert len({operand.dtype for operand in operands}) == 1, f"{node} mixes {operands}"


def ancestors(roots: Iterable[Node]) -> list[Node]:
    """The roots and all that they depend on, each after its inputs."""
    ordered: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            ordered.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((given, False) for given in reversed(node.inputs))
    return ordered
