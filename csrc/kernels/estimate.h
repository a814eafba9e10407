// The most probable set points and voltages, given a Gaussian prior and the readings that arrived.
// docs/estimator.md derives the equations, and estimate_results.h writes out what was found. It runs on the CPU only.
#pragma once

#include "latent.h"
#include "power_flow.h"
#include "readings.h"

namespace pydsse::PYDSSE_VARIANT {

template <class L>
struct BranchPoint {  // a branch at the present estimate
    Cx<L> v;
    Cx<L> carried;  // the current that the network's voltages imply; the device draws it once converged
    Cx<L> gain;     // siemens for each kW, and for each kvar
    Cx<L> slope;    // of its law for P and for Q, as in Response
    Square<L> by_voltage;

    PYDSSE_INLINE Square<L> by_power() const { return {gain.re * v.re, gain.im * v.im, gain.re * v.im, -gain.im * v.re}; }
};

template <class L>
struct DevicePoint {
    Cx<L> weight, weighted_offset;  // of its own readings, in kW and kvar of set point from the prior mean
    Cx<L> next;                     // the new set point
    Cx<L> score;                    // the evidence's gradient by its prior mean
};

template <class Arena>
struct Scratch<Arena, EstimateArgs> {
    using L = typename Arena::Lane;
    Arena& arena;
    const EstimateArgs& a;
    const Circuit& c = a.circuit;
    const Metering& m = a.metering;
    const int64_t unknowns = c.pattern.size + 1, columns = a.rank + 1, block_count = c.pattern.size + c.pattern.links;

    ControlArrays<Arena> controls = control_arrays(arena, c.controls, a.state);
    Cx<L>* shift = a.shift ? complexes(arena, c.device_count) : nullptr;
    L* own = a.own_by_step ? reals(arena, 3 * int64_t{c.device_count}) : nullptr;
    L* widening = a.widening ? reals(arena, c.device_count + m.source_count) : nullptr;
    L* values = reals(arena, m.channel_count);
    L* added_noise = a.added_noise ? reals(arena, m.channel_count) : nullptr;
    Cx<L>* free_mean = complexes(arena, m.free_count);
    Cx<L>* x = complexes(arena, unknowns);
    Cx<L>* power = complexes(arena, c.device_count);
    DevicePoint<L>* devices = arena.template array<DevicePoint<L>>(c.device_count);
    BranchPoint<L>* branches = arena.template array<BranchPoint<L>>(c.branch_count);
    Cx<L>* control_terms = complexes(arena, m.control_term_count);
    Latent<L> latent{a.rank + 1, a.first_held + 1, reals(arena, columns * columns), reals(arena, columns * columns),
                     reals(arena, columns * columns), reals(arena, columns), reals(arena, columns)};
    L* latent_matrix = reals(arena, columns * columns);  // as the caller lays it out
    Cx<L>* by_latent = complexes(arena, columns);
    bool* written = reinterpret_cast<bool*>(reals(arena, block_count / int64_t{sizeof(L)} + 1));
    Block<L>* blocks = arena.template array<Block<L>>(block_count);
    Pair<L>* sides = arena.template array<Pair<L>>(unknowns * columns);
    Cx<L>* across = complexes(arena, c.branch_count);
    Cx<L>* flow_factors = complexes(arena, a.state ? factor_count(c.pattern) : 0);
    Block<L>* spare_blocks = arena.template array<Block<L>>(m.max_degree);
    // For results on their way out, of any of these widths.
    Cx<L>* result = complexes(arena, unknowns + c.device_count + m.modulus_count + m.probe_count * columns);
};

template <class Tile, class Arrays>
struct Estimation {
    using L = typename Tile::Lane;

    const Tile& t;
    const Arrays& arrays;
    const EstimateArgs a;
    const Circuit c = a.circuit;
    const Metering m = a.metering;
    const int32_t columns = a.rank + 1;  // the step itself, then its derivative by each of z
    const Saddle<L> system{c.pattern, columns, a.device_rank + 1, m.on_trunk, c.matrix, arrays.blocks, arrays.written, arrays.sides};
    const Latent<L> latent = arrays.latent;
    L* const values = arrays.values;
    L* const z = latent.z;
    Cx<L>* const x = arrays.x;
    Cx<L>* const power = arrays.power;
    DevicePoint<L>* const devices = arrays.devices;
    BranchPoint<L>* const branches = arrays.branches;
    L prior_misfit{}, prior_log_determinant{}, system_log_determinant{};

    // Gauss-Newton. A finished lane stays at its last point, and so repeats its last step. Returns that step, per unit.
    L run() {
        load();
        start();
        for (int32_t iteration = 1;; ++iteration) {
            assemble();
            const L step = solve();
            const auto done = (step <= a.tolerance * a.tolerance) | (step != step);
            if (all(done) || iteration == a.max_iterations) return root(step);
            for (int32_t k = 0; k < c.pattern.size; ++k) x[k] = choose(done, x[k], x[k] + solution(k).x);
            for (int32_t k = 0; k < c.branch_count; ++k) branches[k].carried = choose(done, branches[k].carried, next_current(k));
            for (int32_t d = 0; d < c.device_count; ++d) power[d] = choose(done, power[d], devices[d].next);
        }
    }

    void load() {
        load_weights(t, c.controls, a.state, arrays.controls);
        if (a.shift) t.load(arrays.shift, a.shift, c.device_count);
        if (a.own_by_step) t.load(arrays.own, a.own_by_step, 3 * c.device_count);
        if (a.widening) t.load(arrays.widening, a.widening, c.device_count + m.source_count);
        if (a.free_shift) t.load(arrays.free_mean, a.free_shift, m.free_count);
        for (int32_t k = 0; k < m.free_count; ++k) arrays.free_mean[k] = (a.free_shift ? arrays.free_mean[k] : Cx<L>{}) + a.free_mean[k];
        for (int64_t k = 0; k < m.channel_count; ++k) {
            values[k] = (t.get(a.values + k * a.stride) - a.meters[k].offset) * (1.0 / a.meters[k].gain);
            if (a.added_noise) arrays.added_noise[k] = t.get(a.added_noise + k * a.batch);
        }
        if (a.latent_precision) {
            t.load(arrays.latent_matrix, a.latent_precision, a.rank * a.rank);
            t.load(z, a.latent_vector, a.rank);
        }
        for (int32_t j = 0; j < a.rank; ++j) {
            L* row = latent.prior + (j + 1) * columns;
            row[0] = a.latent_precision ? z[j] : L{};
            for (int32_t k = 0; k <= j; ++k) row[k + 1] = a.latent_precision ? arrays.latent_matrix[j * a.rank + k] : L{} + double(k == j);
        }
        prior_log_determinant = latent.prepare();
    }

    PYDSSE_INLINE const Pair<L>& solution(int32_t unknown) const { return system.side(unknown)[0]; }
    PYDSSE_INLINE const Complex* factors_of(int32_t d) const { return a.factors + int64_t{d} * a.device_rank; }
    PYDSSE_INLINE Cx<L> mean_of(int32_t d) const { return a.shift ? arrays.shift[d] + a.mean[d] : spread<L>(a.mean[d]); }
    PYDSSE_INLINE static L& part_of(Cx<L>& z, int32_t part) { return part ? z.im : z.re; }

    PYDSSE_INLINE L noise_of(int32_t channel, L expected) const {
        const L variance = variance_of(a.meters[channel], values[channel], expected);
        return a.added_noise ? variance + arrays.added_noise[channel] : variance;
    }

    PYDSSE_INLINE Square<L> own_of(int32_t d) const {
        const L more = a.widening ? arrays.widening[d] : L{};
        if (a.own_by_step) {
            const L* own = arrays.own + 3 * int64_t{d};
            return {more + own[0], own[1], own[1], more + own[2]};
        }
        const Covariance& own = a.own[d];
        return {more + own.rr, L{} + own.ri, L{} + own.ri, more + own.ii};
    }

    PYDSSE_INLINE Conditioned<L> conditioned(int32_t d) const { return {own_of(d), devices[d].weight, devices[d].weighted_offset}; }

    PYDSSE_INLINE Square<L> free_covariance(int32_t k) const {
        const Covariance& given = a.free_covariance[k];
        const L more = a.widening && k < m.source_count ? arrays.widening[c.device_count + k] : L{};
        return {more + given.rr, L{} + given.ri, L{} + given.ri, L{} + given.ii};
    }

    // The kW or kvar that a reading shows for each of the set point.
    PYDSSE_INLINE L sensitivity(const DeviceReading& r) const {
        L sum{};
        for (int32_t k = r.first_branch; k < r.last_branch; ++k) {
            sum += 1e-3 * norm(branches[k].v) * (r.part ? branches[k].gain.im : branches[k].gain.re);
        }
        return sum;
    }

    // Evaluates a device's law at its branches' voltages, and takes in its own readings.
    PYDSSE_INLINE Conditioned<L> condition(int32_t d) {
        const DeviceTables &from = m.devices[d], &to = m.devices[d + 1];
        for (int32_t k = from.branch; k < to.branch; ++k) {
            const Branch& b = c.branches[k];
            const Response<L> r = response(c.laws[b.law], squared_per_unit(b, branches[k].v));
            branches[k].gain = {r.gain[0] * b.siemens_per_kva, r.gain[1] * b.siemens_per_kva};
            branches[k].slope = {r.slope[0], r.slope[1]};
        }
        Cx<L> weight{}, offset{}, mean = mean_of(d);
        for (int32_t k = from.reading; k < to.reading; ++k) {
            const DeviceReading& r = m.device_readings[k];
            const L value = values[r.channel], slope = sensitivity(r);
            const L weighted = slope / noise_of(r.channel, slope * part_of(power[d], r.part));
            part_of(weight, r.part) += value == value ? weighted * slope : L{};
            part_of(offset, r.part) += value == value ? weighted * (value - slope * part_of(mean, r.part)) : L{};
        }
        devices[d].weight = weight;
        devices[d].weighted_offset = offset;
        const Conditioned<L> device = conditioned(d);
        if (from.reading == to.reading || a.first_held == 0) return device;
        const Complex* factors = factors_of(d);
        for (int32_t j = 0; j < a.device_rank; ++j) {
            L* row = latent.evidence + (j + 1) * columns;
            const Cx<L> weighted = device.precision * factors[j];
            row[0] += dot(device.score, factors[j]);
            for (int32_t k = 0; k <= j; ++k) row[k + 1] += dot(weighted, factors[k]);
        }
        return device;
    }

    // A device's set point, given z and the network's multipliers. Adds its prior's share of the misfit.
    PYDSSE_INLINE Cx<L> set_point(int32_t d, Cx<L> from_network) {
        const Conditioned<L> device = conditioned(d);
        Cx<L> shared{};
        for (int32_t j = 0; j < a.device_rank; ++j) shared = shared + scaled(factors_of(d)[j], z[j]);
        const Cx<L> score = devices[d].score = device.score - device.precision * shared - transposed(device.kept) * from_network;
        prior_misfit += dot(score, device.own * score);
        return mean_of(d) + shared + device.own * score;
    }

    // The first point: a power flow at the set points that the devices' own readings give, and at the given state.
    void start() {
        for (int32_t k = 0; k < c.branch_count; ++k) branches[k].v = spread<L>(c.start[k]);
        for (int32_t d = 0; d < c.device_count; ++d) {
            power[d] = mean_of(d);
            condition(d);
        }
        latent.solve();
        for (int32_t d = 0; d < c.device_count; ++d) power[d] = set_point(d, Cx<L>{});

        Cx<L>* across = arrays.across;
        const auto source = [&](Cx<L>* side) {
            for (int32_t k = 0; k < m.source_count; ++k) {
                side[m.nodes + k] = arrays.free_mean[k];
                for (int32_t j = 0; j < a.rank; ++j) side[m.nodes + k].re += a.free_factors[k * a.rank + j] * z[j];
            }
        };
        const auto flow = [&](auto lu) { settle(c, lu, power, L{} + 1.0, source, x, across, 1e-3, 1.0, 20); };
        a.state ? flow(factors_by_lane<L>(c, arrays.controls.weights, arrays.flow_factors)) : flow(c.factors);
        for (int32_t k = 0; k < c.branch_count; ++k) {
            const Branch& b = c.branches[k];
            const Response<L> r = response(c.laws[b.law], squared_per_unit(b, across[k]));
            branches[k].carried = admittance(b, power[b.device], r.gain) * across[k] + b.nominal * (x[b.from] - x[b.to] - across[k]);
        }
        follow_source();

        // Taken once, here: a later point holds the tap's change, which a stiff regulator reads as kiloamperes.
        for (int32_t k = 0; k < m.control_term_count; ++k) {
            const ControlTerm& term = m.control_terms[k];
            const Weight w = c.controls.weights[term.weight];
            const L weight = (a.state ? arrays.controls.weights[term.weight] : L{}) + weight_at<double>(w.order, w.base);
            const L slope = w.order > 0 ? L{} + 1.0 : w.order == -1 ? -weight * weight : -2.0 * weight * root(weight);
            arrays.control_terms[k] = scaled(term.value * x[term.column], slope);
        }
    }

    // Scales the whole point to the metered voltages, which saves a step wherever the source wanders.
    void follow_source() {
        for (int32_t k = 0; k < c.injection_count; ++k) {
            if (c.injections[k].fixed.re != 0 || c.injections[k].fixed.im != 0) return;  // the network would not scale
        }
        L score{}, information{};
        for (int32_t k = 0; k < m.reading_count; ++k) {
            const Reading& r = m.readings[k];
            if (r.kind == Reading::degrees || r.kind >= Reading::kilowatts || m.unknowns[r.first] >= m.nodes) continue;
            Cx<L> gradient[Reading::max_unknowns];
            const L value = values[r.channel], expected = linearise(r, m.unknowns + r.first, x, value, gradient);
            const L off = value - expected;
            const auto credible = off * off < 0.02 * expected * expected;
            const L weighted = credible ? expected / noise_of(r.channel, expected) : L{};
            score += credible ? weighted * off : L{};
            information += weighted * expected;
        }
        L variance = free_covariance(0).a;
        for (int32_t j = 0; j < a.first_held; ++j) variance += a.free_factors[j] * a.free_factors[j] / latent.prior[(j + 1) * (columns + 1)];
        const L by = 1.0 + variance * score / (1.0 + variance * information);
        for (int32_t k = 0; k < c.pattern.size; ++k) x[k] = scaled(x[k], by);
        x[m.nodes].re += by - 1.0;
        for (int32_t k = 0; k < c.branch_count; ++k) branches[k].carried = scaled(branches[k].carried, by);
    }

    void stamp_device(int32_t d) {
        const DeviceTables &from = m.devices[d], &to = m.devices[d + 1];
        for (int32_t k = from.branch; k < to.branch; ++k) branches[k].v = x[c.branches[k].from] - x[c.branches[k].to];
        const Conditioned<L> device = condition(d);
        const Cx<L> centre = mean_of(d) + device.own * device.score;
        for (int32_t k = from.branch; k < to.branch; ++k) {
            const Branch& b = c.branches[k];
            BranchPoint<L>& point = branches[k];
            // As far as its readings pin a device, its power does not follow the voltage.
            const auto slope = [&](L of_law, L gain, L weight, L left) {
                const L pinned = weight * left;
                return (1.0 - pinned) * of_law * b.siemens_per_kva - 2.0 * pinned * gain;
            };
            const Cx<L> y{power[d].re * point.gain.re, -power[d].im * point.gain.im};
            const Cx<L> radial{power[d].re * slope(point.slope.re, point.gain.re, devices[d].weight.re, device.covariance.a),
                               -power[d].im * slope(point.slope.im, point.gain.im, devices[d].weight.im, device.covariance.d)};
            point.by_voltage = multiplying_by(y) + outer(scaled(radial * point.v, 1.0 / (norm(point.v) + 1e-30)), point.v);
        }
        const int32_t* slot = m.end_slots + from.slot;
        for (int32_t p = from.end; p < to.end; ++p) {
            const End& end = m.ends[p];
            const BranchPoint<L>& point = branches[end.branch];
            const Square<L> by_power = scaled(point.by_power(), end.sign), spread_out = by_power * device.covariance;
            Pair<L>* side = system.side(end.node);
            side[0].lambda = side[0].lambda + scaled(point.carried, end.sign) - by_power * centre;
            const Square<L> by_centre = by_power * device.kept;
            for (int32_t j = 0; j < a.device_rank; ++j) side[j + 1].lambda = side[j + 1].lambda + by_centre * factors_of(d)[j];
            for (int32_t q = from.end; q < to.end; ++q, ++slot) {
                const End& other = m.ends[q];
                system.add_symmetric(*slot, 2, spread_out * transposed(scaled(branches[other.branch].by_power(), -other.sign)));
                if (other.branch != end.branch) continue;
                const Square<L> in_matrix = multiplying_by(spread<L>(c.branches[end.branch].nominal));
                system.add_to_jacobian(*slot, scaled(point.by_voltage + scaled(in_matrix, -1.0), end.sign * other.sign));
            }
        }
    }

    void stamp_reading(const Reading& r) {
        const L value = values[r.channel];
        if (r.kind == Reading::unused || all(value != value)) return;
        const int32_t *unknowns = m.unknowns + r.first, *slot = m.slots + r.first_slot;
        Cx<L> gradient[Reading::max_unknowns];
        const L expected = linearise(r, unknowns, x, value, gradient);
        const L weight = value == value ? 1.0 / noise_of(r.channel, expected) : L{};
        for (int32_t i = 0; i < r.count; ++i) {
            const Cx<L> weighted = scaled(gradient[i], weight);
            Pair<L>& side = system.side(unknowns[i])[0];
            side.x = side.x + scaled(weighted, value == value ? value - expected : L{});
            for (int32_t j = 0; j < r.count; ++j) system.add_symmetric(*slot++, 0, outer(weighted, gradient[j]));
        }
    }

    // The network's own equations are linear and hold at every point, so only what the devices draw is
    // out of balance. Y is never multiplied by V, which a switch would turn into round-off.
    void assemble() {
        system.reset();
        latent.clear_evidence();
        for (int32_t k = 0; k < c.term_count && a.state; ++k) {
            const Term& term = c.terms[k];
            system.add_to_jacobian(term.index, multiplying_by(scaled(term.value, arrays.controls.weights[term.weight])));
        }
        for (int32_t k = 0; k < m.stamped_term_count; ++k) {
            system.add_to_jacobian(m.control_terms[k].slot, {arrays.control_terms[k].re, L{}, arrays.control_terms[k].im, L{}});
        }
        for (int32_t k = 0; k < m.free_count; ++k) {
            system.add_symmetric(m.free_slot[k], 2, scaled(free_covariance(k), -1.0));
            Pair<L>* side = system.side(m.nodes + k);
            side[0].lambda = arrays.free_mean[k] - x[m.nodes + k];
            for (int32_t j = 0; j < a.rank; ++j) side[j + 1].lambda.re = L{} - a.free_factors[k * a.rank + j];
        }
        for (int32_t d = 0; d < c.device_count; ++d) stamp_device(d);
        for (int32_t k = 0; k < m.reading_count; ++k) stamp_reading(m.readings[k]);
    }

    // What the network's multipliers, in one column of the solution, ask of a device's set point.
    PYDSSE_INLINE Cx<L> from_network(int32_t d, int32_t column) const {
        Cx<L> sum{};
        for (int32_t p = m.devices[d].end; p < m.devices[d + 1].end; ++p) {
            const End& end = m.ends[p];
            sum = sum + scaled(transposed(branches[end.branch].by_power()) * system.side(end.node)[column].lambda, end.sign);
        }
        return sum;
    }

    PYDSSE_INLINE Cx<L> change_across(int32_t k) const { return solution(c.branches[k].from).x - solution(c.branches[k].to).x; }

    PYDSSE_INLINE Cx<L> next_current(int32_t k) const {
        return branches[k].by_power() * devices[c.branches[k].device].next + branches[k].by_voltage * change_across(k);
    }

    // Returns the largest squared step across a branch, per unit.
    L solve() {
        system.factor(latent.evidence, a.first_held + 1, a.log_determinant ? &system_log_determinant : nullptr);
        latent.solve();
        prior_misfit = latent.misfit();
        for (int32_t k = 0; k < c.pattern.size && a.rank; ++k) {
            Pair<L>* side = system.side(k);
            Pair<L> sum = side[0];
            for (int32_t j = 0; j < system.columns_of(k) - 1; ++j) {
                sum = {sum.x - scaled(side[j + 1].x, z[j]), sum.lambda - scaled(side[j + 1].lambda, z[j])};
            }
            side[0] = sum;
        }
        system.substitute(0, 1);
        for (int32_t d = 0; d < c.device_count; ++d) devices[d].next = set_point(d, from_network(d, 0));
        for (int32_t k = 0; k < m.free_count; ++k) {
            const Cx<L> score = solution(m.nodes + k).lambda;
            prior_misfit += dot(score, free_covariance(k) * score);
        }
        L step{}, sum = prior_misfit;
        for (int32_t k = 0; k < c.branch_count; ++k) {
            const L moved = norm(change_across(k)) * (c.branches[k].inverse_base * c.branches[k].inverse_base);
            step = larger(step, moved);
            sum += moved;
        }
        return step + sum * 0.0;  // larger() drops a NaN
    }
};

}  // namespace pydsse::PYDSSE_VARIANT
