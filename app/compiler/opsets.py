"""Normalises a model's operator set imports, accepting what ONNX Runtime accepts."""

from collections.abc import Iterable, Sequence

import onnx
from onnx import FunctionProto, NodeProto, OperatorSetIdProto, helper

_DEFAULT_DOMAIN_ALIAS = "ai.onnx"
_RUNTIME_VERSIONS = {"com.microsoft": 1, "com.microsoft.nchwc": 1}
"""ONNX Runtime's own domains that have operators for the CPU."""


def normalize_opsets(model: onnx.ModelProto, nodes: Sequence[NodeProto]) -> None:
    """In place: write "ai.onnx" as "", and import each known domain that one of `nodes` uses.

    `nodes` are all nodes of `model`, including those of its subgraphs and functions.
    """
    entries: list[NodeProto | FunctionProto] = [*nodes, *model.functions]
    for entry in entries:
        if entry.domain == _DEFAULT_DOMAIN_ALIAS:
            entry.domain = ""
    # protobuf gives bytes for a name that is not UTF-8, which the importer reports.
    pairs = dict.fromkeys((node.op_type, node.domain) for node in nodes)
    operators = [pair for pair in pairs if all(isinstance(name, str) for name in pair)]
    versions = {function.domain: 1 for function in model.functions} | _imply_versions(operators)
    import_lists = [*(function.opset_import for function in model.functions), model.opset_import]
    for imports in import_lists:  # The model's own come last, and so take precedence.
        versions |= _read_versions(imports)
    used = {domain: versions[domain] for _, domain in operators if domain in versions}
    for imports in import_lists:
        merged = used | _read_versions(imports)
        del imports[:]
        imports.extend(helper.make_opsetid(domain, version) for domain, version in merged.items())


def _imply_versions(operators: Iterable[tuple[str, str]]) -> dict[str, int]:
    """The newest version of each known domain in which none of `operators` is deprecated."""
    versions = {domain: last for domain, (_, last) in onnx.defs.C.schema_version_map().items()}
    for op_type, domain in operators:
        while domain in versions and _is_deprecated(op_type, domain, versions[domain]):
            versions[domain] -= 1
    return versions | _RUNTIME_VERSIONS


def _is_deprecated(op_type: str, domain: str, version: int) -> bool:
    exists = onnx.defs.has(op_type, version, domain)
    return exists and onnx.defs.get_schema(op_type, version, domain).deprecated


def _read_versions(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    """Of two imports of one domain the last counts, as in ONNX Runtime."""
    return {
        "" if entry.domain == _DEFAULT_DOMAIN_ALIAS else entry.domain: entry.version
        for entry in imports
    }
