"""What each GPU architecture that cuTile supports can hold and do."""

from dataclasses import dataclass

from gpulab.errors import CompileError

DEFAULT = "sm_90"


@dataclass(frozen=True)
class Architecture:
    """Limits are for one SM. `card` is a typical GPU, used when none is present.

    `tensor_flops` and `fp32_flops` are nominal, for one SM and one clock; the first is for dense
    16-bit inputs.
    """

    name: str
    warps: int
    blocks: int
    shared_bytes: int
    card: str
    sms: int
    tensor_flops: int
    fp32_flops: int = 256
    fp64_flops: int = 4
    fp64_tensor_flops: int = 0  # where tensor cores are faster than `fp64_flops`
    registers: int = 65536
    reserved_shared_bytes: int = 1024  # the system's, in each block

    @property
    def tensor_columns(self) -> int:
        """The columns of an SM's tensor memory, which holds a product's accumulator, or 0."""
        return 512 if int(self.name[3:]) in range(100, 120) else 0


_KB = 1024
ARCHITECTURES = {
    each.name: each
    for each in (
        Architecture("sm_80", 64, 32, 164 * _KB, "A100", 108, 2048, 128, 64, 128),
        Architecture("sm_86", 48, 16, 100 * _KB, "A40", 84, 1024),
        Architecture("sm_87", 48, 16, 164 * _KB, "Jetson AGX Orin", 16, 2048),
        Architecture("sm_88", 48, 16, 100 * _KB, "small sm_88 GPU", 12, 1024),
        Architecture("sm_89", 48, 24, 100 * _KB, "L40S", 142, 1024),
        Architecture("sm_90", 64, 32, 228 * _KB, "H100", 132, 4096, 256, 128, 256),
        Architecture("sm_100", 64, 32, 228 * _KB, "B200", 148, 8192, 256, 128),
        Architecture("sm_103", 64, 32, 228 * _KB, "B300", 148, 8192),
        # It has 328 KiB only in an "oversized" mode, which a launch must ask for and ours don't.
        Architecture("sm_107", 32, 16, 228 * _KB, "Rubin GPU", 224, 8192, 256, 64),
        Architecture("sm_110", 48, 24, 228 * _KB, "Jetson Thor", 20, 8192),
        Architecture("sm_120", 48, 24, 100 * _KB, "RTX 5090", 170, 1024),
        Architecture("sm_121", 48, 24, 100 * _KB, "GB10", 48, 1024),
    )
}


def architecture(name: str) -> Architecture:
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise CompileError(f"Unknown architecture {name!r}. Use one of {', '.join(ARCHITECTURES)}.")
    return ARCHITECTURES[name]
