// Notes the time at which one launch has ended or another may start, or both.
extern "C" __global__ void stamp(long long* first, long long* second) {
    long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    *first = now;
    *second = now;
}
