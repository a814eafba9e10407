// A Kalman smoother over each device's own deviation in P and Q, from its own readings. Here a lane is a device.
//
// The deviation is a slow first-order process plus white noise, which share the covariance `own`.
// The result at each step is its distribution given all the other steps.
#pragma once

#include "readings.h"
#include "scratch.h"

namespace pydsse {

// Arrays end in the axis of devices, and a Gaussian is five rows: the means of P and Q, then PP, PQ and QQ.
struct DeviceChainArgs {
    using Real = double;
    static constexpr bool splits_rows = false;
    int64_t batch;  // devices
    int64_t steps;
    int64_t kept;   // `belief` is left as it is after so many steps
    bool smooths;   // otherwise only earlier steps count
    double jump_probability;
    const double* hours;  // (steps), since the step before
    const double *own, *white, *memory;  // (3, devices); the share of it that is white; hours
    const double* evidence;              // (steps, 4, devices): the information of P and of Q, then their information vector
    double* belief;                      // (5, devices), in and out: of the slow process
    double* result;                      // (steps, 5, devices); null if only the likelihood is wanted
    double* log_likelihood;              // (devices), less a term that the process does not change
};

}  // namespace pydsse

namespace pydsse::PYDSSE_VARIANT {

template <class L>
struct Normal {
    Cx<L> mean;
    Square<L> covariance;

    // Takes in evidence, and returns twice its log-likelihood.
    PYDSSE_INLINE L update(const Square<L>& precision, Cx<L> vector) {
        const Square<L> growth = Square<L>{L{} + 1.0, L{}, L{}, L{} + 1.0} + covariance * precision;
        const L det = determinant(growth);
        covariance = scaled(adjugate(growth), 1.0 / det) * covariance;
        const Cx<L> score = vector - precision * mean, moved = covariance * score;
        const L twice = dot(score, moved) + dot(mean, vector + score) - logarithm(det);
        mean = mean + moved;
        return twice;
    }
};

template <class Mask, class L>
PYDSSE_INLINE Square<L> choose(Mask mask, const Square<L>& x, const Square<L>& y) {
    return {mask ? x.a : y.a, mask ? x.b : y.b, mask ? x.c : y.c, mask ? x.d : y.d};
}

template <class Arena>
struct Scratch<Arena, DeviceChainArgs> {
    using L = typename Arena::Lane;
    Arena& arena;
    const DeviceChainArgs& a;
    Normal<L>* predicted = arena.template array<Normal<L>>(a.steps);
    L* carried = reals(arena, a.steps);  // the correlation with the step before; 0 after a jump
};

template <class Tile, class Arrays>
void run(const Tile& t, const DeviceChainArgs& a, const Arrays& arrays) {
    using L = typename Tile::Lane;
    const auto get = [&](const double* rows, int64_t k) { return t.get(rows + k * a.batch); };
    const auto put = [&](double* rows, const Cx<L>& mean, const Square<L>& s) {
        const L parts[] = {mean.re, mean.im, s.a, s.b, s.d};
        for (int64_t k = 0; k < 5; ++k) t.put(rows + k * a.batch, parts[k]);
    };
    const Square<L> own{get(a.own, 0), get(a.own, 1), get(a.own, 1), get(a.own, 2)};
    const Square<L> white = scaled(own, t.get(a.white)), slow = scaled(own, 1.0 - t.get(a.white));
    const L rate = 1.0 / t.get(a.memory);
    const auto evidence_at = [&](int64_t step) {
        const double* rows = a.evidence + 4 * step * a.batch;
        return Conditioned<L>(white, {get(rows, 0), get(rows, 1)}, {get(rows, 2), get(rows, 3)});
    };

    Normal<L> belief{{get(a.belief, 0), get(a.belief, 1)}, {get(a.belief, 2), get(a.belief, 3), get(a.belief, 3), get(a.belief, 4)}};
    L twice_log_likelihood{}, keep{};
    const double jump_cost = -2 * logarithm(a.jump_probability);
    for (int64_t step = 0; step < a.steps; ++step) {
        if (step == 0 || a.hours[step] != a.hours[step - 1]) keep = exponential(-a.hours[step] * rate);
        const Normal<L> predicted{scaled(belief.mean, keep), scaled(belief.covariance, keep * keep) + scaled(slow, 1.0 - keep * keep)};
        const Conditioned<L> seen = evidence_at(step);
        Normal<L> fresh{{}, slow};
        belief = predicted;
        const L steady = belief.update(seen.precision, seen.score), after_jump = fresh.update(seen.precision, seen.score) - jump_cost;
        const auto jumps = after_jump > steady;
        belief = {choose(jumps, fresh.mean, belief.mean), choose(jumps, fresh.covariance, belief.covariance)};
        arrays.predicted[step] = {choose(jumps, Cx<L>{}, predicted.mean), choose(jumps, slow, predicted.covariance)};
        arrays.carried[step] = jumps ? L{} : keep;
        if (step + 1 == a.kept) put(a.belief, belief.mean, belief.covariance);
        if (!a.log_likelihood) continue;
        const double* rows = a.evidence + 4 * step * a.batch;
        const Cx<L> weight{get(rows, 0), get(rows, 1)}, vector{get(rows, 2), get(rows, 3)};
        const Cx<L> read{weight.re > 0.0 ? vector.re / weight.re : L{}, weight.im > 0.0 ? vector.im / weight.im : L{}};
        twice_log_likelihood += larger(steady, after_jump) + logarithm(seen.shrinkage) - dot(read, seen.score);
    }
    if (a.log_likelihood) t.put(a.log_likelihood, 0.5 * twice_log_likelihood);
    if (!a.result) return;

    Square<L> precision{};  // what the later steps say of the slow process
    Cx<L> vector{};
    for (int64_t step = a.steps - 1; step >= 0; --step) {
        Normal<L> given = arrays.predicted[step];
        if (a.smooths) given.update(precision, vector);
        put(a.result + 5 * step * a.batch, given.mean, given.covariance + white);
        if (!a.smooths) continue;
        const Conditioned<L> seen = evidence_at(step);
        const L carried = arrays.carried[step];
        precision = precision + seen.precision;
        const Square<L> growth = Square<L>{L{} + 1.0, L{}, L{}, L{} + 1.0} + precision * scaled(slow, 1.0 - carried * carried);
        const Square<L> passed = scaled(adjugate(growth), carried / determinant(growth));
        vector = passed * (vector + seen.score);
        precision = scaled(passed * precision, carried);
    }
}

}  // namespace pydsse::PYDSSE_VARIANT
