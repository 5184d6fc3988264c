"""One step of heat diffusion. `out` is the interior: two rows and two columns smaller than `x`."""

import cuda.tile as ct

import gpulab as gl


@gl.kernel(occupancy=16)
def stencil(
    x: ct.Array, out: ct.Array, rate: float, TM: ct.Constant[int], TN: ct.Constant[int]
) -> None:
    # ct.load of slices that are shifted by one element reaches little more than half this speed.
    i = ct.bid(1) * TM + ct.arange(TM, dtype=ct.int32)[:, None]
    j = ct.bid(0) * TN + ct.arange(TN, dtype=ct.int32)[None, :]

    def shifted(down: int, right: int) -> ct.Tile:
        return ct.gather(x, (i + down, j + right))

    centre = shifted(1, 1)
    around = shifted(0, 1) + shifted(2, 1) + shifted(1, 0) + shifted(1, 2)
    ct.scatter(out, (i, j), centre + rate * (around - 4 * centre))


def grid(args: dict) -> tuple[int, int]:
    rows, columns = args["out"].shape
    return ct.cdiv(columns, args["TN"]), ct.cdiv(rows, args["TM"])


def bind(x: ct.Array, out: ct.Array, rate: float = 0.2) -> gl.Call:
    return stencil[grid].bind(x, out, rate, TM=4, TN=256)
