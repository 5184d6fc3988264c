"""Samples which instruction each warp is at, and why it doesn't go on."""

import ctypes
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from gpulab.backends.cuda import cupti
from gpulab.errors import DeviceError

ATTRIBUTES = {
    "SAMPLING_PERIOD": 1,
    "STALL_REASON": 2,
    "HARDWARE_BUFFER_SIZE": 4,
    "ENABLE_START_STOP_CONTROL": 6,
    "SAMPLING_DATA_BUFFER": 8,
}
_HARDWARE_BYTES = 32 << 20  # the default is 512 MiB, which takes half a second to set up
_RECORDS = 4096  # in one read
_NAME_BYTES = 128
_PREFIX = "smsp__pcsamp_warps_issue_stalled_"


class WarpState(NamedTuple):
    """`offset` is in `function`'s code. `stall` is NVIDIA's name, as "long_scoreboard"."""

    function: str
    offset: int
    stall: str


class _Records:
    """Room for CUPTI to write a record for each instruction, with a count for each stall."""

    def __init__(self, stalls: int) -> None:
        self.rows = np.zeros(_RECORDS, cupti.RECORDS["CUpti_PCSamplingPCData"])
        self.counts = np.zeros((_RECORDS, stalls), cupti.RECORDS["CUpti_PCSamplingStallReason"])
        self.rows["size"] = self.rows.itemsize
        steps = np.arange(_RECORDS) * self.counts.strides[0]
        self.rows["stallReason"] = self.counts.ctypes.data + steps
        kind = cupti.RECORDS["CUpti_PCSamplingData"]
        self.header = kind(ctypes.sizeof(kind), _RECORDS, pPcData=self.rows.ctypes.data)


class PcSampler:
    """`samples` has those that fell in one cubin, and `elsewhere` counts the rest."""

    def __init__(self, context: int, cubin: bytes, log2_period: int) -> None:
        self.samples: Counter[WarpState] = Counter()
        self._context, self._taken = context, 0
        self._crc = cupti.call("GetCubinCrc", cubinSize=len(cubin), cubin=cubin).cubinCrc
        self._stalls = self._stall_names()
        self._theirs, self._ours = (_Records(len(self._stalls)) for _ in range(2))
        self._wanted = (ctypes.c_uint32 * len(self._stalls))(*self._stalls)
        settings = {
            "SAMPLING_PERIOD": (log2_period,),
            "STALL_REASON": (len(self._wanted), ctypes.addressof(self._wanted)),
            "HARDWARE_BUFFER_SIZE": (_HARDWARE_BYTES,),
            "ENABLE_START_STOP_CONTROL": (1,),
            "SAMPLING_DATA_BUFFER": (ctypes.addressof(self._theirs.header),),
        }
        kind = cupti.RECORDS["CUpti_PCSamplingConfigurationInfo"]
        given = (kind * len(settings))(*(kind(ATTRIBUTES[k], 0, v) for k, v in settings.items()))
        self._call(
            "SetConfigurationAttribute",
            numAttributes=len(given),
            pPCSamplingConfigurationInfo=given,
        )

    @property
    def elsewhere(self) -> int:
        return max(self._taken - self.samples.total(), 0)

    def clear(self) -> None:
        self.samples, self._taken = Counter(), 0

    def _call(self, function: str, **given: Any) -> None:
        cupti.call(f"PCSampling{function}", ctx=self._context, **given)

    def _stall_names(self) -> dict[int, str]:
        """The stalls' names by index, without their "_not_issued" variants.

        Those count only the cycles in which no warp issued an instruction.
        """
        self._call("GetNumStallReasons", numStallReasons=(count := ctypes.c_size_t()))
        indices = (ctypes.c_uint32 * count.value)()
        texts = [ctypes.create_string_buffer(_NAME_BYTES) for _ in indices]
        self._call(
            "GetStallReasons",
            numStallReasons=count.value,
            stallReasonIndex=indices,
            stallReasons=(ctypes.c_void_p * count.value)(*map(ctypes.addressof, texts)),
        )
        names = zip(indices, (text.value.decode() for text in texts), strict=True)
        return {
            index: name.removeprefix(_PREFIX)
            for index, name in names
            if name.startswith(_PREFIX) and not name.endswith("_not_issued")
        }

    @contextmanager
    def running(self) -> Iterator[None]:
        """The GPU must be idle at both ends."""
        self._call("Start")
        try:
            yield
        finally:
            self._call("Stop")
        self._read()
        header = self._ours.header
        self._taken += header.totalSamples - header.droppedSamples
        while header.remainingNumPcs:
            self._read()

    def _read(self) -> None:
        records = self._ours
        self._call("GetData", pcSamplingData=records.header)
        fields = ["cubinCrc", "functionName", "pcOffset", "stallReasonCount"]
        rows = records.rows[: records.header.totalNumPcs][fields].tolist()
        for (crc, name, offset, count), counts in zip(rows, records.counts, strict=False):
            if crc == self._crc:
                function = ctypes.string_at(name).decode()
                for stall, samples in counts[:count].tolist():
                    if samples and stall in self._stalls:
                        self.samples[WarpState(function, offset, self._stalls[stall])] += samples


@contextmanager
def pc_sampler(context: int, cubin: bytes, log2_period: int) -> Iterator[PcSampler]:
    """Each SM gives a sample of one warp every 2 ** log2_period cycles."""
    cupti.call("PCSamplingEnable", ctx=context)
    try:
        # CUPTI writes to the sampler's memory until it is disabled, so this name holds on to it.
        sampler = PcSampler(context, cubin, log2_period)
        yield sampler
    finally:
        with suppress(DeviceError):  # it fails if sampling never began, and would hide the cause
            cupti.call("PCSamplingDisable", ctx=context)
