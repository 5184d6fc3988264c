"""How many blocks of a kernel fit on one SM."""

from gpulab.runtime.architectures import Architecture

WARP = 32
MAX_REGISTERS = 255
_REGISTER_UNIT = 8  # a thread's registers come in multiples of this
_SHARED_UNIT = 128
_PARTITIONS = 4  # of the register file; a warp's registers lie in one


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def block_limits(
    arch: Architecture, threads: int, registers: int, shared_bytes: int
) -> dict[str, int]:
    """The blocks that each resource alone would allow."""
    warps = -(-threads // WARP)
    warp_registers = _round_up(max(registers, 1), _REGISTER_UNIT) * WARP
    shared = _round_up(shared_bytes + arch.reserved_shared_bytes, _SHARED_UNIT)
    return {
        "threads": arch.warps // warps,
        "blocks": arch.blocks,
        "registers": arch.registers // _PARTITIONS // warp_registers * _PARTITIONS // warps,
        "shared": arch.shared_bytes // shared,
    }


def occupancy(arch: Architecture, threads: int, registers: int, shared_bytes: int) -> float:
    blocks = min(block_limits(arch, threads, registers, shared_bytes).values())
    return blocks * -(-threads // WARP) / arch.warps


def curves(arch: Architecture, threads: int, registers: int, shared_bytes: int) -> dict[str, list]:
    """The (amount, occupancy) at each step, as one resource varies and the rest stay."""
    most = arch.shared_bytes - arch.reserved_shared_bytes
    register_steps = [*range(_REGISTER_UNIT, MAX_REGISTERS, _REGISTER_UNIT), MAX_REGISTERS]
    shared_steps = {
        arch.shared_bytes // blocks // _SHARED_UNIT * _SHARED_UNIT - arch.reserved_shared_bytes
        for blocks in range(1, arch.blocks + 1)
    }
    return {
        "registers": [(n, occupancy(arch, threads, n, shared_bytes)) for n in (0, *register_steps)],
        "shared": [
            (n, occupancy(arch, threads, registers, n)) for n in sorted({0, most, *shared_steps})
        ],
    }
