"""The reader, the table of ops, and building and rewriting programs."""

import cuda.tile as ct
import numpy as np

import gpulab as gl


@gl.kernel(occupancy=2)
def advised(x, out, n):
    n = ct.assume_divisible_by(n, 16)
    ct.grid_dependency_control_wait()
    for i in range(0, n, 8):
        start = ct.assume_divisible_by(i, 4)
        part = ct.load(x.slice(0, start, n), 0, 8, latency=3, allow_tma=False)
        ct.store(out.slice(0, i, n), 0, part)
    ct.grid_dependency_control_launch_dependents()


def test_the_users_advice_to_the_compiler_is_kept_and_changes_no_result():
    x, out = np.arange(32, dtype=np.float32), np.zeros(32, np.float32)
    call = advised[1].bind(x, out, 32)
    program = call.program()
    ops = list(program.body.walk())
    [loop] = (op for op in ops if op.name == "for")
    assert [(op.inputs, op.attrs) for op in ops if op.name == "assume"] == [
        (program.body.parameters[-1:], {"divisor": 16}),
        (loop.regions[0].parameters[:1], {"divisor": 4}),
    ]
    names = [op.name for op in ops if op.name.endswith("_tko")]
    assert names == ["gdc_wait_tko", "load_view_tko", "store_view_tko", "gdc_launch_dependents_tko"]
    [hints] = (op.attrs["hints"] for op in ops if "hints" in op.attrs)
    assert hints == {"default": {"allow_tma": False, "latency": 3}}
    assert [each["occupancy"] for each in program.hints.values()] == [2]
    assert gl.check(call).ok
    assert gl.bench(call).bytes_moved == 256
    call()
    assert (out == x).all()
