"""What a shader may use."""

from dataclasses import dataclass

INT64, FLOAT64 = "shader-int64", "shader-f64"
FLOAT_ATOMICS, INT64_ATOMICS = "shader-float32-atomic", "shader-int64-atomic-all-ops"
FEATURES = frozenset({INT64, FLOAT64, FLOAT_ATOMICS, INT64_ATOMICS})


@dataclass(frozen=True)
class Capabilities:
    """Those of an adapter. The defaults are what the standard promises of every one.

    `features` are among `FEATURES`, and `bindings` counts storage buffers. With `cuts_loops`, the
    driver silently ends a thread's loops after 65,535 turns in all, as Mesa's llvmpipe does.
    """

    features: frozenset[str] = frozenset()
    threads: int = 256
    workgroup_bytes: int = 2**14
    bindings: int = 8
    binding_bytes: int = 2**27
    cuts_loops: bool = False
