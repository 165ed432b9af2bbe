"""Matches and checks requests with Google's own description of the API."""

import base64
import binascii
import functools
import json
import re
from importlib import resources
from urllib.parse import unquote

from .errors import invalid, invalid_field

INTEGER_RANGES = {
    "int32": range(-(2**31), 2**31),
    "uint32": range(2**32),
    "int64": range(-(2**63), 2**63),
    "uint64": range(2**64),
}
JSON_TYPES = {"string": str, "boolean": bool, "number": int | float, "array": list, "object": dict}


@functools.cache
def document():
    path = resources.files("googleapiclient") / "discovery_cache" / "documents" / "compute.v1.json"
    return json.loads(path.read_bytes())


@functools.cache
def description_of(method):
    resource, verb = method.split(".")
    return document()["resources"][resource]["methods"][verb]


@functools.cache
def path_pattern(method):
    template = document()["basePath"] + description_of(method)["path"]
    return re.compile(re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", template))


def route(methods, verb, path):
    """Return which of `methods` a request calls, with its path parameters; or None."""
    for method in methods:
        match = path_pattern(method).fullmatch(path)
        if match and description_of(method)["httpMethod"] == verb:
            return method, {name: unquote(value) for name, value in match.groupdict().items()}
    return None


def checked_parameters(method, path_parameters, query):
    """Return the path and query parameters as one dict of typed values."""
    known = document()["parameters"] | description_of(method)["parameters"]
    for name in query:
        if known.get(name.removeprefix("$"), known.get(name, {})).get("location") != "query":
            raise invalid(
                f'Invalid JSON payload received. Unknown name "{name}": Cannot bind query parameter.'
            )
    given = {name: text for name, text in (query | path_parameters).items() if not name.startswith("$")}
    return {name: _checked_parameter(name, text, known[name]) for name, text in given.items()}


def _checked_parameter(name, text, schema):
    value = {"true": True, "false": False}.get(text, text) if schema["type"] == "boolean" else text
    check(value, schema, name)
    return int(value) if schema.get("format") in INTEGER_RANGES else value


def checked_body(method, raw):
    schema = description_of(method).get("request", {"type": "object", "properties": {}})
    try:
        body = json.loads(raw or b"{}")
    except ValueError as error:
        raise invalid(f"Invalid JSON payload received. {error}", reason="parseError") from None
    check(body, schema, "resource")
    return body


def check(value, schema, field):
    """Refuse `value` unless it fits `schema`. Null stands for an absent field."""
    schema = document()["schemas"][schema["$ref"]] if "$ref" in schema else schema
    if value is None or schema["type"] == "any":
        return
    if schema.get("format") in INTEGER_RANGES:
        _check_integer(value, schema, field)
    elif not isinstance(value, JSON_TYPES[schema["type"]]):
        raise invalid_field(field, value, f"Expected a value of type {schema['type']}.")
    elif isinstance(value, dict):
        _check_object(value, schema, field)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            check(item, schema["items"], f"{field}[{index}]")
    elif isinstance(value, str):
        _check_string(value, schema, field)


def _check_integer(value, schema, field):
    if not re.fullmatch(r"-?[0-9]+", str(value)) or int(value) not in INTEGER_RANGES[schema["format"]]:
        raise invalid_field(field, value, f"Expected a value of type {schema['format']}.")
    if not int(schema.get("minimum", value)) <= int(value) <= int(schema.get("maximum", value)):
        raise invalid_field(field, value, "The value is out of range.")


def _check_object(value, schema, field):
    for name, item in value.items():
        item_schema = schema.get("properties", {}).get(name) or schema.get("additionalProperties")
        if item_schema is None:
            raise invalid(f"Invalid JSON payload received. Unknown name \"{name}\" at '{field}'.")
        check(item, item_schema, f"{field}.{name}")


def _check_string(value, schema, field):
    if value not in schema.get("enum", [value]):
        raise invalid_field(field, value, f"Must be one of {', '.join(schema['enum'])}.")
    if "pattern" in schema and not re.fullmatch(schema["pattern"], value):
        raise invalid_field(field, value, f"Must be a match of regex '{schema['pattern']}'")
    if schema.get("format") == "byte":
        try:
            base64.b64decode(value, altchars="-_", validate=True)
        except binascii.Error:
            raise invalid_field(field, value, "Base64 decoding failed.") from None
