"""One step of heat diffusion. `out` is the interior: two rows and two columns smaller than `x`."""

import cuda.tile as ct

import gpulab as gl


@gl.kernel
def stencil(
    x: ct.Array, out: ct.Array, rate: float, TM: ct.Constant[int], TN: ct.Constant[int]
) -> None:
    index = (ct.bid(1), ct.bid(0))
    rows, columns = out.shape

    def shifted(down: int, right: int) -> ct.Tile:
        window = x.slice(0, down, down + rows).slice(1, right, right + columns)
        return ct.load(window, index, (TM, TN), allow_tma=False)

    centre = shifted(1, 1)
    around = shifted(0, 1) + shifted(2, 1) + shifted(1, 0) + shifted(1, 2)
    ct.store(out, index, centre + rate * (around - 4 * centre), allow_tma=False)


def grid(args: dict) -> tuple[int, int]:
    rows, columns = args["out"].shape
    return ct.cdiv(columns, args["TN"]), ct.cdiv(rows, args["TM"])


def bind(x: ct.Array, out: ct.Array, rate: float = 0.2) -> gl.Call:
    return stencil[grid].bind(x, out, rate, TM=4, TN=128)
