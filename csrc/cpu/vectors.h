// Lanes as the compiler's vector types, PYDSSE_VECTOR_BYTES wide. Include this before the kernels.
#pragma once

#include <cstring>
#include <utility>

#include "../kernels/lanes.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace pydsse::PYDSSE_VARIANT {

using Floats = float __attribute__((vector_size(PYDSSE_VECTOR_BYTES)));
using Doubles = double __attribute__((vector_size(PYDSSE_VECTOR_BYTES)));
using Bits = uint64_t __attribute__((vector_size(PYDSSE_VECTOR_BYTES)));
using Mask = decltype(Doubles{} > Doubles{});

Floats vector_of(float);
Doubles vector_of(double);

template <class V>
constexpr int width_of = sizeof(V) / sizeof(V{}[0]);

PYDSSE_INLINE bool all(Mask mask) {
#if PYDSSE_VECTOR_BYTES == 64
    return _mm512_movepi64_mask((__m512i)mask) == 0xff;
#elif PYDSSE_VECTOR_BYTES == 32
    return _mm256_movemask_pd((__m256d)mask) == 0xf;
#else
    return mask[0] & mask[1];
#endif
}

#if PYDSSE_VECTOR_BYTES == 64
// A 14-bit estimate and Newton's steps reach full precision sooner than a root and a division.
PYDSSE_INLINE Floats inverse_root(Floats x) {
    const Floats y = _mm512_maskz_rsqrt14_ps(0xffff, x);
    return y + 0.5f * y * (1.0f - x * y * y);
}

PYDSSE_INLINE Doubles inverse_root(Doubles x) {
    const Doubles y = _mm512_maskz_rsqrt14_pd(0xff, x), e = 1.0 - x * y * y;
    return y + y * e * (0.5 + e * (0.375 + e * 0.3125));
}
#else
template <class V>
PYDSSE_INLINE V inverse_root(V x) {
    for (int k = 0; k < width_of<V>; ++k) x[k] = inverse_root(x[k]);
    return x;
}
#endif

PYDSSE_INLINE Doubles angle_of(Doubles re, Doubles im) {
    for (int k = 0; k < width_of<Doubles>; ++k) re[k] = angle_of(re[k], im[k]);
    return re;
}

constexpr double ln2 = 0.6931471805599453;

// For positive normal x = m 2^e with m near 1:  e ln 2 + 2 atanh((m - 1) / (m + 1)).
PYDSSE_INLINE Doubles logarithm(Doubles x) {
    const Bits biased = (Bits)(x * 1.4142135623730951) >> 52;
    const Doubles e = (Doubles)(biased | 0x4330000000000000u) - (0x1p52 + 1023.0);
    const Doubles m = (Doubles)((Bits)x - ((biased - 1023u) << 52));
    const Doubles z = (m - 1.0) / (m + 1.0);
    Doubles series{};
    PYDSSE_UNROLL
    for (int k = 19; k > 0; k -= 2) series = series * (z * z) + 2.0 / k;
    return e * ln2 + z * series;
}

// For x = k ln 2 + r:  2^k times the Taylor series of r.
PYDSSE_INLINE Doubles exponential(Doubles x) {
    x = larger(x < 700.0 ? x : Doubles{} + 700.0, Doubles{} - 700.0);
    const Doubles rounded = x * (1.0 / ln2) + 0x1.8p52;  // its low bits now hold k
    const Doubles r = x - (rounded - 0x1.8p52) * ln2;
    Doubles series = Doubles{} + 1.0;
    PYDSSE_UNROLL
    for (int k = 12; k > 0; --k) series = series * (r * (1.0 / k)) + 1.0;
    return series * (Doubles)(((Bits)rounded + 1023u) << 52);
}

// Alternate runs of `span` elements from a and from b: the even runs of each, or the odd ones.
template <int span, int odd, class V, int... k>
PYDSSE_INLINE V interleave(V a, V b, std::integer_sequence<int, k...>) {
    constexpr int width = sizeof...(k);
#if defined(__clang__)
    return __builtin_shufflevector(a, b, ((k & span ? width + k - span : k) + odd * span)...);
#else
    return __builtin_shuffle(a, b, decltype(a > b){((k & span ? width + k - span : k) + odd * span)...});
#endif
}

template <int span = 1, class V, int width>
PYDSSE_INLINE void transpose(V (&rows)[width]) {
    constexpr std::make_integer_sequence<int, width> each{};
    PYDSSE_UNROLL
    for (int k = 0; k < width; ++k) {
        if (k & span) continue;
        const V a = rows[k], b = rows[k + span];
        rows[k] = interleave<span, 0>(a, b, each);
        rows[k + span] = interleave<span, 1>(a, b, each);
    }
    if constexpr (2 * span < width) transpose<2 * span>(rows);
}

}  // namespace pydsse::PYDSSE_VARIANT
