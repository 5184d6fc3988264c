"""Makes a launch on copies in the worker process, and copies back if it succeeds."""

import re
import sys
import warnings

from gpulab.errors import LaunchError, Location
from gpulab.measure.copies import arrays_on, assign, without_data
from gpulab.measure.shipping import Shipment, shipped
from gpulab.runtime import tensors
from gpulab.runtime.call import Call
from gpulab.runtime.worker import Fault, lease

_ASSERTION = re.compile(
    r"^(?P<file>.+?):(?P<line>\d+):.*?(?P<block>\[\d+, ?\d+, ?\d+\])(?P<rest>.*)$", re.M
)


def launch_safely(call: Call) -> None:
    """Makes the launch in the worker, or with a warning here if it needs this process's memory."""
    call.prepare()
    if hidden := call.hidden_effects():
        warnings.warn(
            f"--safe can't protect {call.kernel.__name__}, since it {hidden}, which the worker "
            "process doesn't have. It runs in this process.",
            RuntimeWarning,
            stacklevel=1,
        )
        call.start()
        call.device.wait()
        return
    written = {array.name: array for array in call.effects().written}
    with lease(call.device) as turn:
        worker = turn.worker
        with shipped(call) as shipment:
            worker.output()
            try:
                worker.call(_launch, shipment, without_data(call), set(written))
            except Fault as fault:
                raise explained(fault, worker.output()) from None
            finally:
                sys.stdout.write(worker.output())
            tensors.note_writes([call.owners[i] for i in call.prepare().written])
            with call.device.current():
                for span in shipment.spans:
                    for sent in (a for a in span.arrays if a.name in written and a.size):
                        assign(
                            written[sent.name].bits(),
                            span.view(shipment.stored(span), sent, "i"),
                        )
                call.device.wait()


def explained(fault: Fault, output: str) -> LaunchError:
    """The fault, with the line and the message of a failed assertion, which the driver prints."""
    if found := _ASSERTION.search(output):
        text = found["rest"].rpartition("]")[2].strip(" :,")
        message = f"An assertion failed in block {found['block']}{f': {text}' if text else '.'}"
        return LaunchError(message, Location(found["file"], int(found["line"])))
    return LaunchError(f"{fault.message} Your arrays are unchanged. gl.check finds the line.")


def _launch(shipment: Shipment, call: Call, written: set[str]) -> None:
    memory = shipment.unpack()
    call.on(arrays_on(memory)).start()
    shipment.device.wait()
    for span, copy in memory.items():
        if any(array.name in written for array in span.arrays):
            assign(shipment.stored(span), copy)
