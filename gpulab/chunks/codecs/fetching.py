"""Brings the encoded bytes of some chunks from a store."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpulab.chunks.codecs import files, shards
from gpulab.chunks.codecs.chains import Chain, Sharding
from gpulab.chunks.codecs.files import Allocate, Pieces, Request
from gpulab.chunks.codecs.shards import Index

_GAP_BYTES = 2**16  # a shorter gap between two chunks of a shard is cheaper to read than to skip


def fetched(array: Any, chain: Chain, chunks: Sequence[Index], allocate: Allocate) -> Pieces:
    """A piece for each chunk, without its checksum, which has been verified."""
    if chain.sharding:
        pieces = _from_shards(array, chain, chain.sharding, chunks, allocate)
    else:
        requests = [(shards.key_of(array, chunk), slice(None)) for chunk in chunks]
        pieces = files.read(array.store_path, requests, allocate)
    for number in np.flatnonzero(pieces.sizes >= 0).tolist() if chain.checksum else ():
        try:
            pieces.sizes[number] = len(shards.verified(pieces.piece(number)))
        except ValueError as error:
            raise shards.damaged(array, chunks[number], error) from None
    return pieces


def _from_shards(
    array: Any, chain: Chain, sharding: Sharding, chunks: Sequence[Index], allocate: Allocate
) -> Pieces:
    members = {shards.key_of(array, f): m for f, m in shards.by_file(chunks, chain).items()}
    size = sharding.index_bytes
    part = slice(0, size) if sharding.index_first else slice(-size, None)
    indexes = files.read(array.store_path, [(key, part) for key in members], files.plain_bytes)
    requests: list[Request] = []
    # Of each chunk: the request that brings it, and its start and size there.
    places = np.tile([0, 0, -1], (len(chunks), 1))
    for shard, (key, wanted) in enumerate(members.items()):
        if indexes.sizes[shard] < 0:
            continue
        try:
            entries = shards.entries(indexes.piece(shard), sharding).tolist()
        except ValueError as error:
            cause = f"in its shard's index, {error}"
            raise shards.damaged(array, chunks[wanted[0][0]], cause) from None
        for start, size, number in sorted((*entries[slot], number) for number, slot in wanted):
            if start == size == -1:
                continue
            if start < 0 or not 0 <= size <= 2 * chain.nbytes + 2**10:
                raise shards.damaged(
                    array, chunks[number], "its shard's index has no sound place for it"
                )
            last = requests[-1][1] if requests and requests[-1][0] == key else None
            if last and start <= last.stop + _GAP_BYTES:
                requests[-1] = key, slice(last.start, max(last.stop, start + size))
            else:
                requests.append((key, slice(start, start + size)))
            places[number] = len(requests) - 1, start - requests[-1][1].start, size
    found = files.read(array.store_path, requests, allocate)
    request, starts, sizes = places.T
    if not requests:
        return Pieces(found.data, starts, sizes)
    if (short := (sizes >= 0) & (starts + sizes > found.sizes[request])).any():
        raise shards.damaged(array, chunks[int(short.argmax())], "its shard is cut short")
    return Pieces(found.data, found.starts[request] + starts, sizes)
