"""A call's WGSL, with the source line that each of its lines comes from."""

import re
from collections.abc import Mapping

from gpulab.backends.webgpu.capabilities import Capabilities
from gpulab.backends.webgpu.shaders import Shader
from gpulab.backends.webgpu.submissions import submission_of
from gpulab.errors import Location
from gpulab.measure.listings import Listing, Origins
from gpulab.runtime.call import Call
from gpulab.runtime.tile_call import TileCall

_COMMENT = re.compile(r"\s*// line (\d+): ?(.*)")
# A launch whose arrays are too large for the standard to bind still has code to show.
_STANDARD = Capabilities(binding_bytes=2**62)


def own_shader(call: Call) -> Shader | None:
    """If the call's device runs one."""
    capabilities = getattr(call.device, "capabilities", None)
    return submission_of(call.tiled, capabilities).shader if capabilities and call.tiled else None


def wgsl_listing(call: TileCall, source: Mapping[Location, str]) -> Listing:
    """For the call's device if that runs WGSL, and else for what every adapter can do."""
    lines = (own_shader(call) or submission_of(call, _STANDARD).shader).wgsl.splitlines()
    origins: list[Origins] = []
    current: Origins = ()
    for line in lines:
        if comment := _COMMENT.fullmatch(line):
            current = _origins(int(comment[1]), comment[2], source)
        elif not line.startswith((" ", "\t")) and line:  # a function begins or ends
            current = ()
        origins.append(current if line.strip() else ())
    return Listing(tuple(lines), tuple(origins))


def _origins(number: int, text: str, source: Mapping[Location, str]) -> Origins:
    """A helper in another file may have a line of the same number, so the text decides."""
    places = [place for place in source if place.line == number]
    return (*sorted(places, key=lambda place: place.text.split() != text.split())[:1],)
