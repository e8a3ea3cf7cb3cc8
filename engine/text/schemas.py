"""Makes a JSON schema one that llguidance can take, or refuses it."""

import graphlib
import json
from collections.abc import Iterator, Mapping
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
    from scipy import sparse  # type: ignore[import-untyped]

    if _has_inner_ids(schema):
        return _sum_of_depths(schema)
    numbers = {"#": 0}
    targets = ["#"]
    depths = []
    edges = []
    for number, target in enumerate(targets):  # it grows meanwhile
        try:
            references = list(_references(_resolved(schema, target), definitions=False))
        except (LookupError, TypeError, ValueError):  # an anchor, say
            return _sum_of_depths(schema)
        depths.append(max((depth for _, depth in references), default=0))
        for reference, _ in references:
            if reference not in numbers:
                numbers[reference] = len(targets)
                targets.append(reference)
            edges.append((number, numbers[reference]))
        if len(edges) > _MOST_EDGES:
            return _sum_of_depths(schema)
    graph = sparse.coo_array(([1] * len(edges), tuple(zip(*edges, strict=True)) or ([], [])), (len(targets),) * 2)
    count, cycle_of = sparse.csgraph.connected_components(graph, connection="strong")
    longest = [0] * count
    for cycle, depth in zip(cycle_of, depths, strict=True):
        longest[cycle] += depth
    following: dict[int, set[int]] = {cycle: set() for cycle in range(count)}
    for source, destination in edges:
        following[cycle_of[source]].add(cycle_of[destination])
    following = {cycle: others - {cycle} for cycle, others in following.items()}
    for cycle in graphlib.TopologicalSorter(following).static_order():
        longest[cycle] += max((longest[other] for other in following[cycle]), default=0)
    return longest[cycle_of[0]]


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
