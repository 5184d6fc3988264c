"""How many blocks of a kernel fit on one SM."""

from gpulab.backends.cuda.architectures import Architecture
from gpulab.runtime.tile_call import TileCall
from gpulab.tileir import Kind
from gpulab.tileir.ir import BITS

WARP = 32
MAX_REGISTERS = 255
_REGISTER_UNIT = 8  # a thread's registers come in multiples of this
_SHARED_UNIT = 128
_PARTITIONS = 4  # of the register file; a warp's registers lie in one


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def block_limits(
    arch: Architecture, threads: int, registers: int, shared_bytes: int, tensor_columns: int = 0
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
    } | ({"tensor memory": arch.tensor_columns // tensor_columns} if tensor_columns else {})


def occupancy(
    arch: Architecture, threads: int, registers: int, shared_bytes: int, tensor_columns: int = 0
) -> float:
    blocks = min(block_limits(arch, threads, registers, shared_bytes, tensor_columns).values())
    return blocks * -(-threads // WARP) / arch.warps


def curves(
    arch: Architecture, threads: int, registers: int, shared_bytes: int, tensor_columns: int = 0
) -> dict[str, list]:
    """The (amount, occupancy) at each step, as one resource varies and the rest stay."""
    most = arch.shared_bytes - arch.reserved_shared_bytes
    register_steps = [*range(_REGISTER_UNIT, MAX_REGISTERS, _REGISTER_UNIT), MAX_REGISTERS]
    shared_steps = {
        arch.shared_bytes // blocks // _SHARED_UNIT * _SHARED_UNIT - arch.reserved_shared_bytes
        for blocks in range(1, arch.blocks + 1)
    }
    return {
        "registers": [
            (n, occupancy(arch, threads, n, shared_bytes, tensor_columns))
            for n in (0, *register_steps)
        ],
        "shared": [
            (n, occupancy(arch, threads, registers, n, tensor_columns))
            for n in sorted({0, most, *shared_steps})
        ],
    }


def accumulator_registers(call: TileCall, arch: Architecture) -> int:
    """The registers of a block's largest accumulator, or 0 where that lies in tensor memory."""
    products = (op.type for op in call.program().body.find(Kind.MATMUL))
    needed = max((tile.size * BITS[tile.element] // 32 for tile in products), default=0)
    return 0 if arch.tensor_columns else needed


def accumulator_problem(call: TileCall, arch: Architecture) -> str:
    """Says so if the accumulator can't fit in registers with the call's hints."""
    hints, needed = call.kernel.hints_for(arch.name), accumulator_registers(call, arch)
    room = arch.registers // (hints.get("occupancy") or 1)
    if warps := hints.get("num_worker_warps"):
        room = min(room, warps * WARP * MAX_REGISTERS)
    if needed < room * (hints.get("num_ctas") or 1):
        return ""
    return f"Its accumulator alone takes {needed:,} registers of the {room:,} that a block has."
