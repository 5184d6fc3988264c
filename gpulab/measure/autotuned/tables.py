"""The JSON file in which `gl.autotune` keeps its choices."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from gpulab.errors import Error

VERSION = 1
# These tell one entry from another. The first four say what was tuned, and the rest on what.
FIELDS = ("kernel", "source", "space", "key", "gpu", "compiler")
Entry = dict[str, Any]


class ChoiceTable:
    """With no path it lives in memory. A file is replaced whole, so reading it takes no lock."""

    def __init__(self, path: Any) -> None:
        if not isinstance(path, str | os.PathLike | None) or path == "":
            raise Error(f"`table` is the path of a JSON file, not {path!r}.")
        self.path = None if path is None else Path(path).expanduser().resolve()
        self.unsaved: list[Entry] = []
        self.entries()

    def entries(self) -> list[Entry]:
        return [*self._read()["entries"], *self.unsaved]

    def _read(self) -> dict[str, Any]:
        try:
            data = self.path.read_bytes() if self.path else b""
            content: Any = json.loads(data) if data else {"version": VERSION, "entries": []}
        except FileNotFoundError:
            return {"version": VERSION, "entries": []}
        except OSError as error:
            raise Error(f"The table {self.path} can't be read: {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise self.damaged(f"it isn't JSON ({error})") from None
        version = content.get("version") if isinstance(content, dict) else None
        if type(version) is not int or version < 1:
            raise self.damaged('it has no "version" that is a whole number')
        if version > VERSION:
            raise Error(
                f"The table {self.path} has version {version}, and this gpulab reads version "
                f"{VERSION}. Upgrade gpulab, or name another table."
            )
        if not isinstance(content.get("entries"), list):
            raise self.damaged('it has no list of "entries"')
        for number, entry in enumerate(content["entries"], 1):
            for name, kind in (*((field, str) for field in FIELDS), ("config", dict)):
                if not (isinstance(entry, dict) and isinstance(entry.get(name), kind)):
                    raise self.damaged(f'entry {number} has no proper "{name}"')
        return content

    def damaged(self, cause: str) -> Error:
        return Error(
            f"The table {self.path} is damaged: {cause}. It is left as it is. Mend it, or delete "
            "it to tune again."
        )

    @contextmanager
    def locked(self) -> Iterator[str]:
        """Keeps other processes waiting. Gives the reason why the file can't be written, if any."""
        if self.path is None:
            yield ""
            return
        lock = FileLock(f"{self.path}.lock")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except OSError as error:
            yield str(error)
            return
        try:
            yield ""
        finally:
            lock.release()

    def add(self, entry: Entry, refusal: str = "") -> str:
        """Saves the entry, and returns the reason if its file couldn't be written, or else "".

        Call it inside `locked`, and pass what that gave as `refusal`.
        """
        if self.path and not refusal:
            content, draft = self._read(), Path(f"{self.path}.draft")
            # In order, so that two people's additions seldom meet in a merge.
            entries = sorted([*content["entries"], entry], key=lambda x: [x[f] for f in FIELDS])
            try:
                with draft.open("w", encoding="utf-8", newline="\n") as file:
                    file.write(json.dumps(content | {"entries": entries}, indent=2) + "\n")
                    file.flush()
                    os.fsync(file.fileno())
                if self.path.exists():
                    shutil.copymode(self.path, draft)
                draft.replace(self.path)
                return ""
            except OSError as error:
                draft.unlink(missing_ok=True)
                refusal = str(error)
        self.unsaved.append(entry)
        return refusal
