"""A user's JSON schema as llguidance must get it, and the check that an output is valid under it."""

import difflib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

from modeling.errors import ModelingError
from modeling.user_files import unambiguous_object

MAX_DEPTH = 256
"""Subschemas within each other, through `$ref` too. llguidance recurses, and would overflow the stack."""
_ONE = ("items", "additionalItems", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else")
_LISTED = ("allOf", "anyOf", "oneOf", "prefixItems")
_NAMED = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_ASSERTIONS = (
    *("type", "enum", "const", "required", "format", "pattern", "multipleOf", "uniqueItems", "$ref"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"),
    *("minItems", "maxItems", "minProperties", "maxProperties", "minContains", "maxContains"),
)
_KEYWORDS = {*_ONE, *_LISTED, *_NAMED, *_ASSERTIONS}
_ANNOTATIONS = {"title", "description", "default", "examples", "example", "discriminator", "xml", "externalDocs"}
_ROOT_KEYS = {"$schema", "$id", "$comment", "x-guidance"}
_WRAPPED_IN = ("json_schema", "function", "schema", "parameters", "input_schema")
_BESIDE_WRAPPED = {"type", "name", "description", "strict"}
_NUDGE = 1e-9
_EXACT_INTEGERS = 2**53
"""llguidance holds numbers as float64."""


def read_schema(value: Any) -> Any:
    """A checked copy of a dict, JSON text or pydantic class, without the wrapper of OpenAI's clients."""
    schema = value.model_json_schema() if hasattr(value, "model_json_schema") else value
    if not isinstance(schema, Mapping | str):
        raise ModelingError(f"json_schema must be a dict, its JSON text or a pydantic class, not {value!r:.60}.")
    text = schema if isinstance(schema, str) else json.dumps(dict(schema), allow_nan=False)
    schema = _unwrapped(json.loads(text, object_pairs_hook=unambiguous_object))
    _check_depth(schema, schema, 0, {})
    for subschema in _walk(schema):
        _refuse_unenforced(subschema)
    if (
        isinstance(schema, dict)
        and not schema.keys() & _KEYWORDS
        and (keys := schema.keys() - _ANNOTATIONS - _ROOT_KEYS)
    ):
        raise ModelingError(f"json_schema has {min(keys)!r} but no keyword, so it allows any JSON. Use 'properties'.")
    return schema


def for_llguidance(schema: Any) -> Any:
    """llguidance lets a whole number through as its own exclusive bound, if the other bound is less than 1 away."""
    schema = json.loads(json.dumps(schema))
    for node in _walk(schema):
        for exclusive, inclusive, other, sign in (
            ("exclusiveMinimum", "minimum", "maximum", 1),
            ("exclusiveMaximum", "maximum", "minimum", -1),
        ):
            bound, limits = node.get(exclusive), [node.get(other), node.get(f"exclusive{other.title()}")]
            if _is_number(bound) and any(_is_number(far) and abs(far - bound) < 1 for far in limits):
                nudged = round(node.pop(exclusive) + sign * _NUDGE, 12)
                node[inclusive] = sign * max(sign * nudged, sign * node.get(inclusive, nudged))
    return schema


def validator_for(schema: Any) -> Any:
    """A `jsonschema` validator that fetches nothing: of the named draft, or the newest in which the schema is legal."""
    from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator, validators
    from referencing import Registry

    named = isinstance(schema, dict) and validators.validator_for(schema, Draft202012Validator)
    drafts = [draft for draft in (named, Draft202012Validator, Draft7Validator, Draft4Validator) if draft]
    if not any(map(_depends_on_draft, _walk(schema))):
        return drafts[0](schema, registry=Registry())
    for draft in drafts:
        if (problem := next(draft(draft.META_SCHEMA).iter_errors(schema), None)) is None:
            return draft(schema, registry=Registry())
    raise ModelingError(f"json_schema is legal in no draft of JSON Schema: {problem and problem.message:.200}.")


def _depends_on_draft(schema: Mapping[str, Any]) -> bool:
    """Checking a whole schema against its draft's is slow, so it is done only for these keys."""
    older = {"items": list, "exclusiveMinimum": bool, "exclusiveMaximum": bool}
    return any(isinstance(schema.get(key), kind) for key, kind in older.items())


def violation(validator: Any, text: str) -> str | None:
    """Why `text` is not valid under the schema of a `jsonschema` validator, or None if it is."""
    try:
        error = next(validator.iter_errors(json.loads(text)), None)
    except re.error:  # Python lacks this syntax, such as \p{L}. llguidance has enforced the pattern.
        return None
    except (ValueError, OverflowError, RecursionError) as problem:
        return str(problem)
    return error and f"{error.message:.200}"


def _is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float)


def _unwrapped(schema: Any) -> Any:
    if schema == {"type": "json_object"}:
        return {"type": "object"}
    for key in _WRAPPED_IN if isinstance(schema, dict) else ():
        if isinstance(schema.get(key), dict):
            if schema.keys() - _BESIDE_WRAPPED - {key} or schema.get("type", key) not in (*_WRAPPED_IN, "tool"):
                raise ModelingError(f"json_schema has a schema under the key {key!r}, and more beside it. Pass one.")
            return _unwrapped(schema[key])
    return schema


def _children(schema: Any) -> Iterator[Any]:
    for key, value in schema.items() if isinstance(schema, dict) else ():
        if key in _NAMED and isinstance(value, dict):
            yield from value.values()
        elif key in (*_ONE, *_LISTED):
            yield from value if isinstance(value, list) else [value]


def _walk(schema: Any) -> Iterator[dict[str, Any]]:
    pending = [schema]
    for node in pending:
        if isinstance(node, dict):
            pending += _children(node)
            yield node


def _target(root: Any, reference: Any) -> Any:
    """What a `$ref` points to, or None. llguidance refuses those that lead nowhere."""
    if not str(reference).startswith("#/"):
        return next((node for node in _walk(root) if reference in (node.get("$id"), f"#{node.get('$anchor')}")), None)
    for part in reference.split("/")[1:]:
        parts = dict(zip(map(str, range(len(root))), root, strict=True)) if isinstance(root, list) else root
        root = parts.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(parts, dict) else None
    return root


def _check_depth(root: Any, schema: Any, depth: int, heights: dict[int, int]) -> int:
    """Returns the length of the longest chain of subschemas from `schema` on."""
    if isinstance(schema, dict) and id(schema) not in heights and depth <= MAX_DEPTH:
        heights[id(schema)] = 0
        below = [*_children(schema), *([_target(root, schema["$ref"])] if "$ref" in schema else [])]
        heights[id(schema)] = 1 + max([_check_depth(root, child, depth + 1, heights) for child in below], default=0)
    if depth + heights.get(id(schema), 0) > MAX_DEPTH:
        raise ModelingError(f"json_schema is nested deeper than the limit of {MAX_DEPTH} levels, counting each $ref.")
    return heights.get(id(schema), 0)


def _refuse_unenforced(schema: Mapping[str, Any]) -> None:
    """An unknown key is an annotation, unless it is plainly meant to say something about the output."""
    for key in schema.keys() - _KEYWORDS - _ANNOTATIONS:
        if close := difflib.get_close_matches(key, _KEYWORDS, n=1, cutoff=0.85):
            raise ModelingError(f"json_schema has the key {key!r}, which enforces nothing. Did you mean {close[0]!r}?")
        looks_like_schema = isinstance(schema[key], dict) and schema[key].keys() & _KEYWORDS
        if looks_like_schema and not key.startswith(("x-", "$", "unevaluated", "content")):
            raise ModelingError(f"json_schema has a schema under {key!r}, which is no keyword. Put it in 'properties'.")
    for key in ("$id", "$schema", "$anchor"):
        if not isinstance(schema.get(key, ""), str):
            raise ModelingError(f"json_schema's {key} must be text, not {schema[key]!r:.60}.")
    listed = [schema.get("const"), *(schema["enum"] if isinstance(schema.get("enum"), list) else ())]
    sizes = [abs(value) for value in listed if type(value) is int]
    sizes += [sign * schema[key] for key, sign in (("minimum", 1), ("maximum", -1)) if type(schema.get(key)) is int]
    if max(sizes, default=0) > _EXACT_INTEGERS:
        raise ModelingError("json_schema cannot be enforced: it needs an integer beyond the limit of 2 ** 53.")
    free_keys = schema.get("patternProperties") or schema.get("additionalProperties") is not False
    least, required = schema.get("minProperties", 0), schema.get("required", [])
    if free_keys and isinstance(least, int) and isinstance(required, list) and least > len(required) + 1:
        raise ModelingError(f"json_schema cannot be enforced: to reach minProperties={least}, a key could come twice.")
