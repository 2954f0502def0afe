"""Reads the fields of a Triton model's config.pbtxt that say which files it serves."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from api.cli.client import RefusedError

_SCHEMA = """
name: "model_config.proto"
message_type {
  name: "ModelConfig"
  field { name: "platform" number: 1 type: TYPE_STRING }
  field { name: "backend" number: 2 type: TYPE_STRING }
  field { name: "default_model_filename" number: 3 type: TYPE_STRING }
  field { name: "version_policy" number: 4 type_name: "VersionPolicy" }
}
message_type {
  name: "VersionPolicy"
  field { name: "latest" number: 1 type_name: "Latest" oneof_index: 0 }
  field { name: "all" number: 2 type_name: "All" oneof_index: 0 }
  field { name: "specific" number: 3 type_name: "Specific" oneof_index: 0 }
  oneof_decl { name: "choice" }
}
message_type { name: "Latest" field { name: "num_versions" number: 1 type: TYPE_UINT32 } }
message_type { name: "All" }
message_type {
  name: "Specific"
  field { name: "versions" number: 1 type: TYPE_INT64 label: LABEL_REPEATED }
}
"""
"""Part of Triton's ModelConfig message. The text format uses field names only, never numbers."""


@dataclass(frozen=True)
class TritonConfig:
    """The defaults are Triton's, for a model that has no config.pbtxt."""

    backend: str = ""
    """The field `backend`, or else `platform`."""
    model_filename: str = ""
    latest_count: int | None = 1
    """None for the policies `all` and `specific`."""
    specific_versions: frozenset[int] | None = None

    def select_versions(self, existing: Collection[int]) -> list[int]:
        """The versions to serve, in ascending order. A specific one need not be in `existing`."""
        if self.specific_versions is not None:
            return sorted(self.specific_versions)
        return sorted(sorted(existing, reverse=True)[: self.latest_count])


def read_config(path: Path) -> TritonConfig:
    """Raises RefusedError if the file is malformed."""
    message = _get_message_class()()
    try:
        text = path.read_text("utf-8-sig", errors="replace")
        text_format.Parse(_add_list_colons(text), message, allow_unknown_field=True)
    except text_format.ParseError as error:
        # Its position refers to the rewritten text.
        raise RefusedError(f"{path} is malformed: {str(error).split(' : ', 1)[-1]}") from None
    names = message.backend or message.platform, message.default_model_filename
    if not message.HasField("version_policy"):
        return TritonConfig(*names)
    policy = message.version_policy
    match policy.WhichOneof("choice"):
        case "latest":
            return TritonConfig(*names, latest_count=policy.latest.num_versions)
        case "all":
            return TritonConfig(*names, latest_count=None)
        case "specific":
            return TritonConfig(*names, None, frozenset(policy.specific.versions))
    raise RefusedError(f"The version_policy in {path} is not latest, all or specific.")


@cache
def _get_message_class() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("ModelConfig"))


def _add_list_colons(text: str) -> str:
    """Rewrite `input [` as `input : [`: protobuf skips an unknown list only after a colon."""
    tokenizer = text_format.Tokenizer(text.split("\n"))
    tokens: list[str] = []
    while not tokenizer.AtEnd():
        if tokenizer.token == "[" and tokens[-1:] != [":"]:
            tokens.append(":")
        tokens.append(tokenizer.token)
        tokenizer.NextToken()
    return "\n".join(tokens)
