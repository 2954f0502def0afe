"""The NumPy meaning of a scalar expression over placeholders."""

from collections.abc import Sequence

import numpy as np

from app.compiler.dtypes import Array
from app.compiler.expressions import Apply, Expression, Literal, Placeholder, walk
from app.compiler.primitives.maps import Map


def evaluate_template(template: Expression, supplied: Sequence[Array]) -> Array:
    values: dict[Expression, Array] = {}
    for step in walk(template):
        if isinstance(step, Placeholder):
            values[step] = supplied[step.number]
        elif isinstance(step, Literal):
            values[step] = np.array(step.value, step.dtype)
        else:
            assert isinstance(step, Apply)
            arguments = (values[argument] for argument in step.arguments)
            values[step] = Map(step.operation, step.dtype).evaluate(*arguments)
    return values[template]
