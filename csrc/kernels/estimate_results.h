// Writes out what the caller wants of a converged Estimation: the point, the readings' fit, and the variances.
#pragma once

#include "estimate.h"

namespace pydsse::PYDSSE_VARIANT {

template <class Tile, class Arrays>
class Results {
    using L = typename Tile::Lane;

  public:
    explicit Results(const Estimation<Tile, Arrays>& estimation) : e(estimation) {}

    void write() {
        write_fit();
        write_point();
        write_information();
        const bool inverts = a.probe_own_variance || a.modulus_variance || a.expected_variance || a.score || a.v_variance ||
                             a.angle_variance || a.power_variance;
        if (!inverts && !a.probe_response) return;
        system.substitute(1, columns, !inverts);
        write_responses();
        if (!inverts) return;
        system.invert(e.arrays.spare_blocks);
        write_device_variances();
        write_source_scores();
        whiten_unknowns();
        write_reading_variances();
        if (a.modulus_variance) write_modulus_variances();
        if (a.v_variance) write_node_variances<false>(a.v_variance);
        if (a.angle_variance) write_node_variances<true>(a.angle_variance);
    }

  private:
    PYDSSE_INLINE void put(double* by_channel, int32_t channel, L value) const {
        if (by_channel) t.put(by_channel + channel * a.batch, value);
    }

    template <class Value>
    PYDSSE_INLINE void store(Complex* to, int32_t width, Value value) const {
        if (!to) return;
        for (int32_t k = 0; k < width; ++k) result[k] = value(k);
        t.store(to, result, width);
    }

    PYDSSE_INLINE Cx<L> unknown(int32_t k) const { return e.x[k] + e.solution(k).x; }

    // `prediction` is the variance that the other readings usually leave, and `limit` is in sigmas of that and the noise.
    PYDSSE_INLINE void add_reading(int32_t channel, L noise, L expected, L prediction, L limit) {
        const L value = e.values[channel];
        const L residual = value == value ? value - expected : L{}, weighted = value == value ? residual / noise : L{};
        misfit += residual * weighted;
        count += value == value ? L{} + 1.0 : L{};
        surprise = larger(surprise, weighted * weighted * (noise + prediction) / (limit * limit));
        if (a.log_determinant) log_determinant += value == value ? logarithm(noise) : L{};
        put(a.expected, channel, expected);
        put(a.noise_variance, channel, noise);
    }

    void write_fit() {
        for (int32_t k = 0; k < m.reading_count; ++k) {
            const Reading& r = m.readings[k];
            if (r.kind == Reading::unused) {
                put(a.expected, r.channel, L{});
                put(a.noise_variance, r.channel, L{} + 1.0);
                continue;
            }
            const int32_t* unknowns = m.unknowns + r.first;
            Cx<L> gradient[Reading::max_unknowns];
            L expected = linearise(r, unknowns, e.x, e.values[r.channel], gradient);
            const L noise = e.noise_of(r.channel, expected);
            for (int32_t i = 0; i < r.count; ++i) expected += dot(gradient[i], e.solution(unknowns[i]).x);
            add_reading(r.channel, noise, expected, L{} + a.meters[r.channel].usual_variance, L{} + a.meters[r.channel].limit);
        }
        for (int32_t d = 0; d < c.device_count; ++d) {
            for (int32_t k = m.devices[d].reading; k < m.devices[d + 1].reading; ++k) {
                const DeviceReading& r = m.device_readings[k];
                const L slope = e.sensitivity(r), noise = e.noise_of(r.channel, slope * e.part_of(e.power[d], r.part));
                Cx<L> mean = e.mean_of(d);
                const L limit = e.values[r.channel] * e.part_of(mean, r.part) < 0.0 ? L{} + a.mirrored_limit : L{} + a.meters[r.channel].limit;
                L prediction = L{} + a.meters[r.channel].usual_variance;
                if (a.own_by_step) prediction *= e.arrays.own[3 * d + 2 * r.part] / (r.part ? a.own[d].ii : a.own[d].rr);
                add_reading(r.channel, noise, slope * e.part_of(e.devices[d].next, r.part), prediction, limit);
            }
            if (a.log_determinant) log_determinant -= logarithm(e.conditioned(d).shrinkage);
        }
        t.put(a.misfit, misfit);
        if (a.count) t.put(a.count, count);
        if (a.surprise) t.put(a.surprise, surprise);
        if (!a.log_determinant) return;
        t.put(a.log_determinant, log_determinant + e.system_log_determinant + latent.log_determinant() - e.prior_log_determinant);
    }

    void write_point() const {
        store(a.voltages, m.nodes, [&](int32_t k) { return unknown(k); });
        store(a.free, m.free_count, [&](int32_t k) { return unknown(m.nodes + k); });
        store(a.power, c.device_count, [&](int32_t d) { return e.devices[d].next; });
        store(a.drawn, c.device_count, [&](int32_t d) {
            Cx<L> sum{};
            for (int32_t k = m.devices[d].branch; k < m.devices[d + 1].branch; ++k) {
                sum = sum + scaled((e.branches[k].v + e.change_across(k)) * conj(e.next_current(k)), 1e-3);
            }
            return sum;
        });
        store(a.probe, m.probe_count, [&](int32_t k) {
            const int32_t* ends = m.unknowns + m.probes[k].first;
            return unknown(ends[0]) - unknown(ends[1]);
        });
        if (a.latent) t.store(a.latent, latent.z, a.rank);
    }

    void write_information() const {
        store(a.own_information, c.device_count, [&](int32_t d) { return e.devices[d].weight; });
        store(a.own_vector, c.device_count, [&](int32_t d) { return e.devices[d].weighted_offset; });
        L* matrix = e.arrays.latent_matrix;
        if (a.information_vector) {
            for (int32_t j = 0; j < a.rank; ++j) matrix[j] = latent.evidence[(j + 1) * columns];
            t.store(a.information_vector, matrix, a.rank);
        }
        if (a.information) {
            for (int32_t j = 0; j < a.rank; ++j) {
                for (int32_t k = 0; k <= j; ++k) matrix[j * a.rank + k] = matrix[k * a.rank + j] = latent.evidence[(j + 1) * columns + k + 1];
            }
            t.store(a.information, matrix, a.rank * a.rank);
        }
    }

    void write_responses() const {
        store(a.probe_response, m.probe_count * a.rank, [&](int32_t k) {
            const int32_t *ends = m.unknowns + m.probes[k / a.rank].first, column = k % a.rank + 1;
            return system.side(ends[1])[column].x - system.side(ends[0])[column].x;
        });
    }

    // The information is what is left of `given` once the free part of z, by which it varies as `by_latent`, is unknown.
    PYDSSE_INLINE void write_score(int32_t index, Cx<L> score, Square<L> given) const {
        latent.whiten(by_latent, a.first_held);
        for (int32_t j = 0; j < a.first_held; ++j) given = given + scaled(outer(by_latent[j], by_latent[j]), -1.0);
        const L parts[] = {score.re, score.im, given.a, given.b, given.d};
        for (int64_t k = 0; k < 5; ++k) t.put(a.score + (k * (c.device_count + m.source_count) + index) * a.batch, parts[k]);
    }

    void write_source_scores() const {
        for (int32_t k = 0; k < m.source_count && a.score; ++k) {
            const Pair<L>* side = system.side(m.nodes + k);
            for (int32_t j = 0; j < a.first_held; ++j) by_latent[j] = side[j + 1].lambda;
            write_score(c.device_count + k, side[0].lambda, scaled(system.symmetric(m.free_slot[k], 2), -1.0));
        }
    }

    void write_device_variances() const {
        if (!a.power_variance && !a.expected_variance && !a.score) return;
        for (int32_t d = 0; d < c.device_count; ++d) {
            const DeviceTables &from = m.devices[d], &to = m.devices[d + 1];
            const Conditioned<L> device = e.conditioned(d);
            const auto factor = [&](int32_t j) { return j < a.device_rank ? e.factors_of(d)[j] : Complex{}; };
            Square<L> through_network{};
            const int32_t* slot = m.end_slots + from.slot;
            for (int32_t p = from.end; p < to.end; ++p) {
                for (int32_t q = from.end; q < to.end; ++q, ++slot) {
                    const Square<L> left = transposed(e.branches[m.ends[p].branch].by_power());
                    const Square<L> right = e.branches[m.ends[q].branch].by_power();
                    through_network = through_network + scaled(left * system.symmetric(*slot, 2) * right, m.ends[p].sign * m.ends[q].sign);
                }
            }
            for (int32_t j = 0; j < a.rank; ++j) by_latent[j] = device.kept * factor(j) + device.covariance * e.from_network(d, j + 1);
            latent.whiten(by_latent, a.rank);
            const Square<L> own = device.covariance + device.covariance * through_network * device.covariance;
            Cx<L> variance{own.a, own.d};
            const auto add_latent = [&](int32_t first, int32_t last) {
                for (int32_t j = first; j < last; ++j) variance = variance + Cx<L>{by_latent[j].re * by_latent[j].re, by_latent[j].im * by_latent[j].im};
            };
            add_latent(0, a.first_held);
            for (int32_t k = from.reading; k < to.reading && a.expected_variance; ++k) {
                const DeviceReading& r = m.device_readings[k];
                const L slope = e.sensitivity(r);
                put(a.expected_variance, r.channel, slope * slope * e.part_of(variance, r.part));
            }
            add_latent(a.first_held, a.rank);
            result[d] = {larger(variance.re, L{}), larger(variance.im, L{})};
            if (!a.score) continue;
            for (int32_t j = 0; j < a.first_held; ++j) {
                by_latent[j] = transposed(device.kept) * e.from_network(d, j + 1) - device.precision * factor(j);
            }
            write_score(d, e.devices[d].score, device.precision + transposed(device.kept) * scaled(through_network, -1.0) * device.kept);
        }
        if (a.power_variance) t.store(a.power_variance, result, c.device_count);
    }

    void whiten_unknowns() const {
        for (int32_t k = 0; k < c.pattern.size && a.rank; ++k) {
            for (int32_t j = 0; j < a.rank; ++j) by_latent[j] = system.side(k)[j + 1].x;
            latent.whiten(by_latent, a.rank);
            for (int32_t j = 0; j < a.rank; ++j) system.side(k)[j + 1].x = by_latent[j];
        }
    }

    // Of a reading's expected value, with the doubt of the first `rank` of z.
    PYDSSE_INLINE L reading_variance(const Reading& r, int32_t rank) const {
        if (r.kind == Reading::unused) return L{};
        const int32_t *unknowns = m.unknowns + r.first, *slot = m.slots + r.first_slot;
        Cx<L> gradient[Reading::max_unknowns];
        linearise(r, unknowns, e.x, L{}, gradient);
        L variance{};
        for (int32_t i = 0; i < r.count; ++i) {
            for (int32_t j = 0; j < r.count; ++j) variance += dot(gradient[i], system.symmetric(*slot++, 0) * gradient[j]);
        }
        for (int32_t j = 1; j <= rank; ++j) {
            L response{};
            for (int32_t i = 0; i < r.count; ++i) response += dot(gradient[i], system.side(unknowns[i])[j].x);
            variance += response * response;
        }
        return larger(variance, L{});
    }

    void write_reading_variances() const {
        for (int32_t k = 0; k < m.reading_count && a.expected_variance; ++k) {
            put(a.expected_variance, m.readings[k].channel, reading_variance(m.readings[k], a.first_held));
        }
        for (int32_t k = 0; k < m.probe_count && a.probe_own_variance; ++k) put(a.probe_own_variance, k, reading_variance(m.probes[k], 0));
    }

    PYDSSE_INLINE Cx<L> factor_of(const Summand& s) const {
        if (s.control_term >= 0) return e.arrays.control_terms[s.control_term];
        if (s.weight < 0) return spread<L>(s.factor);
        return scaled(s.factor, a.state ? e.arrays.controls.weights[s.weight] : L{});
    }

    void write_modulus_variances() const {
        L* variances = reinterpret_cast<L*>(result);
        const int32_t* slot = m.summand_slots;
        for (int32_t k = 0; k < m.modulus_count; ++k) {
            const Summand *first = m.summands + m.first_summand[k], *last = m.summands + m.first_summand[k + 1];
            Cx<L> phasor{};
            for (const Summand* s = first; s < last; ++s) phasor = phasor + factor_of(*s) * unknown(s->unknown);
            const Cx<L> direction = scaled(phasor, inverse_root(norm(phasor) + 1e-18));
            const auto gradient = [&](const Summand* s) { return conj(factor_of(*s)) * direction; };
            L variance{};
            for (int32_t j = 1; j < columns; ++j) by_latent[j].re = L{};
            for (const Summand* s = first; s < last; ++s) {
                const Cx<L> own = gradient(s);
                Cx<L> earlier{};
                for (const Summand* other = first; other < s; ++other) earlier = earlier + system.symmetric(*slot++, 0) * gradient(other);
                variance += dot(own, earlier + earlier + system.symmetric(*slot++, 0) * own);
                for (int32_t j = 1; j < columns; ++j) by_latent[j].re += dot(own, system.side(s->unknown)[j].x);
            }
            variance = larger(variance, L{});
            for (int32_t j = 1; j < columns; ++j) variance += by_latent[j].re * by_latent[j].re;
            variances[k] = variance;
        }
        t.store(a.modulus_variance, variances, m.modulus_count);
    }

    template <bool of_angle>
    void write_node_variances(double* to) const {
        L* variances = reinterpret_cast<L*>(result);
        for (int32_t k = 0; k < c.pattern.size; ++k) {
            const int32_t node = c.pattern.node[k];
            if (node >= m.nodes) continue;
            const Cx<L> v = e.x[node];
            const L square = norm(v) + 1e-18;
            const Cx<L> gradient = of_angle ? scaled(Cx<L>{-v.im, v.re}, 1.0 / square) : scaled(v, inverse_root(square));
            L variance = dot(gradient, system.symmetric(k, 0) * gradient);
            for (int32_t j = 1; j < columns; ++j) {
                const L response = dot(gradient, system.side(node)[j].x);
                variance += response * response;
            }
            variances[node] = larger(variance, L{});
        }
        t.store(to, variances, m.nodes);
    }

    const Estimation<Tile, Arrays>& e;
    const Tile& t = e.t;
    const EstimateArgs& a = e.a;
    const Circuit& c = e.c;
    const Metering& m = e.m;
    const Saddle<L>& system = e.system;
    const Latent<L>& latent = e.latent;
    const int32_t columns = e.columns;
    Cx<L>* const by_latent = e.arrays.by_latent;
    Cx<L>* const result = e.arrays.result;
    L misfit = e.prior_misfit, count{}, surprise{}, log_determinant{};
};

template <class Tile, class Arrays>
void run(const Tile& tile, const EstimateArgs& a, const Arrays& arrays) {
    Estimation<Tile, Arrays> estimation{tile, arrays, a};
    tile.put(a.change, estimation.run());
    Results<Tile, Arrays>(estimation).write();
}

}  // namespace pydsse::PYDSSE_VARIANT
