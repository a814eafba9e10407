// The power flow as the fixed point  A V = Norton currents + compensation(V),  and its adjoint.
// A is Y plus the sources' and the nominal loads' admittances. A branch's compensation is what A
// takes from it, less what it really draws.
#pragma once

#include <type_traits>

#include "controls.h"
#include "devices.h"
#include "sparse_lu.h"

namespace pydsse::PYDSSE_VARIANT {

template <class L>
PYDSSE_INLINE L root(L x) {  // 0 for a negative x, which round-off can make of a variance
    return x < 1e-300 ? L{} : x * inverse_root(x);
}

inline int64_t input_scratch(const FlowInputs& a) {
    const Circuit& c = a.circuit;
    const int64_t factors = a.state ? factor_count(c.pattern) : 0;
    return 2 * (factors + c.device_count) + weight_scratch(c.controls, a.state);
}

template <class Tile, class Weights>
PYDSSE_BODY auto factors_by_lane(Tile& tile, const Circuit& c, Weights weights) {
    using L = typename Tile::Lane;
    const int32_t count = factor_count(c.pattern);
    auto lu = tile.template array<Cx<L>>(count);
    for (int32_t k = 0; k < count; ++k) lu[k] = spread<L>(c.matrix[k]);
    for (int32_t k = 0; k < c.term_count; ++k) {
        const Term& term = c.terms[k];
        lu[term.index] = lu[term.index] + scaled(term.value, weights[term.weight]);
    }
    factorise(c.pattern, lu);
    return lu;
}

template <class Vector, class L>
PYDSSE_INLINE void inject(Vector x, int32_t from, int32_t to, Cx<L> current) {
    x[from] = x[from] + current;
    x[to] = x[to] - current;
}

template <bool transposed, class Factors, class Vector>
PYDSSE_INLINE void solve_active(const Elimination& e, Factors lu, Vector x) {
    eliminate<transposed>(e, lu, x, e.first_active, e.size);
    substitute<transposed>(e, lu, x, e.first_active, e.size);
    x[e.size] = Cx<decltype(x[0].re)>{};
}

// The current injected at each port, and the power that each device draws.
template <class Tile, class Vector, class L>
PYDSSE_BODY void store_currents(Tile& tile, const FlowArgs& a, Vector x, Vector power, L source) {
    const Circuit& c = a.circuit;
    auto current = tile.template array<Cx<L>>(c.port_count + 1);
    auto drawn = tile.template array<Cx<L>>(c.device_count);
    for (int32_t k = 0; k <= c.port_count; ++k) current[k] = Cx<L>{};
    for (int32_t k = 0; k < c.device_count; ++k) drawn[k] = Cx<L>{};
    for (int32_t k = 0; k < c.injection_count; ++k) {
        const Injection& s = c.injections[k];
        current[c.port[s.node]] = scaled(s.scaled, source) + s.fixed;
    }
    for (int32_t k = 0; k < c.coupling_count; ++k) {
        const Coupling& s = c.couplings[k];
        current[c.port[s.row]] = minus_product(current[c.port[s.row]], s.value, x[s.column]);
    }
    for (int32_t k = 0; k < c.branch_count; ++k) {
        const Branch& b = c.branches[k];
        const Cx<L> v = x[b.from] - x[b.to];
        const Response<L> r = response(c.laws[b.law], squared_per_unit(b, v));
        const Cx<L> i = admittance(b, power[b.device], r.gain) * v;
        inject(current, c.port[b.to], c.port[b.from], i);
        drawn[b.device] = drawn[b.device] + scaled(v * conj(i), 1e-3);
    }
    tile.store(a.current, current, c.port_count);
    tile.store(a.drawn, drawn, c.device_count);
}

inline int64_t scratch(const FlowArgs& a) {
    const Circuit& c = a.circuit;
    const int64_t outputs = a.current ? int64_t{c.port_count} + 1 + c.device_count : 0;
    return input_scratch(a) + 2 * (outputs + c.pattern.size + 1 + c.branch_count);
}

// Leaves the voltages in x, and in `across` the branch voltages that they were computed from.
// Returns the last step. more_sources(x) may add to the right-hand side.
template <class L, class Factors, class Vector, class MoreSources>
PYDSSE_BODY L settle(const Circuit c, Factors lu, Vector power, L source, MoreSources more_sources, Vector x, Vector across,
                     double tolerance, double resolution, int32_t max_iterations) {
    const Elimination e = c.pattern;
    for (int32_t k = 0; k < c.branch_count; ++k) across[k] = spread<L>(c.start[k]);

    const auto start_from_sources = [&] {
        for (int32_t k = e.first_active; k < e.size; ++k) x[e.node[k]] = Cx<L>{};
        x[e.size] = Cx<L>{};
        for (int32_t k = 0; k < c.injection_count; ++k) {
            const Injection& s = c.injections[k];
            x[s.node] = scaled(s.scaled, source) + s.fixed;
        }
        more_sources(x);
    };
    if constexpr (!std::is_same_v<Factors, const Complex*>) {
        // A state can cut off an island. It must start dead, or a generator in it would keep it alive.
        start_from_sources();
        solve_active<false>(e, lu, x);
        for (int32_t k = 0; k < c.branch_count; ++k) {
            const Branch& b = c.branches[k];
            across[k] = choose(squared_per_unit(b, x[b.from] - x[b.to]) < 1e-12, Cx<L>{}, across[k]);
        }
    }

    // Steps are squared, per unit, and taken across the branches, where the weakly defined voltage
    // to ground of a delta system cancels. A finished lane keeps `across`, and so its answer.
    L first{}, last{};
    auto done = L{} > L{};
    for (int32_t iteration = 0; iteration < max_iterations; ++iteration) {
        start_from_sources();
        for (int32_t k = 0; k < c.branch_count; ++k) {
            const Branch& b = c.branches[k];
            const Cx<L> v = across[k];
            const Response<L> r = response(c.laws[b.law], squared_per_unit(b, v));
            inject(x, b.from, b.to, (b.nominal - admittance(b, power[b.device], r.gain)) * v);
        }
        solve_active<false>(e, lu, x);

        L step{}, sum = norm(x[e.node[e.size - 1]]);
        for (int32_t k = 0; k < c.branch_count; ++k) {
            const Branch& b = c.branches[k];
            const L moved = norm(x[b.from] - x[b.to] - across[k]) * (b.inverse_base * b.inverse_base);
            step = larger(step, moved), sum += moved;
        }
        step += sum * 0.0;  // larger() drops a NaN
        if (iteration == 0) first = step;
        // A snapshot close to the base case starts within the tolerance. It goes on until its own
        // small change is resolved too, or round-off stops it, so that differences stay smooth.
        const auto resolved = (step <= first * (resolution * resolution)) | ((step >= last) & (last > 0.0));
        last = done ? last : step;
        done = done | ((step <= tolerance * tolerance) & resolved) | (step != step);
        if (all(done) || iteration + 1 == max_iterations) break;
        for (int32_t k = 0; k < c.branch_count; ++k) {
            across[k] = choose(done, across[k], x[c.branches[k].from] - x[c.branches[k].to]);
        }
    }
    for (int32_t k = 0; k < e.first_active; ++k) x[e.node[k]] = Cx<L>{};
    substitute<false>(e, lu, x, 0, e.first_active);
    return root(last);
}

template <class Tile, class Factors>
PYDSSE_BODY void iterate(Tile& tile, const FlowArgs& a, Factors lu) {
    using L = typename Tile::Lane;
    const Circuit& c = a.circuit;
    auto power = tile.load(a.power, c.device_count);
    const L source = a.source ? tile.get(a.source) : L{} + 1.0;
    auto x = tile.template array<Cx<L>>(c.pattern.size + 1);
    auto across = tile.template array<Cx<L>>(c.branch_count);
    tile.put(a.change, settle(c, lu, power, source, [](auto) {}, x, across, a.tolerance, 1e-5, a.max_iterations));
    tile.store(a.voltage, x, c.pattern.size);
    if (a.current) store_currents(tile, a, x, power, source);
}

inline int64_t scratch(const FlowAdjointArgs& a) {
    const Circuit& c = a.circuit;
    return input_scratch(a) + 4 * (int64_t{c.pattern.size} + 1) + 8 * int64_t{c.branch_count};
}

// Solves  A' m = conj(gradient) + (d compensation / d V)' m  for the conjugate m of the multiplier.
template <class Tile, class Factors>
PYDSSE_BODY void iterate(Tile& tile, const FlowAdjointArgs& a, Factors lu) {
    using L = typename Tile::Lane;
    const Circuit c = a.circuit;
    const Elimination e = c.pattern;
    auto power = tile.load(a.power, c.device_count);
    auto x = tile.load(a.voltage, e.size, 1);
    auto given = tile.load(a.grad_voltage, e.size, 1);
    auto across = tile.template array<Cx<L>>(c.branch_count);
    auto linear = tile.template array<Cx<L>>(c.branch_count);
    auto radial = tile.template array<Cx<L>>(c.branch_count);
    auto multiplier = tile.template array<Cx<L>>(c.branch_count);

    x[e.size] = Cx<L>{};
    for (int32_t k = 0; k < e.size; ++k) given[k] = choose(norm(x[k]) > 0.0, conj(given[k]), Cx<L>{});
    eliminate<true>(e, lu, given, 0, e.first_active);
    for (int32_t k = 0; k < c.branch_count; ++k) {
        const Branch& b = c.branches[k];
        const Cx<L> v = across[k] = x[b.from] - x[b.to];
        const L u_squared = squared_per_unit(b, v);
        const Response<L> r = response(c.laws[b.law], u_squared);
        linear[k] = b.nominal - admittance(b, power[b.device], r.gain);
        radial[k] = scaled(admittance(b, power[b.device], r.slope) * v, b.inverse_base * b.inverse_base / u_squared);
        multiplier[k] = Cx<L>{};
    }

    auto done = L{} > L{};
    for (int32_t iteration = 0; iteration < a.max_iterations && !all(done); ++iteration) {
        for (int32_t k = e.first_active; k < e.size; ++k) x[e.node[k]] = given[e.node[k]];
        for (int32_t k = 0; k < c.branch_count; ++k) {
            const Cx<L> m = multiplier[k];
            const Cx<L> pull = linear[k] * m - scaled(conj(across[k]), (m * radial[k]).re);
            inject(x, c.branches[k].from, c.branches[k].to, pull);
        }
        solve_active<true>(e, lu, x);
        L step{}, size{};
        for (int32_t k = 0; k < c.branch_count; ++k) {
            const Cx<L> m = x[c.branches[k].from] - x[c.branches[k].to];
            step += norm(m - multiplier[k]), size += norm(m);
            multiplier[k] = m;
        }
        done = (step <= size * (a.tolerance * a.tolerance)) | (step != step);
    }

    L grad_source{};
    for (int32_t k = 0; k < c.injection_count; ++k) {
        grad_source += (c.injections[k].scaled * x[c.injections[k].node]).re;
    }
    tile.put(a.grad_source, grad_source);
    for (int32_t k = 0; k < c.device_count; ++k) power[k] = Cx<L>{};
    for (int32_t k = 0; k < c.branch_count; ++k) {
        const Branch& b = c.branches[k];
        const Response<L> r = response(c.laws[b.law], squared_per_unit(b, across[k]));
        const Cx<L> work = scaled(multiplier[k] * across[k], b.siemens_per_kva);
        power[b.device] = power[b.device] - Cx<L>{work.re * r.gain[0], work.im * r.gain[1]};
    }
    tile.store(a.grad_power, power, c.device_count);
}

template <class Tile, class Args>
PYDSSE_BODY auto run(Tile& tile, const Args& a) -> decltype(void(a.source)) {
    if (a.state) {
        iterate(tile, a, factors_by_lane(tile, a.circuit, load_weights(tile, a.circuit.controls, a.state)));
    } else {
        iterate(tile, a, a.circuit.factors);
    }
}

}  // namespace pydsse::PYDSSE_VARIANT
