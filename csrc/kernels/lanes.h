// Arithmetic on a lane type L: one real number for each snapshot that is worked on at once.
// L is float or double here and on CUDA; cpu/vectors.h adds the compiler's vector types.
#pragma once

#include <cfloat>
#include <cmath>

#include "args.h"

#if defined(__CUDACC__)
#define PYDSSE_INLINE __host__ __device__ __forceinline__
#define PYDSSE_BODY __device__ __forceinline__
#define PYDSSE_UNROLL
#elif defined(__GNUC__)
#define PYDSSE_INLINE inline __attribute__((always_inline))
#define PYDSSE_BODY PYDSSE_INLINE
#define PYDSSE_UNROLL _Pragma("GCC unroll 16")
#else
#define PYDSSE_INLINE inline
#define PYDSSE_BODY inline
#define PYDSSE_UNROLL
#endif

// Each instruction set gets its own namespace. Otherwise the linker could serve a baseline
// caller the AVX-512 copy of an inline function.
#ifndef PYDSSE_VARIANT
#define PYDSSE_VARIANT host
#endif

namespace pydsse::PYDSSE_VARIANT {

PYDSSE_INLINE bool all(bool mask) { return mask; }
PYDSSE_INLINE float inverse_root(float x) { return 1.0f / ::sqrtf(x); }
PYDSSE_INLINE double inverse_root(double x) { return 1.0 / ::sqrt(x); }
PYDSSE_INLINE double logarithm(double x) { return ::log(x); }
PYDSSE_INLINE double exponential(double x) { return ::exp(x < 700.0 ? x : 700.0); }
PYDSSE_INLINE double angle_of(double re, double im) { return ::atan2(im, re); }
PYDSSE_INLINE float smallest_normal(float) { return FLT_MIN; }
PYDSSE_INLINE double smallest_normal(double) { return DBL_MIN; }

template <class L>
PYDSSE_INLINE L larger(L a, L b) {
    return a > b ? a : b;
}

template <class L>
PYDSSE_INLINE Cx<L> spread(Complex z) {
    return {L{} + z.re, L{} + z.im};
}

template <class Mask, class L>
PYDSSE_INLINE Cx<L> choose(Mask mask, Cx<L> a, Cx<L> b) {
    return {mask ? a.re : b.re, mask ? a.im : b.im};
}

template <class A, class B>
PYDSSE_INLINE auto operator+(Cx<A> a, Cx<B> b) -> Cx<decltype(a.re + b.re)> {
    return {a.re + b.re, a.im + b.im};
}

template <class A, class B>
PYDSSE_INLINE auto operator-(Cx<A> a, Cx<B> b) -> Cx<decltype(a.re - b.re)> {
    return {a.re - b.re, a.im - b.im};
}

template <class A, class B>
PYDSSE_INLINE auto operator*(Cx<A> a, Cx<B> b) -> Cx<decltype(a.re * b.re)> {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

template <class A, class B>
PYDSSE_INLINE auto scaled(Cx<A> a, B k) -> Cx<decltype(a.re * k)> {
    return {a.re * k, a.im * k};
}

// c - a * b, in the order that compiles to four fused multiply-adds.
template <class L, class A>
PYDSSE_INLINE Cx<L> minus_product(Cx<L> c, Cx<A> a, Cx<L> b) {
    return {c.re - a.re * b.re + a.im * b.im, c.im - a.re * b.im - a.im * b.re};
}

template <class L>
PYDSSE_INLINE Cx<L> conj(Cx<L> a) {
    return {a.re, -a.im};
}

template <class L>
PYDSSE_INLINE L norm(Cx<L> a) {
    return a.re * a.re + a.im * a.im;
}

template <class A, class B>
PYDSSE_INLINE auto dot(Cx<A> a, Cx<B> b) {
    return a.re * b.re + a.im * b.im;
}

// Zero for zero: the pivot of a de-energised island then leaves it at 0 V.
template <class L>
PYDSSE_INLINE Cx<L> inverse(Cx<L> a) {
    const L size = norm(a);
    return scaled(conj(a), size == L{} ? L{} : 1.0 / size);
}

}  // namespace pydsse::PYDSSE_VARIANT
