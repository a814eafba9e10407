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

// Fills `lu`, of factor_count() entries, with the factors of each lane's own matrix.
template <class L, class Weights, class Factors>
PYDSSE_BODY Factors factors_by_lane(const Circuit& c, Weights weights, Factors lu) {
    const int32_t count = factor_count(c.pattern);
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

template <class Arena>
struct Scratch<Arena, FlowArgs> {
    Arena& arena;
    const FlowArgs& a;
    ControlArrays<Arena> controls = control_arrays(arena, a.circuit.controls, a.state);
    ComplexArray<Arena> factors = complexes(arena, a.state ? factor_count(a.circuit.pattern) : 0);
    ComplexArray<Arena> power = complexes(arena, a.circuit.device_count);
    ComplexArray<Arena> voltage = complexes(arena, a.circuit.pattern.size + 1);  // the last is the ground
    ComplexArray<Arena> across = complexes(arena, a.circuit.branch_count);
    ComplexArray<Arena> current = complexes(arena, a.current ? a.circuit.port_count + 1 : 0);  // the last is no port
    ComplexArray<Arena> drawn = complexes(arena, a.current ? a.circuit.device_count : 0);
};

// The current injected at each port, and the power that each device draws.
template <class Tile, class Arrays, class L>
PYDSSE_BODY void store_currents(const Tile& tile, const FlowArgs& a, const Arrays& arrays, L source) {
    const Circuit& c = a.circuit;
    const auto x = arrays.voltage, power = arrays.power, current = arrays.current, drawn = arrays.drawn;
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

template <class Tile, class Arrays, class Factors>
PYDSSE_BODY void iterate(const Tile& tile, const FlowArgs& a, const Arrays& s, Factors lu) {
    using L = typename Tile::Lane;
    const Circuit& c = a.circuit;
    tile.load(s.power, a.power, c.device_count);
    const L source = a.source ? tile.get(a.source) : L{} + 1.0;
    tile.put(a.change, settle(c, lu, s.power, source, [](auto) {}, s.voltage, s.across, a.tolerance, 1e-5, a.max_iterations));
    tile.store(a.voltage, s.voltage, c.pattern.size);
    if (a.current) store_currents(tile, a, s, source);
}

template <class Arena>
struct Scratch<Arena, FlowAdjointArgs> {
    Arena& arena;
    const FlowAdjointArgs& a;
    ControlArrays<Arena> controls = control_arrays(arena, a.circuit.controls, a.state);
    ComplexArray<Arena> factors = complexes(arena, a.state ? factor_count(a.circuit.pattern) : 0);
    ComplexArray<Arena> power = complexes(arena, a.circuit.device_count);
    ComplexArray<Arena> grad_power = complexes(arena, a.circuit.device_count);

    // By node, and then the ground.
    ComplexArray<Arena> voltage = complexes(arena, a.circuit.pattern.size + 1);
    ComplexArray<Arena> right_side = complexes(arena, a.circuit.pattern.size + 1);
    ComplexArray<Arena> multiplier = voltage;  // which is no longer read once the branches are linearised

    // By branch. Its compensation moves by  linear dv - radial Re(conj(v) dv).
    ComplexArray<Arena> across = complexes(arena, a.circuit.branch_count);
    ComplexArray<Arena> linear = complexes(arena, a.circuit.branch_count);
    ComplexArray<Arena> radial = complexes(arena, a.circuit.branch_count);
    ComplexArray<Arena> multiplier_across = complexes(arena, a.circuit.branch_count);
};

// Solves  A' m = conj(gradient) + (d compensation / d V)' m  for the conjugate m of the multiplier.
template <class Tile, class Arrays, class Factors>
PYDSSE_BODY void iterate(const Tile& tile, const FlowAdjointArgs& a, const Arrays& s, Factors lu) {
    using L = typename Tile::Lane;
    const Circuit c = a.circuit;
    const Elimination e = c.pattern;
    tile.load(s.power, a.power, c.device_count);
    tile.load(s.voltage, a.voltage, e.size);
    tile.load(s.right_side, a.grad_voltage, e.size);

    s.voltage[e.size] = Cx<L>{};
    for (int32_t k = 0; k < e.size; ++k) {
        s.right_side[k] = choose(norm(s.voltage[k]) > 0.0, conj(s.right_side[k]), Cx<L>{});
    }
    eliminate<true>(e, lu, s.right_side, 0, e.first_active);
    for (int32_t k = 0; k < c.branch_count; ++k) {
        const Branch& b = c.branches[k];
        const Cx<L> v = s.across[k] = s.voltage[b.from] - s.voltage[b.to];
        const L u_squared = squared_per_unit(b, v);
        const Response<L> r = response(c.laws[b.law], u_squared);
        s.linear[k] = b.nominal - admittance(b, s.power[b.device], r.gain);
        s.radial[k] = scaled(admittance(b, s.power[b.device], r.slope) * v, b.inverse_base * b.inverse_base / u_squared);
        s.multiplier_across[k] = Cx<L>{};
    }

    auto done = L{} > L{};
    for (int32_t iteration = 0; iteration < a.max_iterations && !all(done); ++iteration) {
        for (int32_t k = e.first_active; k < e.size; ++k) s.multiplier[e.node[k]] = s.right_side[e.node[k]];
        for (int32_t k = 0; k < c.branch_count; ++k) {
            const Cx<L> m = s.multiplier_across[k];
            const Cx<L> compensation = s.linear[k] * m - scaled(conj(s.across[k]), (m * s.radial[k]).re);
            inject(s.multiplier, c.branches[k].from, c.branches[k].to, compensation);
        }
        solve_active<true>(e, lu, s.multiplier);
        L step{}, size{};
        for (int32_t k = 0; k < c.branch_count; ++k) {
            const Cx<L> m = s.multiplier[c.branches[k].from] - s.multiplier[c.branches[k].to];
            step += norm(m - s.multiplier_across[k]);
            size += norm(m);
            s.multiplier_across[k] = m;
        }
        done = (step <= size * (a.tolerance * a.tolerance)) | (step != step);
    }

    L grad_source{};
    for (int32_t k = 0; k < c.injection_count; ++k) {
        grad_source += (c.injections[k].scaled * s.multiplier[c.injections[k].node]).re;
    }
    tile.put(a.grad_source, grad_source);
    for (int32_t k = 0; k < c.device_count; ++k) s.grad_power[k] = Cx<L>{};
    for (int32_t k = 0; k < c.branch_count; ++k) {
        const Branch& b = c.branches[k];
        const Response<L> r = response(c.laws[b.law], squared_per_unit(b, s.across[k]));
        const Cx<L> per_kva = scaled(s.multiplier_across[k] * s.across[k], b.siemens_per_kva);
        s.grad_power[b.device] = s.grad_power[b.device] - Cx<L>{per_kva.re * r.gain[0], per_kva.im * r.gain[1]};
    }
    tile.store(a.grad_power, s.grad_power, c.device_count);
    if (a.multiplier) {
        for (int32_t k = 0; k < e.first_active; ++k) s.multiplier[e.node[k]] = s.right_side[e.node[k]];
        substitute<true>(e, lu, s.multiplier, 0, e.first_active);
        tile.store(a.multiplier, s.multiplier, e.size);
    }
}

// For FlowArgs and FlowAdjointArgs.
template <class Tile, class Args, class Arrays>
PYDSSE_BODY auto run(const Tile& tile, const Args& a, const Arrays& s) -> decltype(void(a.source)) {
    if (a.state) {
        const auto weights = load_weights(tile, a.circuit.controls, a.state, s.controls);
        iterate(tile, a, s, factors_by_lane<typename Tile::Lane>(a.circuit, weights, s.factors));
    } else {
        iterate(tile, a, s, a.circuit.factors);
    }
}

}  // namespace pydsse::PYDSSE_VARIANT
