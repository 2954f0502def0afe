"""The fields of the form that edits one layer of options."""

from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

from api.dashboard.filters import as_json
from app.services.options import Options, OptionValues


@dataclass(frozen=True)
class OptionField:
    """Values are JSON, and empty where there is none."""

    name: str
    description: str
    value: str
    inherited: str
    choices: list[str]


def option_fields(own: OptionValues, inherited: OptionValues) -> list[OptionField]:
    fields = []
    for name, field in Options.model_fields.items():
        fallback = inherited.get(name, field.default)
        fields.append(
            OptionField(
                name,
                field.description or "",
                as_json(own[name]) if name in own else "",
                "" if fallback in (None, [], {}) else as_json(fallback),
                [as_json(choice) for choice in _choices(field.annotation)],
            )
        )
    return fields


def _choices(annotation: Any) -> tuple[Any, ...]:
    if annotation is bool:
        return True, False
    return get_args(annotation) if get_origin(annotation) is Literal else ()
