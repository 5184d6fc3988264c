// Moves elements between a region of an array and its chunks, as Zarr stores them.
// ITEM is the size of an element. A block takes PER_BLOCK elements of one chunk.

typedef unsigned char byte;
typedef long long i64;

constexpr int MAX_AXES = 8, THREADS = 256, PER_BLOCK = 2048;
constexpr int BYTE_SHUFFLE = 1, BIT_SHUFFLE = 2;

struct alignas(ITEM) Element {
    byte bytes[ITEM];
};

// The axes are in the order in which a chunk stores them. `swap` flips a byte's place in its number.
struct Window {
    i64 axes, count, swap;
    i64 chunk[MAX_AXES], shape[MAX_AXES], strides[MAX_AXES];
    byte fill[16];
};

// `bytes` is null for a chunk that isn't stored. `corner` counts from the region's.
struct Chunk {
    byte *bytes;
    i64 shuffle, element, block;
    i64 corner[MAX_AXES];
};

// Whether a chunk's element i lies in the region, and where.
__device__ bool inside(const Window &window, const Chunk &chunk, unsigned i, i64 &offset) {
    bool found = true;
    offset = 0;
#pragma unroll
    for (int axis = MAX_AXES - 1; axis >= 0; axis--) {
        if (axis >= window.axes) continue;
        unsigned length = window.chunk[axis];
        i64 at = chunk.corner[axis] + i % length;
        i /= length;
        found &= 0 <= at && at < window.shape[axis];
        offset += at * window.strides[axis];
    }
    return found;
}

// Byte `at` of a chunk of `total`. Blosc shuffles the whole elements of each block, and leaves alone
// a block whose bits don't make whole bytes.
__device__ byte unshuffled(const Chunk &chunk, unsigned at, unsigned total) {
    if (!chunk.shuffle) return chunk.bytes[at];
    unsigned block = chunk.block, element = chunk.element, first = at / block * block;
    unsigned count = min(block, total - first) / element;
    unsigned i = (at - first) / element, part = (at - first) % element;
    if (i >= count || (chunk.shuffle == BIT_SHUFFLE && count % 8)) return chunk.bytes[at];
    const byte *plane = chunk.bytes + first + part * count;
    if (chunk.shuffle == BYTE_SHUFFLE) return plane[i];
    byte value = 0;
    for (int bit = 0; bit < 8; bit++) value |= (plane[bit * (count / 8) + i / 8] >> i % 8 & 1) << bit;
    return value;
}

extern "C" __global__ void place(Window window, const Chunk *chunks, Element *region) {
    unsigned blocks = (window.count + PER_BLOCK - 1) / PER_BLOCK;
    const Chunk chunk = chunks[blockIdx.x / blocks];
    unsigned first = blockIdx.x % blocks * PER_BLOCK, end = min(first + PER_BLOCK, (unsigned)window.count);
    for (unsigned i = first + threadIdx.x; i < end; i += THREADS) {
        i64 offset;
        if (!inside(window, chunk, i, offset)) continue;
        Element value;
        if (chunk.bytes && !chunk.shuffle && !window.swap) {
            value = ((const Element *)chunk.bytes)[i];
        } else {
#pragma unroll
            for (unsigned j = 0; j < ITEM; j++)
                value.bytes[j] = chunk.bytes ? unshuffled(chunk, i * ITEM + (j ^ window.swap), window.count * ITEM)
                                             : window.fill[j];
        }
        region[offset] = value;
    }
}

// Sets `used` for each chunk that holds anything but the fill value.
extern "C" __global__ void cut(Window window, const Chunk *chunks, const Element *region, int *used) {
    unsigned blocks = (window.count + PER_BLOCK - 1) / PER_BLOCK;
    const Chunk chunk = chunks[blockIdx.x / blocks];
    unsigned first = blockIdx.x % blocks * PER_BLOCK, end = min(first + PER_BLOCK, (unsigned)window.count);
    bool differs = false;
    for (unsigned i = first + threadIdx.x; i < end; i += THREADS) {
        i64 offset;
        Element value, stored;
        bool found = inside(window, chunk, i, offset);
        if (found) value = region[offset];
#pragma unroll
        for (unsigned j = 0; j < ITEM; j++) {
            if (!found) value.bytes[j] = window.fill[j];
            differs |= value.bytes[j] != window.fill[j];
        }
        stored = value;
        if (window.swap)
            for (unsigned j = 0; j < ITEM; j++) stored.bytes[j ^ window.swap] = value.bytes[j];
        ((Element *)chunk.bytes)[i] = stored;
    }
    if (differs) used[blockIdx.x / blocks] = 1;
}

// `pieces` has three rows: sources, sizes and targets. The grid is (pieces, any).
extern "C" __global__ void copy(const i64 *pieces) {
    const byte *source = (const byte *)pieces[blockIdx.x];
    byte *target = (byte *)pieces[2 * gridDim.x + blockIdx.x];
    for (i64 i = blockIdx.y * THREADS + threadIdx.x; i < pieces[gridDim.x + blockIdx.x]; i += gridDim.y * THREADS)
        target[i] = source[i];
}
