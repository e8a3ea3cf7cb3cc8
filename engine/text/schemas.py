"""Makes a JSON schema one that llguidance can take."""

from collections.abc import Mapping
from typing import Any

_MAPS_OF_SCHEMAS = ("$defs", "definitions", "properties", "patternProperties")
_VALUES = ("const", "enum", "default", "examples")


def with_required_tags(node: Any) -> Any:
    """pydantic's tagged union is a `oneOf` whose tag may have a default. Only the tag tells its members apart."""
    if isinstance(node, list):
        return list(map(with_required_tags, node))
    if not isinstance(node, Mapping):
        return node
    changed = {}
    for key, value in node.items():
        if key in _MAPS_OF_SCHEMAS and isinstance(value, Mapping):
            changed[key] = {name: with_required_tags(schema) for name, schema in value.items()}
        else:
            changed[key] = value if key in _VALUES else with_required_tags(value)
    match changed:
        case {"discriminator": {"propertyName": str(tag)}, "oneOf": list(members)} if "anyOf" not in changed:
            del changed["oneOf"], changed["discriminator"]
            changed["anyOf"] = [{"allOf": [member, {"required": [tag]}]} for member in members]
    return changed
