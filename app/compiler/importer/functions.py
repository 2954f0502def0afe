"""Inlines the functions that a model defines."""

import onnx.inliner
from onnx import ModelProto, NodeProto

from app.compiler.importer.schemas import schema_of
from app.compiler.source import all_nodes


def inline_functions(model: ModelProto) -> ModelProto:
    """Return `model` with each call replaced by its function's body, at the model's opsets."""
    if not model.functions:
        return model
    _align_opsets(model)
    return onnx.inliner.inline_local_functions(model, convert_version=True)


def _align_opsets(model: ModelProto) -> None:
    """In place: give each function the model's opsets, where its operators mean the same in them.

    Otherwise the inliner converts the body, which needs the type of every argument of every call.
    """
    versions = {entry.domain: entry.version for entry in model.opset_import}
    for function in model.functions:
        nodes = list(all_nodes(ModelProto(functions=[function])))
        for entry in function.opset_import:
            version = versions.get(entry.domain, entry.version)
            if all(
                _get_revision(node, entry.version) == _get_revision(node, version)
                for node in nodes
                if node.domain == entry.domain
            ):
                entry.version = version


def _get_revision(node: NodeProto, opset: int) -> int | None:
    schema = schema_of(node.op_type, node.domain, opset)
    return schema.since_version if schema else None
