// Gives the address of a Python function. DECLARATION declares it as `callback`.
extern "C" __device__ DECLARATION;

extern "C" __global__ void take_address(void** address) { *address = (void*)callback; }
