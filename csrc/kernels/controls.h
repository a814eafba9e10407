// From each snapshot's taps and statuses to the weights of the terms that they add to Y.
#pragma once

#include "scratch.h"

namespace pydsse::PYDSSE_VARIANT {

template <class Arena>
struct ControlArrays {
    RealArray<Arena> states, weights;
};

// Empty where no state is given.
template <class Arena>
PYDSSE_INLINE ControlArrays<Arena> control_arrays(Arena& arena, const Controls& controls, const void* state) {
    return {reals(arena, state ? controls.count : 0), reals(arena, state ? controls.weight_count : 0)};
}

template <class T, class L>
PYDSSE_INLINE L weight_at(int32_t order, L state) {
    if (order > 0) return state > T(order - 0.5) ? L{} + T(1) : state * T(0);  // keeps a NaN
    const L ratio = T(1) / state;
    return order == -1 ? ratio : ratio * ratio;
}

template <class Tile, class T, class Arena>
PYDSSE_BODY auto load_weights(const Tile& tile, const Controls& controls, const T* state, ControlArrays<Arena> arrays) {
    const auto states = arrays.states, weights = arrays.weights;
    if (!state) return weights;
    tile.load(states, state, controls.count);
    for (int32_t k = tile.worker; k < controls.weight_count; k += tile.workers) {
        const Weight w = controls.weights[k];
        weights[k] = weight_at<T>(w.order, states[w.control]) - weight_at<T>(w.order, T(w.base));
    }
    tile.sync();
    return weights;
}

}  // namespace pydsse::PYDSSE_VARIANT
