// The current residual Y v - i, its mean modulus, and their gradients.
//
// A kernel is a Scratch, which declares its working arrays, and run(), which does one tile of snapshots.
// cpu/tile.h and cuda/tile.cuh implement the tile.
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
PYDSSE_BODY void multiply(const Tile& tile, const Rows m, const Cx<T>* values, Vector x, bool with_state, Weights weights, Ahead ahead, Use use) {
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

template <class Arena, class T>
struct Scratch<Arena, ProductArgs<T>> {
    Arena& arena;
    const ProductArgs<T>& a;
    ControlArrays<Arena> controls = control_arrays(arena, a.controls, a.state);
    ComplexArray<Arena> x = complexes(arena, a.matrix.columns);
    ComplexArray<Arena> offset = complexes(arena, a.matrix.rows);
    ComplexArray<Arena> out = offset;  // in place, row by row
};

template <class Tile, class T, class Arrays>
PYDSSE_BODY void run(const Tile& tile, const ProductArgs<T>& a, const Arrays& s) {
    using L = typename Tile::Lane;
    const Rows m = a.matrix;
    const auto weights = load_weights(tile, a.controls, a.state, s.controls);
    tile.load(s.x, a.x, m.columns);
    if (a.offset) tile.load(s.offset, a.offset, m.rows);
    multiply(tile, m, a.values, s.x, a.state, weights, tile.read_ahead(a.out, a.x, m), [&](int32_t row, Cx<L> product) {
        s.out[row] = a.offset ? product - s.offset[row] : product;
    });
    tile.store(a.out, s.out, m.rows);
}

// The loss is bound by the cache, and on a GPU by shared memory. So it has room for two vectors, and
// each later one takes the place of one that is no longer read.
template <class Arena, class T>
struct Scratch<Arena, LossArgs<T>> {
    Arena& arena;
    const LossArgs<T>& a;
    ControlArrays<Arena> controls = control_arrays(arena, a.controls, a.state);
    ComplexArray<Arena> v = complexes(arena, a.matrix.rows);
    ComplexArray<Arena> product = complexes(arena, a.matrix.rows);
    ComplexArray<Arena> staged_i = v;
    ComplexArray<Arena> grad_residual = product;
    ComplexArray<Arena> grad_v = staged_i;
    ComplexArray<Arena> grad_i = grad_residual;
};

template <class Tile, class T, class Arrays>
PYDSSE_BODY void run(const Tile& tile, const LossArgs<T>& a, const Arrays& s) {
    using L = typename Tile::Lane;
    const int32_t n = a.matrix.rows;
    const T scale = a.scale;
    const auto weights = load_weights(tile, a.controls, a.state, s.controls);
    tile.load(s.v, a.v, n);

    multiply(tile, a.matrix, a.values, s.v, a.state, weights, tile.read_ahead(a.i, a.grad_v ? nullptr : a.v, a.matrix),
             [&](int32_t row, Cx<L> product) { s.product[row] = product; });
    L total{};
    tile.visit(a.i, n, s.staged_i, [&](int32_t row, Cx<L> injected) {
        const Cx<L> residual = s.product[row] - injected;
        const L square = norm(residual);
        const L reciprocal = square < smallest_normal(T{}) ? L{} : inverse_root(square);
        total += square * reciprocal;
        s.grad_residual[row] = scaled(residual, reciprocal * scale);
    });
    tile.put(a.loss, tile.sum_over_workers(total) * scale);
    if (a.grad_v) {
        multiply(tile, a.adjoint, a.values, s.grad_residual, a.state, weights, tile.read_ahead(a.grad_v, a.v, a.adjoint),
                 [&](int32_t row, Cx<L> product) { s.grad_v[row] = product; });
        tile.store(a.grad_v, s.grad_v, n);
    }
    if (a.grad_i) {
        for (int32_t row = tile.worker; row < n; row += tile.workers) s.grad_i[row] = scaled(s.grad_residual[row], T(-1));
        tile.store(a.grad_i, s.grad_i, n);
    }
}

template <class Arena, class T>
struct Scratch<Arena, OuterArgs<T>> {
    Arena& arena;
    const OuterArgs<T>& a;
    ComplexArray<Arena> left = complexes(arena, a.matrix.rows);
    ComplexArray<Arena> right = complexes(arena, a.matrix.columns);
};

template <class Tile, class T, class Arrays>
PYDSSE_BODY void run(const Tile& tile, const OuterArgs<T>& a, const Arrays& s) {
    const Rows m = a.matrix;
    tile.load(s.left, a.left, m.rows);
    tile.load(s.right, a.right, m.columns);
    for (int32_t k = tile.worker; k < m.band_count; k += tile.workers) {
        const Band band = m.bands[k];
        const int32_t* entry = m.entries + band.first;
        for (int32_t column = 0; column < band.length; ++column, entry += 1 + band.height) {
            for (int32_t r = 0; r < band.height; ++r) {
                tile.accumulate(a.sums, a.value_count, entry[1 + r], s.left[band.row + r] * conj(s.right[entry[0]]));
            }
        }
    }
}

}  // namespace pydsse::PYDSSE_VARIANT
