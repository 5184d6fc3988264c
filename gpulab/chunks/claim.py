"""One write's hold on its target.

While it lasts, the target has a folder of empty marker files. A task writes only if it sees the
permit among them, so a worker that looks at another disk, or that comes too late, writes nothing.
"""

import os
import re
import secrets
import socket
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from zarr.buffer import default_buffer_prototype
from zarr.storage import LocalStore, StorePath, WrapperStore

from gpulab.chunks.gate import Gate
from gpulab.chunks.zarr_internals import awaited
from gpulab.errors import LaunchError

MARKERS = ".gpulab-unfinished"
_CHUNK_KEY = re.compile(r"(.*/)?(c|[\d.]+)(\.\w+\.partial)?")


class Claim:
    """A context that marks the target at `place` for as long as one write lasts.

    If the write ends in an error, a `new` target is left as it was found.
    """

    def __init__(self, place: StorePath, new: bool) -> None:
        self.place, self.new, self.name, self.gate = place, new, str(place), Gate()
        self.marker = f"{socket.gethostname()}@{os.getpid()}@{uuid.uuid4().hex}"
        self.permit = f"{self.marker}@permit"
        # A zip file can't lose its markers, so it gets none, and serves only this process.
        self.marked = place.store.supports_deletes
        local = isinstance(place.store, LocalStore)
        self.folder = place.store.root / place.path if local else None
        self.makes_folder = self.folder is not None and not os.path.exists(self.folder)

    def __getstate__(self) -> dict[str, Any]:
        # Unpickling a zip store would open the file anew, and empty it.
        return vars(self) if self.marked else vars(self) | {"place": None}

    def __enter__(self) -> "Claim":
        if self.place.read_only:
            raise LaunchError('The target is read-only. Open it with mode="r+".')
        with self._naming_failures():
            if self.folder and self.folder.is_file():
                raise self._occupied()
            awaited(StorePath.open(self.place.store, self.place.path))
            self._require_no_rival()
            if self.new and (names := listed(self.place)):
                if MARKERS not in names or not awaited(self._has_only_chunks()):
                    raise self._occupied()
                self._clear()  # what a killed process left
            if self.marked:
                self._mark()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.stop()
        # Without the marker, a write from another machine has taken the target over.
        if self.marked and self._sees(self.marker):
            if error and self.new:
                self._clear()
            else:
                awaited((self.place / MARKERS).delete_dir())
        if error and self.makes_folder and self.folder:
            with suppress(OSError):
                self.folder.rmdir()

    def stop(self) -> None:
        """No task starts after this, and those inside `run` in this process have ended."""
        if self.marked:
            awaited((self.place / MARKERS / self.permit).delete())
        self.gate.close()

    def run(self, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `task`, unless the write has stopped or this process doesn't see the permit."""
        with self.gate:
            if self.place is None or (self.marked and not self._sees(self.permit)):
                raise self._out_of_reach(f"A worker on {socket.gethostname()}")
            return task(*args, **kwargs)

    @contextmanager
    def writing(self) -> Iterator[StorePath]:
        """Gives the target, by a store that takes no writes after the block.

        Zarr's own threads would otherwise go on writing after an error.
        """
        with self._naming_failures(), closing(Gate()) as gate:
            store = _GatedStore(self.place.store)
            store.gate = gate
            yield StorePath(store, self.place.path)

    def answer(self) -> int:
        """Leaves proof, for `require_answers`, that this process can write to the target."""
        number = secrets.randbits(63)
        self.run(self.put, {f"{MARKERS}/{number}": b""} if self.marked else {})
        return number

    def require_answers(self, numbers: Sequence[int]) -> None:
        """A worker that was sent a copy of a store in memory answers only in its copy."""
        if self.marked and not all(self._sees(str(number)) for number in numbers):
            raise self._out_of_reach("A worker")

    def put(self, files: Mapping[str, bytes]) -> None:
        with self.writing() as place:
            for key, content in files.items():
                awaited((place / key).set(default_buffer_prototype().buffer.from_bytes(content)))

    def _mark(self) -> None:
        try:
            self.put({f"{MARKERS}/{name}": b"" for name in (self.marker, self.permit)})
            self._require_no_rival()  # one may have started at the same moment
        except BaseException:
            for name in (self.permit, self.marker):
                awaited((self.place / MARKERS / name).delete())
            raise

    def _sees(self, marker: str) -> bool:
        return awaited((self.place / MARKERS / marker).exists())

    def _require_no_rival(self) -> None:
        for name in listed(self.place / MARKERS):
            found = re.fullmatch(rf"{re.escape(socket.gethostname())}@(\d+)@\w+@permit", name)
            if found and name != self.permit and os.path.exists(f"/proc/{found[1]}"):
                raise LaunchError(
                    f"Process {found[1]} is still writing to {self.name}. Wait for it, or stop it."
                )

    async def _has_only_chunks(self) -> bool:
        prefix = self.place.path and f"{self.place.path}/"
        async for key in self.place.store.list_prefix(prefix):
            if not key.startswith(prefix + MARKERS) and not _CHUNK_KEY.fullmatch(key):
                return False
        return True

    def _clear(self) -> None:
        if self.folder is None:
            awaited(self.place.delete_dir())
            return
        # The folder itself may be the user's. The markers go last, in case this is cut short.
        for name in sorted(listed(self.place), key=lambda name: name == MARKERS):
            awaited((self.place / name).delete())

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise LaunchError(f"Can't write to {self.name}: {error}") from error
        except NotImplementedError as error:
            raise LaunchError(f"Can't write to {self.name}: its store only reads.") from error

    def _occupied(self) -> LaunchError:
        return LaunchError(
            f"{self.name} holds data already. Delete it, or pass the open Zarr array to overwrite it."
        )

    def _out_of_reach(self, who: str) -> LaunchError:
        return LaunchError(
            f"{who} can't reach {self.name}, or it was deleted during the write. Use a shared disk "
            "or an object store: a store in memory or in a zip file serves only threads."
        )


def is_unfinished(place: StorePath) -> bool:
    return place.store.supports_listing and bool(listed(place / MARKERS))


class _GatedStore(WrapperStore):
    gate: Gate

    async def set(self, key: str, value: Any) -> None:
        with self.gate:
            await super().set(key, value)

    async def delete(self, key: str) -> None:
        with self.gate:
            await super().delete(key)


def listed(place: StorePath) -> list[str]:
    async def collected(names: AsyncIterator[str]) -> list[str]:
        return [name async for name in names]

    return awaited(collected(place.store.list_dir(place.path)))
