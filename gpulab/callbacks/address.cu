// Gives the address of a Python function. DECLARATION declares it as `callback`.
extern "C" __device__ DECLARATION;

template <class Result, class... Arguments>
__device__ void call(Result (*function)(Arguments...)) { function(Arguments{}...); }

// `never` is 0. Without a direct call, the linker drops the function's own callees, such as the
// slow paths of sqrt and division, and doesn't add up its stack.
extern "C" __global__ void take_address(void** address, long long never) {
  *address = (void*)callback;
  if (never) call(callback);
}
