// Loads, generators, PV and storage: a branch with set point P + jQ draws P p(u) + jQ q(u).
#pragma once

#include "lanes.h"

namespace pydsse::PYDSSE_VARIANT {

// p(u) / u^2 and q(u) / u^2, which scale the set point's admittance, and u times their slopes.
template <class L>
struct Response {
    L gain[2], slope[2];
};

template <class L>
PYDSSE_INLINE Response<L> region_response(const Law& law, int region, L inverse_u) {
    Response<L> r;
    for (int part = 0; part < 2; ++part) {
        const double* c = law.polynomial[region][part];
        r.gain[part] = c[2] + inverse_u * (c[1] + inverse_u * c[0]);
        r.slope[part] = -inverse_u * (c[1] + inverse_u * (2.0 * c[0]));
    }
    return r;
}

template <class Mask, class L>
PYDSSE_INLINE void replace_where(Mask mask, Response<L>& r, const Response<L>& other) {
    for (int part = 0; part < 2; ++part) {
        r.gain[part] = mask ? other.gain[part] : r.gain[part];
        r.slope[part] = mask ? other.slope[part] : r.slope[part];
    }
}

// Multiplies by f(u), given f and u f'(u) / f(u).
template <class L>
PYDSSE_INLINE void multiply(Response<L>& r, int part, L factor, L elasticity) {
    r.slope[part] = (r.slope[part] + r.gain[part] * elasticity) * factor;
    r.gain[part] *= factor;
}

template <class L>
PYDSSE_INLINE L squared_per_unit(const Branch& branch, Cx<L> v) {
    return norm(v) * (branch.inverse_base * branch.inverse_base) + 1e-60;  // finite 1/u at 0 V
}

template <class L>
PYDSSE_INLINE Response<L> response(const Law& law, L u_squared) {
    const L inverse_u = inverse_root(u_squared), u = u_squared * inverse_u;
    Response<L> r = region_response(law, 2, inverse_u);
    if (law.exponent[0] != 0.0 || law.exponent[1] != 0.0) {
        const L log_u = logarithm(u);
        for (int part = 0; part < 2; ++part) {
            multiply(r, part, exponential(law.exponent[part] * log_u), L{} + law.exponent[part]);
        }
    }
    if (!all((u > law.minimum) & (u <= law.maximum))) {
        replace_where(u > law.maximum, r, region_response(law, 3, inverse_u));
        replace_where(u <= law.minimum, r, region_response(law, 1, inverse_u));
    }
    if (law.cutoff > 0.0) {
        const L on = 1.0 / (1.0 + exponential(1000.0 * (law.cutoff - u)));  // (1 + tanh) / 2
        for (int part = 0; part < 2; ++part) multiply(r, part, on, 1000.0 * u * (1.0 - on));
    }
    if (!all(u > law.low)) replace_where(u <= law.low, r, region_response(law, 0, inverse_u));
    return r;
}

// The admittance through which a branch draws its current, from a Response's gain (or its slope).
template <class L>
PYDSSE_INLINE Cx<L> admittance(const Branch& branch, Cx<L> set_point, const L (&gain)[2]) {
    return {set_point.re * branch.siemens_per_kva * gain[0], set_point.im * -branch.siemens_per_kva * gain[1]};
}

}  // namespace pydsse::PYDSSE_VARIANT
