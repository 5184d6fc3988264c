"""NVIDIA's profiling library, whose own Python binding has neither PC sampling nor ranges.

Each function takes one struct, which begins with its own size. So a later CUPTI accepts the fields
of 13.0, which are these. tests/test_cupti.py holds them to the headers.
"""

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

from cuda import pathfinder

from gpulab.backends.cuda import driver
from gpulab.errors import DeviceError

_ACCESS = (
    "Run as root, which in a container also takes --cap-add=SYS_ADMIN, or have the kernel module "
    "loaded with NVreg_RestrictProfilingToAdminUsers=0: https://developer.nvidia.com/ERR_NVGPUCTRPERM"
)
_BUSY = (
    "another profiler has its counters. Try again when Nsight or another process's profile has "
    "ended. `dcgmi profile --pause` pauses DCGM."
)
_OTHERWISE = (
    "Another profiler may have its counters, or the driver may keep them for administrators. "
    f"{_ACCESS}"
)
# Each status that has a cause worth telling. CUPTI can't name them when it fails to start.
FAILURES = {
    8: ("OUT_OF_MEMORY", "it has no room for the samples. Free some memory."),
    15: ("NOT_INITIALIZED", "CUPTI doesn't fit the driver. Install a nvidia-cuda-cupti as old as it."),
    26: ("HARDWARE_BUSY", _BUSY),
    27: ("NOT_SUPPORTED", "it or its driver offers no profiling."),
    33: ("VIRTUALIZED_DEVICE_NOT_SUPPORTED", "this kind of virtual GPU has no counters."),
    35: ("INSUFFICIENT_PRIVILEGES", f"the driver keeps its counters for administrators. {_ACCESS}"),
    39: ("MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED", _BUSY),
    40: ("VIRTUALIZED_DEVICE_INSUFFICIENT_PRIVILEGES", "its host has not enabled profiling for it."),
}  # fmt: skip


def _struct(**fields: Any) -> Any:
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


def _sampling(**fields: Any) -> Any:
    return _struct(size=c_size_t, pPriv=c_void_p, ctx=c_void_p, **fields)


def _plain(**fields: Any) -> Any:
    return _struct(structSize=c_size_t, pPriv=c_void_p, **fields)


def _range(**fields: Any) -> Any:
    return _plain(pRangeProfilerObject=c_void_p, **fields)


def _host(**fields: Any) -> Any:
    return _plain(pHostObject=c_void_p, **fields)


RECORDS = {
    "CUpti_PCSamplingStallReason": _struct(pcSamplingStallReasonIndex=c_uint32, samples=c_uint32),
    "CUpti_PCSamplingPCData": _struct(
        size=c_size_t, cubinCrc=c_uint64, pcOffset=c_uint64, functionIndex=c_uint32, pad=c_uint32,
        functionName=c_void_p, stallReasonCount=c_size_t, stallReason=c_void_p,
        correlationId=c_uint32,
    ),
    "CUpti_PCSamplingData": _struct(
        size=c_size_t, collectNumPcs=c_size_t, totalSamples=c_uint64, droppedSamples=c_uint64,
        totalNumPcs=c_size_t, remainingNumPcs=c_size_t, rangeId=c_uint64, pPcData=c_void_p,
        nonUsrKernelsTotalSamples=c_uint64, hardwareBufferFull=c_uint8,
    ),
    "CUpti_PCSamplingConfigurationInfo": _struct(
        attributeType=c_int, attributeStatus=c_int, attributeData=c_uint64 * 3
    ),
}  # fmt: skip
PARAMETERS = {
    "GetCubinCrc": _struct(size=c_size_t, cubinSize=c_size_t, cubin=c_char_p, cubinCrc=c_uint64),
    "PCSamplingEnable": _sampling(),
    "PCSamplingDisable": _sampling(),
    "PCSamplingStart": _sampling(),
    "PCSamplingStop": _sampling(),
    "PCSamplingGetNumStallReasons": _sampling(numStallReasons=c_void_p),
    "PCSamplingGetStallReasons": _sampling(
        numStallReasons=c_size_t, stallReasonIndex=c_void_p, stallReasons=c_void_p
    ),
    "PCSamplingSetConfigurationAttribute": _sampling(
        numAttributes=c_size_t, pPCSamplingConfigurationInfo=c_void_p
    ),
    "PCSamplingGetData": _sampling(pcSamplingData=c_void_p),
    "ProfilerInitialize": _plain(),
    "ProfilerDeInitialize": _plain(),
    "DeviceGetChipName": _plain(deviceIndex=c_size_t, pChipName=c_char_p),
    "ProfilerHostInitialize": _plain(
        profilerType=c_int, pChipName=c_char_p, pCounterAvailabilityImage=c_void_p,
        pHostObject=c_void_p,
    ),
    "ProfilerHostConfigAddMetrics": _host(ppMetricNames=c_void_p, numMetrics=c_size_t),
    "ProfilerHostGetConfigImageSize": _host(configImageSize=c_size_t),
    "ProfilerHostGetConfigImage": _host(configImageSize=c_size_t, pConfigImage=c_void_p),
    "ProfilerHostEvaluateToGpuValues": _host(
        pCounterDataImage=c_void_p, counterDataImageSize=c_size_t, rangeIndex=c_size_t,
        ppMetricNames=c_void_p, numMetrics=c_size_t, pMetricValues=c_void_p,
    ),
    "RangeProfilerEnable": _plain(ctx=c_void_p, pRangeProfilerObject=c_void_p),
    "RangeProfilerDisable": _range(),
    "RangeProfilerGetCounterDataSize": _range(
        pMetricNames=c_void_p, numMetrics=c_size_t, maxNumOfRanges=c_size_t,
        maxNumRangeTreeNodes=c_uint32, counterDataSize=c_size_t,
    ),
    "RangeProfilerCounterDataImageInitialize": _range(
        counterDataSize=c_size_t, pCounterData=c_void_p
    ),
    "RangeProfilerSetConfig": _range(
        configSize=c_size_t, pConfig=c_void_p, counterDataImageSize=c_size_t,
        pCounterDataImage=c_void_p, range=c_int, replayMode=c_int, maxRangesPerPass=c_size_t,
        numNestingLevels=c_uint16, minNestingLevel=c_uint16, passIndex=c_size_t,
        targetNestingLevel=c_uint16,
    ),
    "RangeProfilerStart": _range(),
    "RangeProfilerStop": _range(
        passIndex=c_size_t, targetNestingLevel=c_size_t, isAllPassSubmitted=c_uint8
    ),
    "RangeProfilerDecodeData": _range(numOfRangeDropped=c_size_t),
    "RangeProfilerGetCounterDataInfo": _plain(
        pCounterDataImage=c_void_p, counterDataImageSize=c_size_t, numTotalRanges=c_size_t
    ),
}  # fmt: skip


@cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cupti").abs_path)
    except pathfinder.DynamicLibNotFoundError:
        raise DeviceError(f"Profiling needs CUPTI. {driver.INSTALL_GPU_EXTRA}") from None


def call(function: str, **given: Any) -> Any:
    """Calls `cupti<function>` with these fields, and returns the struct that CUPTI has filled.

    A ctypes object is passed by its address.
    """
    kind = PARAMETERS[function]
    last = getattr(kind, kind._fields_[-1][0])
    parameters = kind(last.offset + last.size)
    for name, value in given.items():
        plain = isinstance(value, int | bytes)
        setattr(parameters, name, value if plain else ctypes.addressof(value))
    if status := getattr(library(), f"cupti{function}")(ctypes.byref(parameters)):
        raise driver.lost_context() or refusal(function, status)
    return parameters


def refusal(function: str, status: int) -> DeviceError:
    if status in FAILURES:
        return DeviceError(f"The GPU can't be profiled: {FAILURES[status][1]}")
    return DeviceError(
        f"The GPU can't be profiled: cupti{function} gave status {status}. {_OTHERWISE}"
    )
