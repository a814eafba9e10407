// The current residual Y v - i, its mean modulus, and their gradients.
//
// A kernel is two functions of its arguments: scratch() counts the lanes that it needs, and run()
// does one tile of snapshots. cpu/tile.h and cuda/tile.cuh implement the tile.
#pragma once

#include "controls.h"

namespace pydsse::PYDSSE_VARIANT {

template <class L, int height, class T, class Vector, class Weights, class Use>
PYDSSE_BODY void band_product(const Rows& m, Band band, const Cx<T>* values, Vector x, bool with_state,
                                Weights weights, Use& use) {
    L rr[height]{}, ri[height]{}, ir[height]{}, ii[height]{};  // separate chains, so that the multiply-adds overlap
    const auto add = [&](int r, T re, T im, const Cx<L>& v) {
        rr[r] += re * v.re, ri[r] += re * v.im, ir[r] += im * v.re, ii[r] += im * v.im;
    };
    const int32_t* entry = m.entries + band.first;
    for (int32_t k = 0; k < band.length; ++k, entry += 1 + height) {
        const Cx<L> v = x[entry[0]];
        PYDSSE_UNROLL
        for (int r = 0; r < height; ++r) add(r, values[entry[1 + r]].re, values[entry[1 + r]].im, v);
    }
    const T sign = T(m.imaginary_sign);
    PYDSSE_UNROLL
    for (int r = 0; r < height; ++r) {
        const int32_t row = band.row + r;
        if (with_state) {
            for (int32_t k = m.term_start[row]; k < m.term_start[row + 1]; ++k) {
                const Term& term = m.terms[k];
                add(r, T(term.value.re), T(term.value.im), scaled(x[term.index], weights[term.weight]));
            }
        }
        use(row, Cx<L>{rr[r] - sign * ii[r], ri[r] + sign * ir[r]});
    }
}

// Calls use(row, product) for this worker's rows of m * x.
template <class Tile, class T, class Vector, class Weights, class Ahead, class Use>
PYDSSE_BODY void multiply(Tile& tile, const Rows m, const Cx<T>* values, Vector x, bool with_state, Weights weights, Ahead ahead, Use use) {
    using L = typename Tile::Lane;
    for (int32_t k = tile.worker; k < m.band_count; k += tile.workers) {
        const Band band = m.bands[k];
        ahead.step();
        if (band.height == 3) {
            band_product<L, 3>(m, band, values, x, with_state, weights, use);
        } else if (band.height == 2) {
            band_product<L, 2>(m, band, values, x, with_state, weights, use);
        } else {
            band_product<L, 1>(m, band, values, x, with_state, weights, use);
        }
    }
}

template <class T>
int64_t scratch(const ProductArgs<T>& a) {
    return 2 * (int64_t{a.matrix.rows} + a.matrix.columns) + weight_scratch(a.controls, a.state);
}

template <class Tile, class T>
PYDSSE_BODY void run(Tile& tile, const ProductArgs<T>& a) {
    using L = typename Tile::Lane;
    const Rows m = a.matrix;
    const auto weights = load_weights(tile, a.controls, a.state);
    const auto x = tile.load(a.x, m.columns);
    auto out = a.offset ? tile.load(a.offset, m.rows) : tile.template array<Cx<L>>(m.rows);
    multiply(tile, m, a.values, x, a.state, weights, tile.read_ahead(a.out, a.x, m), [&](int32_t row, Cx<L> product) {
        out[row] = a.offset ? product - out[row] : product;
    });
    tile.store(a.out, out, m.rows);
}

template <class T>
int64_t scratch(const LossArgs<T>& a) {
    return 4 * int64_t{a.matrix.rows} + weight_scratch(a.controls, a.state);
}

template <class Tile, class T>
PYDSSE_BODY void run(Tile& tile, const LossArgs<T>& a) {
    using L = typename Tile::Lane;
    const int32_t n = a.matrix.rows;
    const T scale = a.scale;
    const auto weights = load_weights(tile, a.controls, a.state);
    auto v = tile.load(a.v, n);
    auto r = tile.template array<Cx<L>>(n);

    multiply(tile, a.matrix, a.values, v, a.state, weights, tile.read_ahead(a.i, a.grad_v ? nullptr : a.v, a.matrix),
             [&](int32_t row, Cx<L> product) { r[row] = product; });
    L total{};
    tile.visit(a.i, n, v, [&](int32_t row, Cx<L> injected) {
        const Cx<L> residual = r[row] - injected;
        const L square = norm(residual);
        const L reciprocal = square < smallest_normal(T{}) ? L{} : inverse_root(square);
        total += square * reciprocal;
        r[row] = scaled(residual, reciprocal * scale);  // now the gradient for the residual
    });
    tile.put(a.loss, tile.sum_over_workers(total) * scale);
    if (a.grad_v) {
        multiply(tile, a.adjoint, a.values, r, a.state, weights, tile.read_ahead(a.grad_v, a.v, a.adjoint),
                 [&](int32_t row, Cx<L> product) { v[row] = product; });
        tile.store(a.grad_v, v, n);
    }
    if (a.grad_i) {
        for (int32_t row = tile.worker; row < n; row += tile.workers) r[row] = scaled(r[row], T(-1));
        tile.store(a.grad_i, r, n);
    }
}

template <class T>
int64_t scratch(const OuterArgs<T>& a) {
    return 2 * (int64_t{a.matrix.rows} + a.matrix.columns);
}

template <class Tile, class T>
PYDSSE_BODY void run(Tile& tile, const OuterArgs<T>& a) {
    const Rows m = a.matrix;
    const auto left = tile.load(a.left, m.rows);
    const auto right = tile.load(a.right, m.columns);
    for (int32_t k = tile.worker; k < m.band_count; k += tile.workers) {
        const Band band = m.bands[k];
        const int32_t* entry = m.entries + band.first;
        for (int32_t column = 0; column < band.length; ++column, entry += 1 + band.height) {
            for (int32_t r = 0; r < band.height; ++r) {
                tile.accumulate(a.sums, a.value_count, entry[1 + r], left[band.row + r] * conj(right[entry[0]]));
            }
        }
    }
}

}  // namespace pydsse::PYDSSE_VARIANT
