"""Finds, in encoded chunks, the streams that nvCOMP decodes.

nvCOMP trusts its input, so every header and length is checked here. Each function works on all of a
batch's chunks at once. The formats are Zstd's RFC 8878 and c-blosc's README_CHUNK_FORMAT.
"""

from typing import NamedTuple

import numpy as np

from gpulab.chunks.codecs.chains import Chain
from gpulab.chunks.codecs.files import Pieces

RAW, ZSTD, LZ4 = range(3)
BYTE_SHUFFLE, BIT_SHUFFLE = 1, 2  # as in chunks.cu
BLOSC_HEADER = 16
_BLOSC_KINDS = np.array([-1, LZ4, -1, -1, ZSTD, -1, -1, -1])  # by the flags' top three bits
_ZSTD_MAGIC, _ZSTD_BLOCK = 0xFD2FB528, 2**17


class Irregular(Exception):
    """A chunk is damaged, or uses a part of its format that only the host decodes."""


class Frames(NamedTuple):
    """`size` bytes at `start` in the batch decode to `room` bytes at `target`.

    Targets count from the first decoded chunk, and the chunks follow each other.
    """

    kind: np.ndarray
    start: np.ndarray
    size: np.ndarray
    target: np.ndarray
    room: np.ndarray

    def of_kind(self, kind: int) -> np.ndarray:
        """The other fields, as rows."""
        return np.array(self[1:], np.int64)[:, self.kind == kind]


def frames_in(pieces: Pieces, chain: Chain) -> tuple[Frames, np.ndarray]:
    """The streams in the chunks that exist, and a row for each such chunk's shuffle.

    A row has the shuffle's kind, element size and block size. Raises `Irregular` if a check fails.
    """
    data, start, size = pieces.data, *(row[pieces.sizes >= 0] for row in pieces[1:])
    ones, shuffles = np.ones_like(start), np.zeros((len(start), 3), np.int64)
    target, room = np.arange(len(start)) * chain.nbytes, ones * chain.nbytes
    _require(size > 0)
    if chain.compressor == "blosc":
        frames, shuffles = _blosc(data, start, size, target, chain.nbytes)
    elif chain.compressor == "lz4":  # numcodecs puts the decoded size first
        _require((size > 4) & (_numbers(data, start, 4) == room))
        frames = Frames(ones * LZ4, start + 4, size - 4, target, room)
    else:
        frames = Frames(ones * (ZSTD if chain.compressor else RAW), start, size, target, room)
    _require((frames.kind != RAW) | (frames.size == frames.room))
    start, size, _, room = frames.of_kind(ZSTD)
    _check_zstd(data, start, start + size, room)
    return frames, shuffles


def _require(holds: np.ndarray) -> None:
    if not holds.all():
        raise Irregular


def _numbers(data: np.ndarray, at: np.ndarray, width: int) -> np.ndarray:
    """Little-endian. What is read past a chunk's end is nonsense, which a later check refuses."""
    places = np.arange(width)
    return (data.take(at[:, None] + places, mode="clip").astype(np.int64) << 8 * places).sum(1)


def _check_zstd(data: np.ndarray, at: np.ndarray, end: np.ndarray, room: np.ndarray) -> None:
    """Each is one frame of the right size, with no dictionary or checksum, and blocks that fill it."""
    flags = _numbers(data, at + 4, 1)
    _require((_numbers(data, at, 4) == _ZSTD_MAGIC) & (flags & 0xF == 0))
    single = flags >> 5 & 1
    width = np.where(flags >> 6, 1 << (flags >> 6), single)
    at = at + 6 - single
    stated = _numbers(data, at, 8) & np.where(width < 8, (1 << 8 * (width % 8)) - 1, -1)
    _require((width == 0) | (stated + 256 * (width == 2) == room))
    at = at + width
    for _ in range(room.max(initial=0) // 2**10 + 16):  # no encoder makes more blocks
        if not len(at):
            return
        header = _numbers(data, at, 3)
        last, kind, size = (header & 1).astype(bool), header >> 1 & 3, header >> 3
        at = at + 3 + np.where(kind == 1, 1, size)  # kind 1 stores one byte, to be repeated
        _require((kind != 3) & (size <= _ZSTD_BLOCK) & np.where(last, at == end, at < end))
        at, end = at[~last], end[~last]
    raise Irregular


def _blosc(
    data: np.ndarray, start: np.ndarray, size: np.ndarray, target: np.ndarray, nbytes: int
) -> tuple[Frames, np.ndarray]:
    """A chunk is cut into blocks, which are shuffled, and may be split by their elements' bytes."""
    version, flags, element = (_numbers(data, start + at, 1) for at in (0, 2, 3))
    total, block, stated = (_numbers(data, start + at, 4) for at in (4, 8, 12))
    kind, copied = _BLOSC_KINDS[flags >> 5], (flags & 2).astype(bool)
    _require((version == 2) & (flags & 8 == 0) & (element > 0) & (copied | (kind >= 0)))
    _require((total == nbytes) & (stated == size) & (block >= min(nbytes // 2, 64)) & (block > 0))
    shuffle = np.select(
        [copied, (flags & 1 > 0) & (element > 1), flags & 4 > 0], [0, BYTE_SHUFFLE, BIT_SHUFFLE]
    )
    whole = (0 * kind + RAW, start + BLOSC_HEADER, size - BLOSC_HEADER, target, total)
    found = [np.array(whole)[:, copied]]

    # From here on there is a row for each block, and `of` is its chunk.
    counts = np.where(copied, 0, -(-nbytes // block))
    _require(BLOSC_HEADER + 4 * counts <= size)
    of = np.repeat(np.arange(len(start)), counts)
    number = np.arange(len(of)) - (np.cumsum(counts) - counts)[of]
    at = start[of] + _numbers(data, start[of] + BLOSC_HEADER + 4 * number, 4)
    room = np.minimum(block[of], nbytes - number * block[of])
    may_split = (flags & 16 == 0) & (element <= 16) & (block // element >= 128)
    splits = np.where(may_split[of] & (room == block[of]), element[of], 1)
    _require(room % splits == 0)
    room, to = room // splits, target[of] + number * block[of]
    for split in range(splits.max(initial=0)):
        of, at, room, to, splits = (row[splits > split] for row in (of, at, room, to, splits))
        length = _numbers(data, at, 4)
        _require((length > 0) & (at + 4 + length <= (start + size)[of]))
        found.append(np.array([np.where(length == room, RAW, kind[of]), at + 4, length, to, room]))
        at, to = at + 4 + length, to + room
    return Frames(*np.concatenate(found, axis=1)), np.stack([shuffle, element, block], axis=1)
