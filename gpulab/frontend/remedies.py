"""What to write instead, for the errors that NumPy's habits meet in a kernel."""

import re

import cuda.tile as ct

_REMEDIES = {
    r"Expected an? (constant integer tuple|integer constant)": (
        "It must be known when the kernel compiles, which an array's length is not. Write a number, "
        "or pass it as a parameter such as `T: ct.Constant[int]`."
    ),
    r"constant from value of type numpy\.(ufunc|_ArrayFunctionDispatcher)": (
        "NumPy's functions don't run in a kernel. Use cuTile's, such as ct.exp for np.exp."
    ),
    r"Unsupported operand types for .*Array\[": (
        "A kernel computes with tiles, not whole arrays. Read one first, with ct.load."
    ),
    r"No such attribute 'T' for object of type Tile": "Use ct.transpose(tile).",
    r"depends on path taken: Tile\[\w+,.*vs\. Tile\[\w+,": (
        "A variable keeps its dtype and shape through a loop or a branch. Start it with those, as "
        "in 0.0 or ct.zeros(shape, dtype)."
    ),
    r"of bool\(\): Expected a scalar value": (
        "`if`, `and` and `or` take one truth value. For a whole tile, use ct.where, & and |."
    ),
    r"Stored tile is incompatible with array's dtype": "Cast it first, with .astype(array.dtype).",
    r"Expected a range object, but given value has type Tuple": (
        "Loop over a range, or unroll the loop with ct.static_iter(values)."
    ),
}
_FUNCTION = re.compile(
    r"No such attribute '(\w+)' for object of type Tile|^(\w+)\(\) is not supported in device code"
)


def with_remedy(message: str) -> str:
    """cuTile's message, followed by a remedy if one is known."""
    remedy = next((text for cause, text in _REMEDIES.items() if re.search(cause, message)), "")
    if (found := _FUNCTION.search(message)) and (name := found[1] or found[2]) in ct.__all__:
        remedy = f"Use ct.{name}."
    return f"{message.removesuffix('.')}. {remedy}" if remedy else message
