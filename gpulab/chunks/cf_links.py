"""The attributes by which the CF conventions link a variable to those that describe it."""

from collections.abc import Hashable, Mapping, Set
from typing import Any

_LINKS = (
    "ancillary_variables", "bounds", "cell_measures", "climatology", "coordinates", "formula_terms",
    "geometry", "grid_mapping", "interior_ring", "node_coordinates", "node_count", "part_node_count",
)  # fmt: skip


def among(attributes: Mapping[Any, Any]) -> dict[str, str]:
    """The links among these. xarray puts them in `attrs` or `encoding`, by how a file opened."""
    return {key: attributes[key] for key in _LINKS if isinstance(attributes.get(key), str)}


def _words(link: str) -> list[str]:
    """A colon ends the word before it, however it is spaced."""
    return link.replace(" :", ":").replace(":", ": ").split()


def _names(key: str, link: str) -> list[str]:
    """In "area: cell_area" the first word is a role, but in "crs: x y" it is a variable."""
    return [w.rstrip(":") for w in _words(link) if key == "grid_mapping" or not w.endswith(":")]


def projections(variable: Any) -> list[str]:
    """The variables that its `grid_mapping` names. In "crs: x y", that is the first."""
    link = (among(variable.attrs) | among(variable.encoding)).get("grid_mapping", "")
    return [word.rstrip(":") for word in _words(link) if ":" not in link or word.endswith(":")]


def named_by(variables: Mapping[Hashable, Any]) -> set[str]:
    """The variables that describe others."""
    return {
        name
        for owner, variable in variables.items()
        for key, link in (among(variable.attrs) | among(variable.encoding)).items()
        for name in _names(key, link)
        if name != owner
    }


def unlink(variables: Mapping[Hashable, Any], gone: Set[Hashable]) -> None:
    """Removes the links to variables that are gone."""
    for attributes in (a for v in variables.values() for a in (v.attrs, v.encoding)):
        for key, link in among(attributes).items():
            names = _names(key, link)
            left = [name for name in names if name not in gone]
            if left != names:
                del attributes[key]
                if left and ":" not in link:
                    attributes[key] = " ".join(left)
