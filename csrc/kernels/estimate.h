// The most probable set points and voltages, given a Gaussian prior and the readings that arrived.
// docs/estimator.md derives the equations. It runs on the CPU only.
#pragma once

#include "power_flow.h"
#include "readings.h"

namespace pydsse::PYDSSE_VARIANT {

template <class L>
struct BranchPoint {  // a branch at the present estimate
    Cx<L> v;
    Cx<L> carried;  // the current that the network's voltages imply; the device draws it once converged
    Cx<L> gain;     // siemens for each kW, and for each kvar
    Square<L> by_voltage;

    PYDSSE_INLINE Square<L> by_power() const { return {gain.re * v.re, gain.im * v.im, gain.re * v.im, -gain.im * v.re}; }
};

template <class L>
struct DevicePoint {
    Cx<L> weight, weighted_offset;  // of its own readings, in kW and kvar of set point from the prior mean
    Cx<L> next, force;             // the new set point, and the pull that moves it off its prior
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
    L* slack = a.slack ? reals(arena, c.device_count) : nullptr;
    L* free_slack = a.free_slack ? reals(arena, m.free_count) : nullptr;
    Cx<L>* x = complexes(arena, unknowns);
    Cx<L>* power = complexes(arena, c.device_count);
    DevicePoint<L>* devices = arena.template array<DevicePoint<L>>(c.device_count);
    BranchPoint<L>* branches = arena.template array<BranchPoint<L>>(c.branch_count);
    Cx<L>* levers = complexes(arena, m.lever_count);
    L* gram = reals(arena, columns * columns);
    L* z = reals(arena, columns);
    Cx<L>* by_latent = complexes(arena, columns);
    bool* written = reinterpret_cast<bool*>(reals(arena, block_count / int64_t{sizeof(L)} + 1));
    Block<L>* blocks = arena.template array<Block<L>>(block_count);
    Pair<L>* sides = arena.template array<Pair<L>>(unknowns * columns);
    L* values = reals(arena, m.channel_count);
    Cx<L>* across = complexes(arena, c.branch_count);
    Cx<L>* flow_factors = complexes(arena, a.state ? factor_count(c.pattern) : 0);
    Block<L>* spare_blocks = arena.template array<Block<L>>(m.max_degree);
    Cx<L>* free_variance = complexes(arena, m.free_count);
    L* v_sigma = reals(arena, m.nodes);
    L* vang_sigma = reals(arena, m.nodes);
};

template <class Tile, class Arrays>
class Estimation {
    using L = typename Tile::Lane;

  public:
    Estimation(const Tile& tile, const EstimateArgs& args, const Arrays& scratch)
        : t(tile), arrays(scratch), a(args), c(args.circuit), m(args.metering), columns(args.rank + 1) {
        load_weights(t, c.controls, a.state, arrays.controls);
        if (shift) t.load(shift, a.shift, c.device_count);
        if (slack) t.load(slack, a.slack, c.device_count);
        if (free_slack) t.load(free_slack, a.free_slack, m.free_count);
        for (int64_t k = 0; k < m.channel_count; ++k) {
            values[k] = t.get(k < a.given_channels ? a.values + k * a.stride : a.more_values + (k - a.given_channels) * a.batch);
        }
    }

    // Gauss-Newton. A finished lane stays at its last point, and so repeats its last step.
    void run() {
        start();
        for (int32_t iteration = 1;; ++iteration) {
            assemble();
            const L step = solve();
            const auto done = (step <= a.tolerance * a.tolerance) | (step != step);
            if (all(done) || iteration == a.max_iterations) {
                t.put(a.change, root(step));
                return report();
            }
            for (int32_t k = 0; k < c.pattern.size; ++k) x[k] = choose(done, x[k], x[k] + solution(k).x);
            for (int32_t k = 0; k < c.branch_count; ++k) branches[k].carried = choose(done, branches[k].carried, next_current(k));
            for (int32_t d = 0; d < c.device_count; ++d) power[d] = choose(done, power[d], devices[d].next);
        }
    }

  private:
    PYDSSE_INLINE const Pair<L>& solution(int32_t unknown) const { return system.side(unknown)[0]; }
    PYDSSE_INLINE const Complex* factors_of(int32_t d) const { return a.factors + int64_t{d} * a.rank; }
    PYDSSE_INLINE Cx<L> mean_of(int32_t d) const { return shift ? shift[d] + a.mean[d] : spread<L>(a.mean[d]); }

    PYDSSE_INLINE Conditioned<L> conditioned(int32_t d) const {
        const L more = slack ? slack[d] : L{};
        const Covariance& own = a.own[d];
        return {{more + own.rr, L{} + own.ri, L{} + own.ri, more + own.ii}, devices[d].weight, devices[d].weighted_offset};
    }

    PYDSSE_INLINE Square<L> free_covariance(int32_t k) const {
        const Covariance& given = a.free_covariance[k];
        return {(free_slack ? free_slack[k] : L{}) + given.rr, L{} + given.ri, L{} + given.ri, L{} + given.ii};
    }

    // The kW or kvar that a reading shows for each of the set point.
    PYDSSE_INLINE L sensitivity(const DeviceReading& r) const {
        L sum{};
        for (int32_t k = r.first_branch; k < r.last_branch; ++k) {
            sum += 1e-3 * norm(branches[k].v) * (r.part ? branches[k].gain.im : branches[k].gain.re);
        }
        return sum;
    }

    PYDSSE_INLINE static L& part_of(Cx<L>& z, int32_t part) { return part ? z.im : z.re; }

    // Evaluates a device's law at its branches' voltages, and takes in its own readings.
    PYDSSE_INLINE Conditioned<L> condition(int32_t d) {
        const DeviceTables &from = m.devices[d], &to = m.devices[d + 1];
        for (int32_t k = from.branch; k < to.branch; ++k) {
            const Branch& b = c.branches[k];
            const Response<L> r = response(c.laws[b.law], squared_per_unit(b, branches[k].v));
            branches[k].gain = {r.gain[0] * b.siemens_per_kva, r.gain[1] * b.siemens_per_kva};
            branches[k].by_voltage.a = r.slope[0], branches[k].by_voltage.d = r.slope[1];  // until stamp() needs the room
        }
        Cx<L> weight{}, offset{}, mean = mean_of(d);
        for (int32_t k = from.reading; k < to.reading; ++k) {
            const DeviceReading& r = m.device_readings[k];
            const L value = values[r.channel], slope = sensitivity(r);
            const L pull = slope / variance_of(a.noise[r.channel], value, slope * part_of(power[d], r.part));
            part_of(weight, r.part) += value == value ? pull * slope : L{};
            part_of(offset, r.part) += value == value ? pull * (value - slope * part_of(mean, r.part)) : L{};
        }
        devices[d].weight = weight, devices[d].weighted_offset = offset;
        const Conditioned<L> device = conditioned(d);
        if (from.reading == to.reading || a.ignores_factors) return device;
        const Complex* factors = factors_of(d);
        for (int32_t j = 0; j < a.rank; ++j) {
            L* row = gram + (j + 1) * columns;
            const Cx<L> weighted = device.precision * factors[j];
            row[0] += dot(device.pull, factors[j]);
            for (int32_t k = 0; k <= j; ++k) row[k + 1] += dot(weighted, factors[k]);
        }
        return device;
    }

    void reset_gram() {
        for (int32_t k = 0; k < columns * columns; ++k) gram[k] = L{} + double(k % (columns + 1) == 0);
    }

    void find_latent() {
        if (a.ignores_factors) reset_gram();
        solve_latent(gram, columns, z);
    }

    // A device's set point, given z and the network's multipliers. Adds its prior's share of the misfit.
    PYDSSE_INLINE Cx<L> set_point(int32_t d, Cx<L> from_network) {
        const Conditioned<L> device = conditioned(d);
        Cx<L> shared{};
        for (int32_t j = 0; j < a.rank; ++j) shared = shared + scaled(factors_of(d)[j], z[j]);
        const Cx<L> force = devices[d].force = device.pull - device.precision * shared - transposed(device.kept) * from_network;
        misfit += dot(force, device.own * force);
        return mean_of(d) + shared + device.own * force;
    }

    // The first point: a power flow at the set points that the devices' own readings give.
    void start() {
        reset_gram();
        for (int32_t k = 0; k < c.branch_count; ++k) branches[k].v = spread<L>(c.start[k]);
        for (int32_t d = 0; d < c.device_count; ++d) power[d] = mean_of(d), condition(d);
        find_latent();
        for (int32_t d = 0; d < c.device_count; ++d) power[d] = set_point(d, Cx<L>{});

        Cx<L>* across = arrays.across;
        const auto free_means = [&](Cx<L>* side) {
            for (int32_t k = 0; k < m.free_count; ++k) side[m.nodes + k] = spread<L>(a.free_mean[k]);
        };
        const auto flow = [&](auto lu) { settle(c, lu, power, L{} + 1.0, free_means, x, across, 1e-3, 1.0, 20); };
        a.state ? flow(factors_by_lane<L>(c, weights, arrays.flow_factors)) : flow(c.factors);
        for (int32_t k = 0; k < c.branch_count; ++k) {
            const Branch& b = c.branches[k];
            const Response<L> r = response(c.laws[b.law], squared_per_unit(b, across[k]));
            branches[k].carried = admittance(b, power[b.device], r.gain) * across[k] + b.nominal * (x[b.from] - x[b.to] - across[k]);
        }
        follow_source();

        // Taken once, here: a later point holds the tap's change, which a stiff regulator reads as kiloamperes.
        for (int32_t k = 0; k < m.lever_count; ++k) {
            const Lever& lever = m.levers[k];
            const Weight w = c.controls.weights[lever.weight];
            const L weight = (a.state ? weights[lever.weight] : L{}) + weight_at<double>(w.order, w.base);
            const L slope = w.order > 0 ? L{} + 1.0 : w.order == -1 ? -weight * weight : -2.0 * weight * root(weight);
            levers[k] = scaled(lever.value * x[lever.column], slope);
        }
    }

    // Scales the whole point to the metered voltages, which saves a step wherever the source wanders.
    void follow_source() {
        for (int32_t k = 0; k < c.injection_count; ++k) {
            if (c.injections[k].fixed.re != 0 || c.injections[k].fixed.im != 0) return;  // the network would not scale
        }
        L pull{}, precision{};
        for (int32_t k = 0; k < m.reading_count; ++k) {
            const Reading& r = m.readings[k];
            if (r.a >= m.nodes || r.kind == Reading::degrees || r.kind >= Reading::kilowatts) continue;
            const L value = values[r.channel], expected = linearise(r, x, value).value, off = value - expected;
            const auto credible = off * off < 0.02 * expected * expected;
            const L weighted = credible ? expected / variance_of(a.noise[r.channel], value, expected) : L{};
            pull += credible ? weighted * off : L{}, precision += weighted * expected;
        }
        const L variance = free_covariance(0).a, by = 1.0 + variance * pull / (1.0 + variance * precision);
        for (int32_t k = 0; k < c.pattern.size; ++k) x[k] = scaled(x[k], by);
        x[m.nodes].re += by - 1.0;
        for (int32_t k = 0; k < c.branch_count; ++k) branches[k].carried = scaled(branches[k].carried, by);
    }

    void stamp(int32_t d) {
        const DeviceTables &from = m.devices[d], &to = m.devices[d + 1];
        for (int32_t k = from.branch; k < to.branch; ++k) branches[k].v = x[c.branches[k].from] - x[c.branches[k].to];
        const Conditioned<L> device = condition(d);
        const Cx<L> centre = mean_of(d) + device.own * device.pull;
        for (int32_t k = from.branch; k < to.branch; ++k) {
            const Branch& b = c.branches[k];
            BranchPoint<L>& point = branches[k];
            // As far as its readings pin a device, its power does not follow the voltage.
            const auto slope = [&](L of_law, L gain, L weight, L left) {
                const L pinned = weight * left;
                return (1.0 - pinned) * of_law * b.siemens_per_kva - 2.0 * pinned * gain;
            };
            const Cx<L> y{power[d].re * point.gain.re, -power[d].im * point.gain.im};
            const Cx<L> radial{power[d].re * slope(point.by_voltage.a, point.gain.re, devices[d].weight.re, device.covariance.a),
                               -power[d].im * slope(point.by_voltage.d, point.gain.im, devices[d].weight.im, device.covariance.d)};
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
            for (int32_t j = 0; j < a.rank; ++j) side[j + 1].lambda = side[j + 1].lambda + by_centre * factors_of(d)[j];
            for (int32_t q = from.end; q < to.end; ++q, ++slot) {
                const End& other = m.ends[q];
                system.add_symmetric(*slot, 2, spread_out * transposed(scaled(branches[other.branch].by_power(), -other.sign)));
                if (other.branch != end.branch) continue;
                const Square<L> in_matrix = multiplying_by(spread<L>(c.branches[end.branch].nominal));
                system.add_to_jacobian(*slot, scaled(point.by_voltage + scaled(in_matrix, -1.0), end.sign * other.sign));
            }
        }
    }

    // The network's own equations are linear and hold at every point, so only what the devices draw is
    // out of balance. Y is never multiplied by V, which a switch would turn into round-off.
    void assemble() {
        system.reset();
        reset_gram();
        for (int32_t k = 0; k < c.term_count && a.state; ++k) {
            system.add_to_jacobian(c.terms[k].index, multiplying_by(scaled(c.terms[k].value, weights[c.terms[k].weight])));
        }
        for (int32_t k = 0; k < m.lever_count; ++k) system.add_to_jacobian(m.levers[k].slot, {levers[k].re, L{}, levers[k].im, L{}});
        for (int32_t k = 0; k < m.free_count; ++k) {
            system.add_symmetric(m.free_slot[k], 2, scaled(free_covariance(k), -1.0));
            system.side(m.nodes + k)[0].lambda = a.free_mean[k] - x[m.nodes + k];
        }
        for (int32_t d = 0; d < c.device_count; ++d) stamp(d);
        for (int32_t k = 0; k < m.reading_count; ++k) {
            const Reading& r = m.readings[k];
            const L value = values[r.channel];
            if (all(value != value)) continue;
            const Linearised<L> h = linearise(r, x, value);
            const L weight = value == value ? 1.0 / variance_of(a.noise[r.channel], value, h.value) : L{};
            for (int i = 0; i < 2; ++i) {
                const Cx<L> weighted = scaled(h.gradient[i], weight);
                Pair<L>& side = system.side(i ? r.b : r.a)[0];
                side.x = side.x + scaled(weighted, value == value ? value - h.value : L{});
                for (int j = 0; j < 2; ++j) system.add_symmetric(r.slots[i][j], 0, outer(weighted, h.gradient[j]));
            }
        }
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
        system.factor(gram);
        find_latent();
        misfit = L{};
        for (int32_t j = 0; j < a.rank; ++j) misfit += z[j] * z[j];
        for (int32_t k = 0; k < c.pattern.size && a.rank; ++k) {
            Pair<L>* side = system.side(k);
            Pair<L> sum = side[0];
            for (int32_t j = 0; j < a.rank; ++j) sum = {sum.x - scaled(side[j + 1].x, z[j]), sum.lambda - scaled(side[j + 1].lambda, z[j])};
            side[0] = sum;
        }
        system.substitute(0, 1);
        for (int32_t d = 0; d < c.device_count; ++d) devices[d].next = set_point(d, from_network(d, 0));
        for (int32_t k = 0; k < m.free_count; ++k) misfit += dot(solution(m.nodes + k).lambda, free_covariance(k) * solution(m.nodes + k).lambda);
        L step{}, sum = misfit;
        for (int32_t k = 0; k < c.branch_count; ++k) {
            const L moved = norm(change_across(k)) * (c.branches[k].inverse_base * c.branches[k].inverse_base);
            step = larger(step, moved), sum += moved;
        }
        return step + sum * 0.0;  // larger() drops a NaN
    }

    // The score is the residual in sigmas of a prediction from the other readings, had they all arrived.
    PYDSSE_INLINE void report_reading(int32_t channel, L value, L variance, L expected) {
        const L residual = value == value ? value - expected : L{}, weight = value == value ? 1.0 / variance : L{};
        misfit += residual * residual * weight;
        t.put(a.score + channel * a.batch, value == value ? residual * weight * root(variance + a.noise[channel].typical) : L{});
        if (!a.variance) return;
        t.put(a.expected + channel * a.batch, expected);
        t.put(a.sigma + channel * a.batch, root(variance));
    }

    // The covariance between two unknowns, once report_variances() has prepared the system.
    PYDSSE_INLINE Square<L> covariance(int32_t slot, int32_t first, int32_t second) const {
        Square<L> sum = system.symmetric(slot, 0);
        for (int32_t j = 1; j < columns; ++j) sum = sum + outer(system.side(first)[j].x, system.side(second)[j].x);
        return sum;
    }

    PYDSSE_INLINE void report_variance(int32_t channel, L variance) {
        t.put(a.variance + channel * a.batch, variance);
        const L value = values[channel], sigma = t.get(a.sigma + channel * a.batch), share = variance / (sigma * sigma);
        leverage += value == value ? (share < 1.0 ? share : L{} + 1.0) : L{};
    }

    void report_device_variance(int32_t d) {
        const DeviceTables &from = m.devices[d], &to = m.devices[d + 1];
        const Conditioned<L> device = conditioned(d);
        Square<L> through_network{};
        const int32_t* slot = m.end_slots + from.slot;
        for (int32_t p = from.end; p < to.end; ++p) {
            for (int32_t q = from.end; q < to.end; ++q, ++slot) {
                const Square<L> left = transposed(branches[m.ends[p].branch].by_power()), right = branches[m.ends[q].branch].by_power();
                through_network = through_network + scaled(left * system.symmetric(*slot, 2) * right, m.ends[p].sign * m.ends[q].sign);
            }
        }
        const Square<L> own = device.covariance + device.covariance * through_network * device.covariance;
        Cx<L> variance{own.a, own.d};
        for (int32_t j = 0; j < a.rank; ++j) by_latent[j] = device.kept * factors_of(d)[j] + device.covariance * from_network(d, j + 1);
        whiten(gram, columns, by_latent);
        for (int32_t j = 0; j < a.rank; ++j) variance = variance + Cx<L>{by_latent[j].re * by_latent[j].re, by_latent[j].im * by_latent[j].im};
        for (int32_t k = from.reading; k < to.reading; ++k) {
            const DeviceReading& r = m.device_readings[k];
            const L slope = sensitivity(r);
            report_variance(r.channel, slope * slope * part_of(variance, r.part));
        }
        power[d] = variance;
        if (!a.strain) return;
        Square<L> s = device.precision + scaled(transposed(device.kept) * through_network * device.kept, -1.0);
        for (int32_t j = 0; j < a.rank; ++j) by_latent[j] = transposed(device.kept) * from_network(d, j + 1) - device.precision * factors_of(d)[j];
        whiten(gram, columns, by_latent);
        for (int32_t j = 0; j < a.rank; ++j) s = s + scaled(outer(by_latent[j], by_latent[j]), -1.0);
        const L parts[] = {devices[d].force.re, devices[d].force.im, s.a, s.b, s.d};
        for (int k = 0; k < 5; ++k) t.put(a.strain + (int64_t{k} * c.device_count + d) * a.batch, parts[k]);
    }

    void report_variances(L moved) {
        system.substitute(1, columns);
        system.invert(arrays.spare_blocks);
        for (int32_t d = 0; d < c.device_count; ++d) report_device_variance(d);
        t.store(a.power_variance, power, c.device_count);
        for (int32_t k = 0; k < c.pattern.size && a.rank; ++k) {
            for (int32_t j = 0; j < a.rank; ++j) by_latent[j] = system.side(k)[j + 1].x;
            whiten(gram, columns, by_latent);
            for (int32_t j = 0; j < a.rank; ++j) system.side(k)[j + 1].x = by_latent[j];
        }
        for (int32_t k = 0; k < m.reading_count; ++k) {
            const Reading& r = m.readings[k];
            const Linearised<L> h = linearise(r, x, L{});
            L variance{};
            for (int i = 0; i < 4; ++i) {
                variance += dot(h.gradient[i / 2], covariance(r.slots[i / 2][i % 2], i / 2 ? r.b : r.a, i % 2 ? r.b : r.a) * h.gradient[i % 2]);
            }
            report_variance(r.channel, variance);
        }
        t.put(a.surprise, (moved + 4.0) / (leverage + 4.0));  // drawn towards 1 where there are few readings
        Cx<L>* free_variance = arrays.free_variance;
        for (int32_t k = 0; k < m.free_count; ++k) {
            const Square<L> s = covariance(m.free_slot[k], m.nodes + k, m.nodes + k);
            free_variance[k] = {s.a, s.d};
        }
        t.store(a.free_variance, free_variance, m.free_count);

        for (int32_t k = 0; k < c.pattern.size; ++k) {
            const int32_t node = c.pattern.node[k];
            if (node >= m.nodes) continue;
            const Square<L> s = covariance(k, node, node);
            const L reciprocal = inverse_root(norm(x[node]) + 1e-18);
            const Cx<L> along = scaled(x[node], reciprocal), around{-along.im, along.re};
            arrays.v_sigma[node] = root(dot(along, s * along));
            arrays.vang_sigma[node] = 57.29577951308232 * reciprocal * root(dot(around, s * around));
        }
        t.store(a.v_sigma, arrays.v_sigma, m.nodes);
        t.store(a.vang_sigma, arrays.vang_sigma, m.nodes);
    }

    void report() {
        const L moved = misfit;
        for (int32_t k = 0; k < m.reading_count; ++k) {
            const Reading& r = m.readings[k];
            const L value = values[r.channel];
            const Linearised<L> h = linearise(r, x, value);
            const L expected = h.value + dot(h.gradient[0], solution(r.a).x) + dot(h.gradient[1], solution(r.b).x);
            report_reading(r.channel, value, variance_of(a.noise[r.channel], value, h.value), expected);
        }
        for (int32_t d = 0; d < c.device_count; ++d) {
            for (int32_t k = m.devices[d].reading; k < m.devices[d + 1].reading; ++k) {
                const DeviceReading& r = m.device_readings[k];
                const L value = values[r.channel], slope = sensitivity(r);
                const L variance = variance_of(a.noise[r.channel], value, slope * part_of(power[d], r.part));
                report_reading(r.channel, value, variance, slope * part_of(devices[d].next, r.part));
            }
            power[d] = devices[d].next;
        }
        t.put(a.misfit, misfit);
        if (a.variance) t.store(a.latent, z, a.rank), t.store(a.power, power, c.device_count);
        for (int32_t d = 0; d < c.device_count; ++d) {
            power[d] = Cx<L>{};
            for (int32_t k = m.devices[d].branch; k < m.devices[d + 1].branch; ++k) {
                power[d] = power[d] + scaled((branches[k].v + change_across(k)) * conj(next_current(k)), 1e-3);
            }
        }
        t.store(a.drawn, power, c.device_count);
        if (a.variance) report_variances(moved);
        for (int32_t k = 0; k < m.nodes + m.free_count; ++k) x[k] = x[k] + solution(k).x;
        t.store(a.voltage, x, m.nodes);
        if (a.variance) t.store(a.free, x + m.nodes, m.free_count);
    }

    const Tile& t;
    const Arrays& arrays;
    const EstimateArgs a;
    const Circuit c;
    const Metering m;
    const int32_t columns;  // the step itself, then its derivative by each shared factor
    const Saddle<L> system{c.pattern, columns, c.matrix, arrays.blocks, arrays.written, arrays.sides};
    L *values = arrays.values, *weights = arrays.controls.weights, *slack = arrays.slack, *free_slack = arrays.free_slack;
    L *gram = arrays.gram, *z = arrays.z;
    Cx<L> *shift = arrays.shift, *x = arrays.x, *power = arrays.power, *levers = arrays.levers, *by_latent = arrays.by_latent;
    DevicePoint<L>* devices = arrays.devices;
    BranchPoint<L>* branches = arrays.branches;
    L misfit{}, leverage{};
};

template <class Tile, class Arrays>
void run(const Tile& tile, const EstimateArgs& a, const Arrays& arrays) {
    Estimation<Tile, Arrays>(tile, a, arrays).run();
}

}  // namespace pydsse::PYDSSE_VARIANT
