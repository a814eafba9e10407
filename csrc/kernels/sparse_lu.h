// A = L D U on a fixed pattern, without pivoting. The factors hold either one matrix for all
// snapshots or one matrix a lane.
#pragma once

#include "lanes.h"

namespace pydsse::PYDSSE_VARIANT {

PYDSSE_INLINE int32_t factor_count(const Elimination& e) { return e.size + 2 * e.links; }

template <class Factors>
PYDSSE_INLINE void factorise(const Elimination& e, Factors lu) {
    const int32_t lower = e.size, upper = e.size + e.links;
    const int32_t* target = e.target;
    for (int32_t k = 0; k < e.size; ++k) {
        const int32_t begin = e.start[k], end = e.start[k + 1];
        const auto pivot = lu[k] = inverse(lu[k]);
        for (int32_t p = begin; p < end; ++p) {
            const auto multiplier = lu[lower + p] = lu[lower + p] * pivot;
            for (int32_t q = begin; q < end; ++q, ++target) {
                lu[*target] = minus_product(lu[*target], multiplier, lu[upper + q]);
            }
        }
        for (int32_t p = begin; p < end; ++p) lu[upper + p] = lu[upper + p] * pivot;
    }
}

// Forward substitution over pivots [first, last). Transposing A only swaps L and U.
template <bool transposed, class Factors, class Vector>
PYDSSE_INLINE void eliminate(const Elimination& e, Factors lu, Vector x, int32_t first, int32_t last) {
    const int32_t lower = transposed ? e.size + e.links : e.size;
    for (int32_t k = first; k < last; ++k) {
        const auto known = x[e.node[k]];
        for (int32_t p = e.start[k], end = e.start[k + 1]; p < end; ++p) {
            auto& later = x[e.neighbour[p]];
            later = minus_product(later, lu[lower + p], known);
        }
    }
}

// Back substitution over pivots [first, last). Later pivots must be solved already.
template <bool transposed, class Factors, class Vector>
PYDSSE_INLINE void substitute(const Elimination& e, Factors lu, Vector x, int32_t first, int32_t last) {
    const int32_t upper = transposed ? e.size : e.size + e.links;
    for (int32_t k = last - 1; k >= first; --k) {
        auto value = lu[k] * x[e.node[k]];
        // The nearest neighbour was solved last, so it goes last.
        for (int32_t p = e.start[k + 1] - 1, begin = e.start[k]; p >= begin; --p) {
            value = minus_product(value, lu[upper + p], x[e.neighbour[p]]);
        }
        x[e.node[k]] = value;
    }
}

}  // namespace pydsse::PYDSSE_VARIANT
