"""How options are declared and validated.

A set of options is a `TypedDict`, so that editors complete it as `**options: Unpack[...]`. Each key is annotated with
`option(default, help, ...)`. `model_of` turns the set into a pydantic model, and `cli/flags.py` turns it into flags.
"""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Self, TypeAlias, get_type_hints

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, Strict, ValidationError, create_model

from modeling.errors import ModelingError, unknown

Bool: TypeAlias = Annotated[bool, Strict()]
Int: TypeAlias = Annotated[int, Strict()]
Count: TypeAlias = Annotated[Int, Field(ge=1, le=2**63)]
Float: TypeAlias = Annotated[float, Strict(), Field(allow_inf_nan=False)]
Str: TypeAlias = Annotated[str, Strict()]

_ARRAYS = np.ndarray | np.generic | torch.Tensor
_EXPECTED = {
    "bool_type": "True or False",
    "int_type": "an integer",
    "float_type": "a finite number",
    "finite_number": "a finite number",
    "string_type": "text",
    "string_unicode": "valid Unicode",
    "string_too_short": "text that is not empty",
    "string_too_long": "text of at most {max_length} characters",
    "dict_type": "a mapping",
    "callable_type": "a function",
    "literal_error": "{expected}",
    "is_instance_of": "a {class}",
    "greater_than": "above {gt:g}",
    "greater_than_equal": "at least {ge:g}",
    "less_than_equal": "at most {le:g}",
}
"""What an option must be, by the type of pydantic's error."""


def option(default: Any, help: str, **constraints: Any) -> Any:
    """`constraints` are those of `pydantic.Field`, such as `ge` and `le`."""
    return Field(default, description=help, **constraints)


def without_arrays(options: Mapping[str, Any]) -> dict[str, Any]:
    """`options` with Python's numbers and lists in place of those of numpy and torch."""
    return {name: value.tolist() if isinstance(value, _ARRAYS) else value for name, value in options.items()}


class Options(BaseModel):
    """Validated options, as read-only attributes. An option that is None or left out has its default."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True, defer_build=True)

    def __init__(self, /, **given: Any) -> None:
        for name in given.keys() - type(self).model_fields.keys():
            raise unknown("option", name, type(self).model_fields)
        given = {name: value for name, value in without_arrays(given).items() if value is not None}
        try:
            super().__init__(**given)
        except ValidationError as error:
            raise _explain(error, given) from None

    def replace(self, **changes: Any) -> Self:
        """A copy with other values, which are not validated."""
        return self.model_copy(update=changes)

    def given(self, names: Collection[str] | None = None) -> dict[str, Any]:
        """The options that the caller set, in the order of their declaration; or only those among `names`."""
        wanted = self.model_fields_set.intersection(names) if names else self.model_fields_set
        return {name: value for name, value in vars(self).items() if name in wanted}


def model_of(keywords: type) -> Any:
    """The base class for the validated form of the `TypedDict` `keywords`."""
    return create_model(keywords.__name__, __base__=Options, **get_type_hints(keywords, include_extras=True))


def _explain(error: ValidationError, given: Mapping[str, Any]) -> ModelingError:
    """For a union, pydantic reports every alternative. One that has the right type says best what is wrong."""
    name = str(error.errors()[0]["loc"][0])
    problems = [problem for problem in error.errors() if problem["loc"][0] == name and problem["type"] in _EXPECTED]
    out_of_range = [problem for problem in problems if not problem["type"].endswith(("_type", "_of"))]
    expected = [_EXPECTED[problem["type"]].format(**problem.get("ctx", {})) for problem in out_of_range or problems]
    wanted = " or ".join(dict.fromkeys(expected)).replace("a Sequence", "a list").replace("a PathLike", "a path")
    value = "a number of that size" if isinstance(given[name], int) and abs(given[name]) > 2**64 else repr(given[name])
    return ModelingError(f"{name} must be {wanted or 'of another type'}, not {value:.60}.")
