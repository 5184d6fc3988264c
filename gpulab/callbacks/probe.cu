// Spells a kernel's parameter types as numbers in a linker symbol. parameters.py reads them.
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

namespace gpulab_probe {

// In the order of _KINDS.
enum Kind { STRUCT, VOID, FUNCTION, BOOL, CHAR, INT, UINT, FLOAT, BFLOAT, E4M3, E5M2 };

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T, class... Others> constexpr bool among = (same<T, Others> || ...);
template <class T> constexpr bool function = false;
template <class R, class... A> constexpr bool function<R(A...)> = true;

template <class T> __device__ constexpr Kind kind() {
  if constexpr (__is_enum(T)) return kind<__underlying_type(T)>();
  if (among<T, signed char, short, int, long, long long>) return INT;
  if (among<T, unsigned char, unsigned short, unsigned, unsigned long, unsigned long long>)
    return UINT;
  if (among<T, __half, float, double>) return FLOAT;
  if (same<T, __nv_bfloat16>) return BFLOAT;
  if (same<T, __nv_fp8_e4m3>) return E4M3;
  if (same<T, __nv_fp8_e5m2>) return E5M2;
  if (function<T>) return FUNCTION;
  return same<T, void> ? VOID : same<T, bool> ? BOOL : same<T, char> ? CHAR : STRUCT;
}

template <class T> __device__ constexpr long long plain() {
  if constexpr (kind<T>() != VOID && kind<T>() != FUNCTION)
    if constexpr (requires { sizeof(T); }) return kind<T>() | alignof(T) << 8 | sizeof(T) << 24;
  return kind<T>() | 1 << 8 | 1 << 24;
}

constexpr long long POINTER = 16, CONST = 32;
template <class T> constexpr long long target = plain<T>();
template <class T> constexpr long long target<const T> = plain<T>() | CONST;
template <class T> constexpr long long target<volatile T> = plain<T>();
template <class T> constexpr long long target<const volatile T> = plain<T>() | CONST;
template <class T> constexpr long long code = plain<T>();
template <class T> constexpr long long code<T*> = target<T> | POINTER;
template <class T> constexpr long long code<T* __restrict__> = target<T> | POINTER;

template <long long...> struct Codes {};
template <class... A> __device__ Codes<code<A>...> codes(void (*)(A...));
template <class> __global__ void found() {}

}  // namespace gpulab_probe
