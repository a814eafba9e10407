// The latent vector z, which the devices and the source share.
//
// A Gaussian over z is a lower triangle of (rank + 1) x (rank + 1) lanes. Row c + 1 holds entry c of the
// information vector, then row c of the information matrix.
#pragma once

#include "lanes.h"

namespace pydsse::PYDSSE_VARIANT {

template <class L>
struct Latent {
    int32_t columns;  // rank + 1
    int32_t held;     // the first row whose variable stays at the prior's mean
    L* prior;
    L* evidence;
    L* root;  // the posterior's Cholesky factor, with the diagonal inverted
    L *mean, *z;

    // Call it once the prior is filled in. Returns the log-determinant of its free part's precision.
    L prepare() const {
        clear_evidence();
        factor(columns, mean);
        return log_determinant();
    }

    void clear_evidence() const {
        for (int32_t k = 0; k < columns * columns; ++k) evidence[k] = L{};
    }

    void solve() const {
        for (int32_t c = held; c < columns; ++c) z[c - 1] = mean[c - 1];
        factor(held, z);
    }

    L log_determinant() const {
        L sum{};
        for (int32_t c = 1; c < held; ++c) sum -= 2.0 * logarithm(root[c * columns + c]);
        return sum;
    }

    L misfit() const {
        L sum{};
        for (int32_t c = 1; c < held; ++c) {
            L row = prior[c * columns + c] * (z[c - 1] - mean[c - 1]);
            for (int32_t j = 1; j < c; ++j) row += 2.0 * prior[c * columns + j] * (z[j - 1] - mean[j - 1]);
            sum += row * (z[c - 1] - mean[c - 1]);
        }
        return sum;
    }

    // Turns the derivatives of a quantity by the first `count` of z into independent contributions to its error.
    PYDSSE_INLINE void whiten(Cx<L>* by_latent, int32_t count) const {
        for (int32_t c = 1; c <= count; ++c) {
            Cx<L> value = by_latent[c - 1];
            for (int32_t k = 1; k < c; ++k) value = value - scaled(by_latent[k - 1], root[c * columns + k]);
            by_latent[c - 1] = scaled(value, root[c * columns + c]);
        }
    }

  private:
    // Solves for the variables before row `fixed`, given the rest. The rest keep the prior's covariance.
    void factor(int32_t fixed, L* solution) const {
        for (int32_t c = 1; c < columns; ++c) {
            L* row = root + c * columns;
            L known = prior[c * columns] + evidence[c * columns];
            for (int32_t j = 1; j <= c; ++j) {
                const L* earlier = root + j * columns;
                L sum = j < fixed ? prior[c * columns + j] + evidence[c * columns + j] : prior[c * columns + j];
                for (int32_t k = j < fixed ? 1 : fixed; k < j; ++k) sum -= row[k] * earlier[k];
                row[j] = j < c ? sum * earlier[j] : inverse_root(sum);
                if (j < c && c < fixed) known -= row[j] * solution[j - 1];
            }
            if (c < fixed) solution[c - 1] = known * row[c];
        }
        for (int32_t c = fixed - 1; c >= 1; --c) {
            for (int32_t later = c + 1; later < columns; ++later) solution[c - 1] -= root[later * columns + c] * solution[later - 1];
            solution[c - 1] *= root[c * columns + c];
        }
    }
};

}  // namespace pydsse::PYDSSE_VARIANT
