"""Makes a JSON schema one that llguidance can take, or refuses it."""

import json
from collections.abc import Container, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from ...model.errors import RequestError

MAX_DEPTH = 600  # levels of JSON, with each reference followed. llguidance recurses, and would overflow its stack
_MOST_EDGES = 1 << 18  # that are followed. References into one another could make a small schema take long

Schema = Mapping[str, Any]

_DEFINITIONS = ("$defs", "definitions")
_MAPS_OF_SCHEMAS = (*_DEFINITIONS, "properties", "patternProperties")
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


def check_depth(schema: Schema) -> None:
    """No path of references visits a schema twice, so those that refer to each other count once each."""
    if _sum_of_depths(schema) > MAX_DEPTH and _longest_path(schema) > MAX_DEPTH:
        raise RequestError(f"a schema's references lead deeper than the limit of {MAX_DEPTH} levels")


def _references(node: object, definitions: bool) -> Iterator[tuple[str, int]]:
    """Each with its depth. The `definitions` at the top count only when something refers to them."""
    pending = [(node, 1)]
    while pending:
        node, depth = pending.pop()
        if isinstance(node, Mapping):
            if isinstance(node.get("$ref"), str):
                yield node["$ref"], depth
            skipped = () if definitions or depth > 1 else _DEFINITIONS
            pending += [(value, depth + 1) for key, value in node.items() if key not in skipped]
        elif isinstance(node, list | tuple):
            pending += [(item, depth + 1) for item in node]


def _sum_of_depths(schema: Schema) -> int:
    return sum(depth for _, depth in _references(schema, definitions=True))


def _longest_path(schema: Schema) -> int:
    if _has_inner_ids(schema):
        return _sum_of_depths(schema)
    numbers = {"#": 0}
    targets = ["#"]
    depths = []
    following: list[list[int]] = []
    edges = 0
    for target in targets:  # it grows meanwhile
        try:
            references = list(_references(_resolved(schema, target), definitions=False))
        except (LookupError, TypeError, ValueError):  # an anchor, say
            return _sum_of_depths(schema)
        depths.append(max((depth for _, depth in references), default=0))
        for reference, _ in references:
            if reference not in numbers:
                numbers[reference] = len(targets)
                targets.append(reference)
        following.append([numbers[reference] for reference, _ in references])
        edges += len(references)
        if edges > _MOST_EDGES:
            return _sum_of_depths(schema)
    return _heaviest_path(following, depths)


def _heaviest_path(following: list[list[int]], weights: list[int]) -> int:
    """From node 0, through whole strongly connected components. Kosaraju's algorithm finds them in order."""
    before: list[list[int]] = [[] for _ in following]
    for node, others in enumerate(following):
        for other in others:
            before[other].append(node)
    heaviest: dict[int, int] = {}
    for first in reversed(_postorder(following, 0, set())):
        if first not in heaviest:
            component = _postorder(before, first, heaviest)
            so_far = max((heaviest.get(other, 0) for node in component for other in before[node]), default=0)
            heaviest |= dict.fromkeys(component, so_far + sum(weights[node] for node in component))
    return max(heaviest.values())


def _postorder(following: list[list[int]], first: int, skipped: Container[int]) -> list[int]:
    finished = []
    seen = {first}
    path = [(first, iter(following[first]))]
    while path:
        node = next((node for node in path[-1][1] if node not in seen and node not in skipped), None)
        if node is None:
            finished.append(path.pop()[0])
        else:
            seen.add(node)
            path.append((node, iter(following[node])))
    return finished


def _has_inner_ids(schema: Schema) -> bool:
    """Under one, a reference means something else."""
    text = json.dumps(schema)
    return text.count('"$id":') > ("$id" in schema) or '"id": "' in text


def _resolved(schema: Schema, reference: str) -> object:
    if reference != "#" and not reference.startswith("#/"):
        raise LookupError
    node: Any = schema
    for part in unquote(reference).split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        node = node[int(key) if isinstance(node, list) else key]
    return node
