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
// of the expected value, as far as that lies within the reading's noise. A missing reading takes it of that alone.
template <class L>
PYDSSE_INLINE L variance_of(const Meter& meter, L reading, L expected) {
    const L size = magnitude(reading), reach = size * (3.0 * meter.share), wanted = magnitude(expected);
    const L level = wanted > size + reach ? size + reach : wanted < size - reach ? size - reach : wanted;
    const L sigma = meter.absolute + meter.share * level;
    return sigma * sigma + meter.floor;
}

// Returns the value, and fills in the gradient by each of the reading's unknowns.
// An angle is given as the turn of it that lies nearest to the reading.
template <class L>
PYDSSE_INLINE L linearise(const Reading& r, const int32_t* unknowns, const Cx<L>* x, L reading, Cx<L>* gradient) {
    constexpr double degrees = 57.29577951308232;
    if (r.kind >= Reading::kilowatts) {
        L sum{};
        for (int32_t k = 0; k < r.count; k += 2) {
            const Cx<L> v = x[unknowns[k]], i = x[unknowns[k + 1]];
            const bool active = r.kind == Reading::kilowatts;
            gradient[k] = scaled(active ? i : Cx<L>{-i.im, i.re}, 1e-3);
            gradient[k + 1] = scaled(active ? v : Cx<L>{v.im, -v.re}, 1e-3);
            sum += dot(gradient[k], v);
        }
        return sum;
    }
    const Cx<L> z = x[unknowns[0]] - x[unknowns[1]];
    L value;
    if (r.kind == Reading::degrees) {
        const L angle = degrees * angle_of(z.re, z.im), off = reading - angle;
        value = angle + (off > 180.0 ? L{} + 360.0 : off < -180.0 ? L{} - 360.0 : L{});
        gradient[0] = scaled(Cx<L>{-z.im, z.re}, degrees / (norm(z) + 1e-12));
    } else {
        const Complex axis = r.kind == Reading::real ? Complex{1, 0} : Complex{0, 1};
        gradient[0] = r.kind == Reading::modulus ? scaled(z, inverse_root(norm(z) + 1e-18)) : spread<L>(axis);
        value = dot(gradient[0], z);
    }
    gradient[1] = scaled(gradient[0], -1.0);
    return value;
}

// A device's set point after its own readings, which need no network to interpret.
// The prior is  centre + e,  with e of covariance `own`.
template <class L>
struct Conditioned {
    Square<L> own;
    L shrinkage;           // of the covariance's determinant
    Square<L> kept;        // the share of a change in the centre that the readings let through
    Square<L> covariance;  // what is left of `own`
    Square<L> precision;   // of the readings, as evidence about the centre
    Cx<L> score;           // precision (readings - centre)

    PYDSSE_INLINE Conditioned(const Square<L>& prior, Cx<L> weight, Cx<L> weighted_offset) : own(prior) {
        const L det = determinant(own);
        shrinkage = 1.0 / (1.0 + weight.re * own.a + weight.im * own.d + weight.re * weight.im * det);
        kept = scaled(Square<L>{1.0 + weight.im * own.d, -weight.im * own.b, -weight.re * own.b, 1.0 + weight.re * own.a}, shrinkage);
        covariance = scaled(Square<L>{own.a + weight.im * det, own.b, own.b, own.d + weight.re * det}, shrinkage);
        precision = {weight.re * kept.a, weight.re * kept.b, weight.im * kept.c, weight.im * kept.d};
        score = transposed(kept) * weighted_offset;
    }
};

}  // namespace pydsse::PYDSSE_VARIANT
