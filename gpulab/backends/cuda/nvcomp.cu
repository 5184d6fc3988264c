// Guards against what nvCOMP does with damaged input.

typedef unsigned char byte;
typedef long long i64;

// Whether an LZ4 block fills `room` exactly, and copies only from what it has written.
__device__ bool is_sound(const byte *data, i64 size, i64 room) {
    i64 at = 0, written = 0;
    auto length = [&](i64 found) {  // 15 goes on in further bytes, up to one that isn't 255
        for (int more = found == 15 ? 255 : 0; more == 255 && at < size;) found += more = data[at++];
        return found;
    };
    while (at < size) {
        int token = data[at++];
        i64 literals = length(token >> 4);
        at += literals, written += literals;
        if (at + 2 > size) return at == size && written == room;
        int back = data[at] | data[at + 1] << 8;
        at += 2;
        if (!back || back > written) return false;
        written += length(token & 15) + 4;
    }
    return false;
}

// nvCOMP writes past the target of a damaged block, so this empties one. `streams` has four rows:
// sources, their sizes, targets and theirs. A block of one thread takes each stream.
extern "C" __global__ void vet_lz4(i64 *streams) {
    i64 *own = streams + blockIdx.x, count = gridDim.x;
    if (!is_sound((const byte *)own[0], own[count], own[3 * count])) own[count] = 0;
}

// The only way to stop another kernel: it ends the context.
extern "C" __global__ void stop() { __trap(); }
