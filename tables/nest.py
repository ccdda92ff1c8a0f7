"""Nests of dicts, tuples and named tuples, compiled once so that each step skips the walk."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

MAX_DEPTH = 32


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields)


def _join(path: str, key: str) -> str:
    """Escaped, so that a key such as `walker/joints` cannot collide with a nested one."""
    return f"{path}/{key.replace('%', '%25').replace('/', '%2F')}"


def _children(nest: Any) -> dict[str, Any] | None:
    if isinstance(nest, Mapping):
        return dict(nest)
    if isinstance(nest, tuple | list):
        return dict(zip(getattr(nest, "_fields", map(str, range(len(nest)))), nest, strict=True))
    return None


def _like(nest: Any) -> Callable[[list[Any]], Any]:
    """A constructor for `nest`'s kind of node. Lists become tuples, as tf.data needs."""
    if isinstance(nest, Mapping):
        keys = list(nest)
        return lambda values: dict(zip(keys, values, strict=True))
    return getattr(type(nest), "_make", tuple)


def map_leaves(convert: Callable[[str, Any], Any], nest: Any, path: str, depth: int = 0) -> Any:
    """Applies `convert(path, leaf)` to each leaf. Dict keys come out sorted."""
    if depth > MAX_DEPTH:
        raise ValueError(f"{path}: nested deeper than the limit of {MAX_DEPTH}")
    if isinstance(nest, Mapping):
        for key in nest:
            if not isinstance(key, str):
                raise ValueError(f"{path}: key {key!r} must be a string")
        nest = dict(sorted(nest.items()))
    children = _children(nest)
    if children is None:
        return convert(path, nest)
    return _like(nest)(
        [map_leaves(convert, child, _join(path, key), depth + 1) for key, child in children.items()]
    )


def leaves(nest: Any, path: str) -> dict[str, Any]:
    """The leaves by path, such as `observation/arm/0`."""
    found: dict[str, Any] = {}
    map_leaves(found.setdefault, nest, path)
    return found


def builder(nest: Any, path: str) -> Callable[[Mapping[str, Any]], Any]:
    """The inverse of `leaves`: a function from values by path to a nest like `nest`."""
    children = _children(nest)
    if children is None:
        return lambda values: values[path]
    make = _like(nest)
    parts = [builder(child, _join(path, key)) for key, child in children.items()]
    return lambda values: make([part(values) for part in parts])


def visitor(nest: Any, path: str, for_leaf: Callable[[str, Any], Any]) -> Callable[[Any], None]:
    """A function that checks a value's structure and calls `for_leaf(path, leaf)(part)`."""
    children = _children(nest)
    if children is None:
        return for_leaf(path, nest)  # type: ignore[no-any-return]
    parts = {key: visitor(child, _join(path, key), for_leaf) for key, child in children.items()}
    in_order = [] if isinstance(nest, Mapping) else list(enumerate(parts.values()))
    by_key, keys, names = list(parts.items()), parts.keys(), tuple(parts)

    def visit(value: Any) -> None:
        if type(value) is dict and value.keys() == keys:
            for key, part in by_key:
                part(value[key])
            return
        if (
            isinstance(value, tuple)
            and len(value) == len(in_order) == len(names)
            and (type(value) is tuple or getattr(value, "_fields", None) == names)
        ):
            for position, part in in_order:
                part(value[position])
            return
        given = _children(value) or {}
        if given.keys() != parts.keys():
            missing = [f"{path}/{key} is missing" for key in parts if key not in given]
            unknown = [f"{path}/{key} is not in the spec" for key in given if key not in parts]
            raise ValueError("; ".join(missing + unknown))
        if not parts and value is not None and _children(value) is None:
            raise ValueError(f"{path} was given, but the spec has none")
        for key, part in parts.items():
            part(given[key])

    return visit


def to_json(nest: Any, leaf_to_json: Callable[[Any], Any]) -> dict[str, Any]:
    children = _children(nest)
    if children is None:
        return {"leaf": leaf_to_json(nest)}
    described = {key: to_json(child, leaf_to_json) for key, child in children.items()}
    if isinstance(nest, Mapping):
        return {"dict": described}
    if hasattr(nest, "_fields"):
        return {"named_tuple": described, "name": type(nest).__name__}
    return {"tuple": described}


def from_json(node: dict[str, Any], leaf_from_json: Callable[[Any], Any]) -> Any:
    kind, described = next(iter(node.items()))
    if kind == "leaf":
        return leaf_from_json(described)
    children = {key: from_json(child, leaf_from_json) for key, child in described.items()}
    if kind == "named_tuple":
        return _named_tuple(node["name"], tuple(children))(**children)
    return children if kind == "dict" else tuple(children.values())
