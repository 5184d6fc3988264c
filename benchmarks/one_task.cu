// The baseline's node: one task of the same compiled ops, with its values in global memory.
struct Slots { int at[ARGUMENTS]; };

extern "C" __global__ void run(word* values, int op, int result, Slots slots) {
    word in[ARGUMENTS], out[RESULTS];
    for (int n = 0; n < ARGUMENTS; ++n) in[n] = values[slots.at[n]];
    apply(op, in, out);
    values[result] = out[0];
}
