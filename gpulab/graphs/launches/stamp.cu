// Notes the time at which one launch has ended or another may start, or both.
extern "C" __global__ void stamp(long long* first, long long* second) {
#if __CUDA_ARCH__ >= 900
    // It is launched early, to hide its own latency, and waits here for the launch before it.
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
    *first = now;
    *second = now;
}
