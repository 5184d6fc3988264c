// Spells a kernel's parameter types as numbers in a linker symbol. parameters.py reads them.
// Capitals end in an underscore, out of the way of the user's -D flags.
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

namespace gpulab_probe {

// In the order of _KINDS.
enum Kind { STRUCT_, VOID_, FUNCTION_, BOOL_, CHAR_, INT_, UINT_, FLOAT_, BFLOAT_, E4M3_, E5M2_ };

template <class A_, class B_> constexpr bool same = false;
template <class A_> constexpr bool same<A_, A_> = true;
template <class T_, class... Others> constexpr bool among = (same<T_, Others> || ...);
template <class T_> constexpr bool function = false;
template <class R_, class... A_> constexpr bool function<R_(A_...)> = true;

template <class T_> __device__ constexpr Kind kind() {
  if constexpr (__is_enum(T_)) return kind<__underlying_type(T_)>();
  if (among<T_, signed char, short, int, long, long long>) return INT_;
  if (among<T_, unsigned char, unsigned short, unsigned, unsigned long, unsigned long long>)
    return UINT_;
  if (among<T_, __half, float, double>) return FLOAT_;
  if (same<T_, __nv_bfloat16>) return BFLOAT_;
  if (same<T_, __nv_fp8_e4m3>) return E4M3_;
  if (same<T_, __nv_fp8_e5m2>) return E5M2_;
  if (function<T_>) return FUNCTION_;
  return same<T_, void> ? VOID_ : same<T_, bool> ? BOOL_ : same<T_, char> ? CHAR_ : STRUCT_;
}

template <class T_> __device__ constexpr long long plain() {
  if constexpr (kind<T_>() != VOID_ && kind<T_>() != FUNCTION_)
    if constexpr (requires { sizeof(T_); }) return kind<T_>() | alignof(T_) << 8 | sizeof(T_) << 24;
  return kind<T_>() | 1 << 8 | 1 << 24;
}

constexpr long long POINTER_ = 16, CONST_ = 32;
template <class T_> constexpr long long target = plain<T_>();
template <class T_> constexpr long long target<const T_> = plain<T_>() | CONST_;
template <class T_> constexpr long long target<volatile T_> = plain<T_>();
template <class T_> constexpr long long target<const volatile T_> = plain<T_>() | CONST_;
template <class T_> constexpr long long code = plain<T_>();
template <class T_> constexpr long long code<T_*> = target<T_> | POINTER_;
template <class T_> constexpr long long code<T_* __restrict__> = target<T_> | POINTER_;

template <long long...> struct Codes {};
template <class... A_> __device__ Codes<code<A_>...> codes(void (*)(A_...));
template <class> __global__ void found() {}

}  // namespace gpulab_probe
