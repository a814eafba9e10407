// The estimator's linear system, on the power flow's pattern with a 4 x 4 block an entry:
//
//     [ H'WH   J'  ] [ dx     ]   [ . ]
//     [ J     -S   ] [ lambda ] = [ . ]
//
// It is symmetric, so only the diagonal and the lower blocks are kept. Within a block, indices 0 and 1
// are an unknown's real and imaginary parts, and 2 and 3 its equation's multipliers.
#pragma once

#include "lanes.h"

namespace pydsse::PYDSSE_VARIANT {

template <class L>
struct Square {  // 2 x 2, by rows
    L a, b, c, d;
};

template <class L>
PYDSSE_INLINE Square<L> operator*(const Square<L>& x, const Square<L>& y) {
    return {x.a * y.a + x.b * y.c, x.a * y.b + x.b * y.d, x.c * y.a + x.d * y.c, x.c * y.b + x.d * y.d};
}

template <class L, class V>
PYDSSE_INLINE Cx<L> operator*(const Square<L>& m, Cx<V> v) {
    return {m.a * v.re + m.b * v.im, m.c * v.re + m.d * v.im};
}

template <class L>
PYDSSE_INLINE Square<L> operator+(const Square<L>& x, const Square<L>& y) {
    return {x.a + y.a, x.b + y.b, x.c + y.c, x.d + y.d};
}

template <class L, class K>
PYDSSE_INLINE Square<L> scaled(const Square<L>& m, K k) {
    return {m.a * k, m.b * k, m.c * k, m.d * k};
}

template <class L>
PYDSSE_INLINE Square<L> transposed(const Square<L>& m) {
    return {m.a, m.c, m.b, m.d};
}

template <class L>
PYDSSE_INLINE Square<L> adjugate(const Square<L>& m) {
    return {m.d, -m.b, -m.c, m.a};
}

template <class L>
PYDSSE_INLINE L determinant(const Square<L>& m) {
    return m.a * m.d - m.b * m.c;
}

template <class L>
PYDSSE_INLINE Square<L> outer(Cx<L> x, Cx<L> y) {
    return {x.re * y.re, x.re * y.im, x.im * y.re, x.im * y.im};
}

template <class L>
PYDSSE_INLINE Square<L> multiplying_by(Cx<L> z) {
    return {z.re, -z.im, z.im, z.re};
}

template <class L>
struct Block {
    L m[4][4];

    PYDSSE_INLINE Square<L> part(int i, int j) const { return {m[i][j], m[i][j + 1], m[i + 1][j], m[i + 1][j + 1]}; }
    PYDSSE_INLINE void set(int i, int j, const Square<L>& s) {
        m[i][j] = s.a, m[i][j + 1] = s.b, m[i + 1][j] = s.c, m[i + 1][j + 1] = s.d;
    }
    PYDSSE_INLINE void add(int i, int j, const Square<L>& s) { set(i, j, part(i, j) + s); }
};

template <class L>
PYDSSE_INLINE void expect_to_write([[maybe_unused]] const Block<L>& block) {
#ifdef __GNUC__
    PYDSSE_UNROLL
    for (size_t k = 0; k < sizeof(block); k += 64) __builtin_prefetch(reinterpret_cast<const char*>(&block) + k, 1, 2);
#endif
}

template <class L>
struct Pair {  // one unknown's share of a right-hand side or a solution
    Cx<L> x, lambda;
};

// In closed form, from the lower triangle. Every term of the determinant is positive, so it needs
// no pivoting whether J, the readings or the prior dominates.
template <class L>
PYDSSE_INLINE Block<L> inverted(const Block<L>& d, L* log_determinant) {
    const Square<L> w{d.m[0][0], d.m[1][0], d.m[1][0], d.m[1][1]}, j = d.part(2, 0);
    const Square<L> s{-d.m[2][2], -d.m[3][2], -d.m[3][2], -d.m[3][3]}, cj = adjugate(j);
    const Square<L> spread = cj * s * transposed(cj);
    const L det_w = determinant(w), det_s = determinant(s), det_j = determinant(j);
    const L det = det_j * det_j + w.a * spread.a + 2.0 * w.b * spread.b + w.d * spread.d + det_w * det_s;
    const L scale = det == 0.0 ? L{} : 1.0 / det;
    if (log_determinant) *log_determinant += det > 0.0 ? logarithm(det) : L{};
    const Square<L> gain = scaled(scaled(cj, det_j) + adjugate(w) * transposed(j) * adjugate(s), scale);
    Block<L> out;
    out.set(0, 0, scaled(spread + scaled(adjugate(w), det_s), scale));
    out.set(0, 2, gain);
    out.set(2, 0, transposed(gain));
    out.set(2, 2, scaled(transposed(cj) * w * cj + scaled(adjugate(s), det_w), -scale));
    return out;
}

// out -= op(x) op(y)
template <bool flip_x, bool flip_y, bool lower_only = false, class L>
PYDSSE_INLINE void subtract_product(Block<L>& out, const Block<L>& x, const Block<L>& y) {
    PYDSSE_UNROLL
    for (int j = 0; j < 4; ++j) {
        L column[4];
        PYDSSE_UNROLL
        for (int k = 0; k < 4; ++k) column[k] = flip_y ? y.m[j][k] : y.m[k][j];
        PYDSSE_UNROLL
        for (int i = lower_only ? j : 0; i < 4; ++i) {
            L sum = out.m[i][j];
            PYDSSE_UNROLL
            for (int k = 0; k < 4; ++k) sum -= (flip_x ? x.m[k][i] : x.m[i][k]) * column[k];
            out.m[i][j] = sum;
        }
    }
}

// out + op(m) v
template <bool flip, class L>
PYDSSE_INLINE Pair<L> plus_product(const Pair<L>& out, const Block<L>& m, const Pair<L>& v) {
    L sum[4] = {out.x.re, out.x.im, out.lambda.re, out.lambda.im};
    const L in[4] = {v.x.re, v.x.im, v.lambda.re, v.lambda.im};
    PYDSSE_UNROLL
    for (int i = 0; i < 4; ++i) {
        PYDSSE_UNROLL
        for (int k = 0; k < 4; ++k) sum[i] += (flip ? m.m[k][i] : m.m[i][k]) * in[k];
    }
    return {{sum[0], sum[1]}, {sum[2], sum[3]}};
}

// The matrix with `columns` right-hand sides. After factor(), a diagonal block holds 1/D and a lower one -L.
template <class L>
struct Saddle {
    Elimination e;
    int32_t columns;
    int32_t dense_columns;  // the later ones are zero off the trunk, until they are substituted back
    const uint8_t* on_trunk;  // by unknown
    const Complex* matrix;  // J before anything is added, in the slots of L D U
    Block<L>* blocks;
    bool* written;
    Pair<L>* sides;  // (unknowns + 1, columns); the last row takes what falls on the ground

    // A block is written on first use. The blocks of a large feeder outgrow the cache, and this saves a pass over them.
    PYDSSE_INLINE Block<L>& at(int32_t slot) const {
        if (written[slot]) return blocks[slot];
        Block<L>& block = blocks[slot];
        block.set(0, 0, Square<L>{}), block.set(2, 2, Square<L>{});
        block.set(2, 0, multiplying_by(spread<L>(matrix[slot])));
        block.set(0, 2, slot < e.size ? Square<L>{} : multiplying_by(conj(spread<L>(matrix[slot + e.links]))));
        written[slot] = true;
        return block;
    }

    PYDSSE_INLINE Pair<L>* side(int32_t unknown) const { return sides + int64_t{unknown} * columns; }
    PYDSSE_INLINE int32_t columns_of(int32_t unknown) const { return on_trunk[unknown] ? columns : dense_columns; }
    PYDSSE_INLINE bool is_upper(int32_t slot) const { return slot >= e.size + e.links; }

    PYDSSE_INLINE void add_to_jacobian(int32_t slot, const Square<L>& value) const {
        if (is_upper(slot)) return at(slot - e.links).add(0, 2, transposed(value));
        at(slot).add(2, 0, value);
    }

    // For H'WH (corner 0) and -S (corner 2). Callers give both of a symmetric pair.
    PYDSSE_INLINE void add_symmetric(int32_t slot, int corner, const Square<L>& value) const {
        if (slot >= 0 && !is_upper(slot)) at(slot).add(corner, corner, value);
    }

    PYDSSE_INLINE Square<L> symmetric(int32_t slot, int corner) const {
        if (slot < 0) return Square<L>{};
        return is_upper(slot) ? transposed(blocks[slot - e.links].part(corner, corner)) : blocks[slot].part(corner, corner);
    }

    void reset() const {
        for (int32_t slot = 0; slot < e.size + e.links; ++slot) written[slot] = false;
        for (int64_t k = 0; k < int64_t{e.size + 1} * columns; ++k) sides[k] = Pair<L>{};
    }

    // Also substitutes forward, and takes  sides' inverse sides  from the first `gram_columns` of the lower triangle of `gram`.
    void factor(L* gram, int32_t gram_columns, L* log_determinant) const {
        if (log_determinant) *log_determinant = L{};
        constexpr int32_t ahead = 16;
        const int32_t* targets = e.target;
        for (int32_t k = 0; k < e.size; ++k) {
            const int32_t begin = e.start[k], degree = e.start[k + 1] - begin;
            Block<L>* links = blocks + e.size + begin;
            Pair<L>* own = side(e.node[k]);
            const int32_t filled = columns_of(e.node[k]);
            blocks[k] = inverted(at(k), log_determinant);
            for (int32_t p = 0; p < degree; ++p) at(e.size + begin + p);
            for (int32_t p = degree - 1; p >= 0; --p) {
                if (begin + p + ahead < e.links) expect_to_write(links[p + ahead]);
                Block<L> lower{};
                subtract_product<false, false>(lower, links[p], blocks[k]);
                Pair<L>* later = side(e.neighbour[begin + p]);
                for (int32_t c = 0; c < filled; ++c) later[c] = plus_product<false>(later[c], lower, own[c]);
                Block<L> negated;
                PYDSSE_UNROLL
                for (int i = 0; i < 16; ++i) negated.m[i / 4][i % 4] = -lower.m[i / 4][i % 4];
                for (int32_t q = 0; q < p; ++q) subtract_product<false, true>(at(targets[p * degree + q]), negated, links[q]);
                subtract_product<false, true, true>(at(targets[p * degree + p]), negated, links[p]);
                links[p] = lower;
            }
            targets += degree * degree;
            for (int32_t c = filled - 1; c >= 0; --c) {
                const Pair<L> solved = plus_product<false>(Pair<L>{}, blocks[k], own[c]);
                for (int32_t other = 0; other <= c && other < gram_columns && c > 0; ++other) {
                    gram[c * columns + other] -= dot(solved.x, own[other].x) + dot(solved.lambda, own[other].lambda);
                }
                own[c] = solved;
            }
        }
    }

    void substitute(int32_t first_column, int32_t last_column, bool trunk_only = false) const {
        for (int32_t k = e.size - 1; k >= 0; --k) {
            if (trunk_only && !on_trunk[e.node[k]]) continue;
            for (int32_t c = first_column; c < last_column; ++c) {
                Pair<L> value = side(e.node[k])[c];
                for (int32_t p = e.start[k + 1] - 1; p >= e.start[k]; --p) {
                    value = plus_product<true>(value, blocks[e.size + p], side(e.neighbour[p])[c]);
                }
                side(e.node[k])[c] = value;
            }
        }
        for (int32_t c = first_column; c < last_column; ++c) side(e.size)[c] = Pair<L>{};
    }

    // Replaces the factors by the inverse's entries on the same pattern (Takahashi's recurrence).
    void invert(Block<L>* spare) const {
        const int32_t* targets = e.target;
        for (int32_t k = 0; k < e.size; ++k) targets += (e.start[k + 1] - e.start[k]) * (e.start[k + 1] - e.start[k]);
        for (int32_t k = e.size - 1; k >= 0; --k) {
            const int32_t degree = e.start[k + 1] - e.start[k];
            Block<L>* links = blocks + e.size + e.start[k];
            targets -= degree * degree;
            for (int32_t p = 0; p < degree; ++p) {
                Block<L> negated{};
                for (int32_t q = 0; q <= p; ++q) subtract_product<false, false>(negated, blocks[targets[p * degree + q]], links[q]);
                for (int32_t q = p + 1; q < degree; ++q) subtract_product<true, false>(negated, blocks[targets[q * degree + p]], links[q]);
                subtract_product<true, false, true>(blocks[k], links[p], negated);
                spare[p] = negated;
            }
            for (int32_t p = 0; p < degree; ++p) {
                PYDSSE_UNROLL
                for (int i = 0; i < 16; ++i) links[p].m[i / 4][i % 4] = -spare[p].m[i / 4][i % 4];
            }
            PYDSSE_UNROLL
            for (int i = 0; i < 16; ++i) {
                if (i % 4 > i / 4) blocks[k].m[i / 4][i % 4] = blocks[k].m[i % 4][i / 4];
            }
        }
    }
};

}  // namespace pydsse::PYDSSE_VARIANT
