// What one reading says: its weight, and its value and gradient at the present estimate.
#pragma once

#include "estimate_args.h"
#include "saddle.h"

namespace pydsse::PYDSSE_VARIANT {

template <class L>
PYDSSE_INLINE L magnitude(L x) {
    return larger(x, -x);
}

// A share of the reading itself would favour readings that happen to be low. So the share is taken
// of the expected value, as far as that lies within the reading's noise.
template <class L>
PYDSSE_INLINE L variance_of(const Noise& noise, L reading, L expected) {
    const L size = magnitude(reading), reach = size * (3.0 * noise.share), wanted = magnitude(expected);
    const L level = wanted > size + reach ? size + reach : wanted < size - reach ? size - reach : wanted;
    const L sigma = noise.absolute + noise.share * level;
    return sigma * sigma + noise.added;
}

template <class L>
struct Linearised {
    L value;
    Cx<L> gradient[2];  // by x[a] and by x[b]
};

// An angle is given as the turn of it that lies nearest to the reading.
template <class L>
PYDSSE_INLINE Linearised<L> linearise(const Reading& r, const Cx<L>* x, L reading) {
    constexpr double degrees = 57.29577951308232;
    const Cx<L> a = x[r.a], b = x[r.b], z = a - b;
    const auto of_difference = [](L value, Cx<L> gradient) { return Linearised<L>{value, {gradient, scaled(gradient, -1.0)}}; };
    switch (r.kind) {
        case Reading::modulus: {
            const L reciprocal = inverse_root(norm(z) + 1e-18);
            return of_difference(norm(z) * reciprocal, scaled(z, reciprocal));
        }
        case Reading::degrees: {
            const L angle = degrees * angle_of(z.re, z.im), off = reading - angle;
            const L turn = off > 180.0 ? L{} + 360.0 : off < -180.0 ? L{} - 360.0 : L{};
            return of_difference(angle + turn, scaled(Cx<L>{-z.im, z.re}, degrees / (norm(z) + 1e-12)));
        }
        case Reading::real:
            return of_difference(z.re, spread<L>({1, 0}));
        case Reading::imaginary:
            return of_difference(z.im, spread<L>({0, 1}));
        case Reading::kilowatts:
            return {1e-3 * dot(a, b), {scaled(b, 1e-3), scaled(a, 1e-3)}};
        default:
            return {1e-3 * (a.im * b.re - a.re * b.im), {scaled(Cx<L>{-b.im, b.re}, 1e-3), scaled(Cx<L>{a.im, -a.re}, 1e-3)}};
    }
}

// A device's set point after its own readings, which need no network to interpret.
// The prior is  centre + e,  with e of covariance `own`.
template <class L>
struct Conditioned {
    Square<L> own;
    Square<L> kept;        // the share of a change in the centre that the readings let through
    Square<L> covariance;  // what is left of `own`
    Square<L> precision;   // of the readings, as evidence about the centre
    Cx<L> pull;            // precision (readings - centre)

    PYDSSE_INLINE Conditioned(const Square<L>& prior, Cx<L> weight, Cx<L> weighted_offset) : own(prior) {
        const L det = determinant(own);
        const L scale = 1.0 / (1.0 + weight.re * own.a + weight.im * own.d + weight.re * weight.im * det);
        kept = scaled(Square<L>{1.0 + weight.im * own.d, -weight.im * own.b, -weight.re * own.b, 1.0 + weight.re * own.a}, scale);
        covariance = scaled(Square<L>{own.a + weight.im * det, own.b, own.b, own.d + weight.re * det}, scale);
        precision = {weight.re * kept.a, weight.re * kept.b, weight.im * kept.c, weight.im * kept.d};
        pull = transposed(kept) * weighted_offset;
    }
};

}  // namespace pydsse::PYDSSE_VARIANT
