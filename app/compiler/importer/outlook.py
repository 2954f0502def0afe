"""Where nodes are expected to run, for slices that only a request lets the compiler import."""

from collections.abc import Iterable, Iterator

from app.compiler.dtypes import NATIVE
from app.compiler.importer.adaptation import Subject
from app.compiler.importer.model import SourceNode
from app.compiler.importer.tracing import has_importer, lacks_importer
from app.compiler.slices import Outlook, SliceStart


def outlook(subject: Subject, starts: Iterable[SliceStart]) -> Outlook:
    """For all nodes from these on. It goes by their operators, and by the types at each start."""
    return {node: reason for start in starts for node, reason in _from(subject, start).items()}


def _from(subject: Subject, start: SliceStart) -> Outlook:
    known = (*(port.model_name for port in start.ports), *start.finished)
    foreign = {p.name: p.dtype for p in start.ports if p.dtype and p.dtype not in NATIVE}
    found: Outlook = {}
    for node in _with_subgraphs(subject.model.remaining(known, dict(start.branches), start.loop)):
        passes_on = node.branches or node.body or node.proto.op_type == "Identity"
        types = [] if passes_on else [foreign[name] for name in node.inputs if name in foreign]
        if not has_importer(subject, node):
            found[node.id] = lacks_importer(node)
        else:
            found[node.id] = f"native code has no {types[0]}" if types else None
    return found


def _with_subgraphs(nodes: Iterable[SourceNode]) -> Iterator[SourceNode]:
    for node in nodes:
        yield node
        for inner in (*node.branches, node.body.nodes if node.body else ()):
            yield from _with_subgraphs(inner)
