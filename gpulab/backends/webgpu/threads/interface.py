"""What the lowering is told of a launch, and what a launch can report."""

from typing import NamedTuple

from gpulab.errors import Location

RUN = 4  # neighbouring elements that a thread loads or stores at once, where they are aligned


class ParameterFacts(NamedTuple):
    """One of the program's parameters.

    A pointer that is used has a `binding`, and its number counts elements from the start of that.
    """

    name: str
    binding: int | None
    aligned: bool  # whether it is a multiple of RUN


class Signature(NamedTuple):
    name: str
    parameters: tuple[ParameterFacts, ...]


class Failure(NamedTuple):
    """Its message is `what`, then the block, then `reason`."""

    what: str
    reason: str
    location: Location | None
