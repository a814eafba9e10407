// A kernel's working arrays. Each kernel declares them once, as the members of its Scratch, and can get no others.
// The launcher builds that struct twice: from a LaneCounter to size the memory, then from an Arena over it.
//
// An arena has a type Lane, a type Array<E>, and array<E>(size), where E is made of lanes.
#pragma once

#include "lanes.h"

namespace pydsse::PYDSSE_VARIANT {

// Each specialisation starts with the members `Arena& arena` and `const Args& a`.
template <class Arena, class Args>
struct Scratch;

template <class Arena>
using RealArray = typename Arena::template Array<typename Arena::Lane>;

template <class Arena>
using ComplexArray = typename Arena::template Array<Cx<typename Arena::Lane>>;

template <class Arena>
PYDSSE_INLINE RealArray<Arena> reals(Arena& arena, int64_t size) {
    return arena.template array<typename Arena::Lane>(size);
}

template <class Arena>
PYDSSE_INLINE ComplexArray<Arena> complexes(Arena& arena, int64_t size) {
    return arena.template array<Cx<typename Arena::Lane>>(size);
}

// The address sanitiser sees one block of memory, so under it a poisoned gap follows each array.
#ifdef __SANITIZE_ADDRESS__
constexpr int64_t gap_lanes = 4;
#else
constexpr int64_t gap_lanes = 0;
#endif

template <class E, class L>
PYDSSE_INLINE int64_t lanes_for(int64_t size) {
    static_assert(sizeof(E) % sizeof(L) == 0 && alignof(E) <= alignof(L), "an element must be made of lanes");
    return size * int64_t{sizeof(E) / sizeof(L)} + gap_lanes;
}

template <class T>
struct LaneCounter {
    using Lane = T;
    template <class E>
    using Array = E*;

    int64_t lanes = 0;

    template <class E>
    PYDSSE_INLINE E* array(int64_t size) {
        lanes += lanes_for<E, T>(size);
        return nullptr;
    }
};

template <class Args>
int64_t scratch_lanes(const Args& args) {
    LaneCounter<typename Args::Real> counter;
    [[maybe_unused]] const Scratch<decltype(counter), Args> counted{counter, args};
    return counter.lanes;
}

}  // namespace pydsse::PYDSSE_VARIANT
