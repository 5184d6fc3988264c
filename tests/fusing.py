"""What the tests of fusion share."""

import pytest

from gpulab.derive.fusion import on_cpu, on_cuda


@pytest.fixture(autouse=True)
def every_fusion_is_kept(request, monkeypatch):
    """On a GPU, small arrays would leave it to chance which merged kernels get tested."""
    if "timed" not in request.node.name:
        monkeypatch.setattr(on_cuda, "variants", on_cpu.variants)
        monkeypatch.setattr(on_cuda, "fastest", on_cpu.fastest)
