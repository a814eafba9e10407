// The estimator's tables for one circuit and one set of channels.
#pragma once

#include <algorithm>

#include "../kernels/estimate_args.h"
#include "circuit.h"

namespace pydsse {

struct MeteringInput {
    int32_t nodes, free_count, channel_count;
    std::vector<Reading> readings, probes;
    std::vector<int32_t> unknowns;
    std::vector<DeviceReading> device_readings;  // in the order of their branches' devices
    std::vector<int32_t> variable_of_control;     // -1 where the state is never in doubt
};

class MeteringTables {
  public:
    MeteringTables(const CircuitTables& tables, const SparseInput& network, const SparseInput& moduli, MeteringInput input)
        : circuit(tables.on(-1)), in_(std::move(input)) {
        const Elimination& e = circuit.pattern;
        const auto slot = [&](int32_t a, int32_t b) { return a == e.size || b == e.size ? -1 : tables.slot(a, b); };
        for (int32_t k = 0; k < e.size; ++k) max_degree_ = std::max(max_degree_, e.start[k + 1] - e.start[k]);
        for (int32_t k = in_.nodes; k < in_.nodes + in_.free_count; ++k) free_slot_.push_back(slot(k, k));
        for (std::vector<Reading>* list : {&in_.readings, &in_.probes}) {
            for (Reading& r : *list) {
                r.first_slot = int32_t(slots_.size());
                const int32_t* unknowns = &in_.unknowns[r.first];
                for (int32_t k = 0; k < r.count * r.count; ++k) slots_.push_back(slot(unknowns[k / r.count], unknowns[k % r.count]));
            }
        }
        for (size_t k = 0; k < network.terms.size(); ++k) {
            const Coupling& term = network.terms[k];
            const int32_t weight = checked_index(network.term_weight[k], circuit.controls.weight_count, "weight");
            const int32_t variable = in_.variable_of_control.at(circuit.controls.weights[weight].control);
            if (variable < 0) continue;
            const int32_t row = checked_index(term.row, e.size, "node"), column = checked_index(term.column, e.size, "node");
            control_terms_.push_back({column, weight, slot(row, variable), term.value});
        }
        stamped_term_count_ = int32_t(control_terms_.size());
        for (const std::vector<Summand>& row : summands_of(moduli)) {
            for (size_t i = 0; i < row.size(); ++i) {
                for (size_t j = 0; j <= i; ++j) summand_slots_.push_back(slot(row[i].unknown, row[j].unknown));
            }
            summands_.insert(summands_.end(), row.begin(), row.end());
            first_summand_.push_back(int32_t(summands_.size()));
        }

        on_trunk_.assign(e.size + 1, 0);
        std::fill_n(on_trunk_.begin() + in_.nodes, in_.free_count, 1);
        for (const Reading& probe : in_.probes) on_trunk_[in_.unknowns[probe.first]] = on_trunk_[in_.unknowns[probe.first + 1]] = 1;
        for (int32_t k = 0; k < e.size; ++k) {
            for (int32_t p = e.start[k]; p < e.start[k + 1]; ++p) on_trunk_[e.neighbour[p]] |= on_trunk_[e.node[k]];
        }

        int32_t branch = 0, reading = 0;
        const int32_t reading_count = int32_t(in_.device_readings.size());
        for (int32_t d = 0; d <= circuit.device_count; ++d) {
            const size_t first_end = ends_.size();
            devices_.push_back({branch, reading, int32_t(first_end), int32_t(end_slots_.size())});
            for (; branch < circuit.branch_count && circuit.branches[branch].device == d; ++branch) {
                const Branch& b = circuit.branches[branch];
                if (b.from != e.size) ends_.push_back({b.from, branch, 1.0});
                if (b.to != e.size) ends_.push_back({b.to, branch, -1.0});
            }
            while (reading < reading_count && in_.device_readings[reading].last_branch <= branch) ++reading;
            for (size_t p = first_end; p < ends_.size(); ++p) {
                for (size_t q = first_end; q < ends_.size(); ++q) end_slots_.push_back(slot(ends_[p].node, ends_[q].node));
            }
        }
        if (branch != circuit.branch_count) throw std::invalid_argument("the branches are not in the order of their devices");
    }

    Metering view() const {
        return {in_.nodes, in_.free_count, in_.channel_count, int32_t(in_.readings.size()), int32_t(in_.probes.size()),
                int32_t(first_summand_.size() - 1), max_degree_, int32_t(control_terms_.size()), stamped_term_count_, free_slot_.data(),
                devices_.data(), in_.device_readings.data(), ends_.data(), end_slots_.data(), in_.readings.data(), in_.probes.data(),
                first_summand_.data(), summands_.data(), summand_slots_.data(), in_.unknowns.data(), slots_.data(),
                control_terms_.data(), on_trunk_.data()};
    }

    const Circuit circuit;

  private:
    // Adds the control terms that they need.
    std::vector<std::vector<Summand>> summands_of(const SparseInput& moduli) {
        const int32_t size = circuit.pattern.size;
        const Weight *first = circuit.controls.weights, *last = first + circuit.controls.weight_count;
        std::vector<std::vector<Summand>> rows(moduli.rows);
        for (const Coupling& entry : moduli.entries) rows.at(entry.row).push_back({checked_index(entry.column, size, "unknown"), -1, -1, entry.value});
        for (size_t k = 0; k < moduli.terms.size(); ++k) {
            const Coupling& term = moduli.terms[k];
            const Weight own = moduli.weights.at(moduli.term_weight[k]);
            const auto is_same = [&](const Weight& other) { return other.control == own.control && other.order == own.order; };
            const int32_t weight = checked_index(std::find_if(first, last, is_same) - first, last - first, "weight");
            const int32_t column = checked_index(term.column, size, "unknown"), variable = in_.variable_of_control.at(own.control);
            rows.at(term.row).push_back({column, weight, -1, term.value});
            if (variable < 0) continue;
            rows[term.row].push_back({variable, -1, int32_t(control_terms_.size()), Complex{}});
            control_terms_.push_back({column, weight, -1, term.value});
        }
        return rows;
    }

    MeteringInput in_;
    int32_t max_degree_ = 0, stamped_term_count_ = 0;
    std::vector<int32_t> first_summand_{0};
    std::vector<Summand> summands_;
    std::vector<int32_t> free_slot_, end_slots_, slots_, summand_slots_;
    std::vector<DeviceTables> devices_;
    std::vector<End> ends_;
    std::vector<uint8_t> on_trunk_;
    std::vector<ControlTerm> control_terms_;
};

}  // namespace pydsse
