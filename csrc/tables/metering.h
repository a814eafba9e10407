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
    std::vector<int32_t> first_summand;
    std::vector<Summand> summands;
    std::vector<DeviceReading> device_readings;  // in the order of their branches' devices
    std::vector<int32_t> variable_of_control;     // -1 where the state is never in doubt
};

class MeteringTables {
  public:
    MeteringTables(const CircuitTables& tables, const SparseInput& network, MeteringInput input)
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
        for (size_t k = 0; k + 1 < in_.first_summand.size(); ++k) {
            for (int32_t i = in_.first_summand[k]; i < in_.first_summand[k + 1]; ++i) {
                for (int32_t j = in_.first_summand[k]; j <= i; ++j) {
                    summand_slots_.push_back(slot(in_.summands[i].unknown, in_.summands[j].unknown));
                }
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
                int32_t(in_.first_summand.size() - 1), int32_t(control_terms_.size()), max_degree_, free_slot_.data(),
                devices_.data(), in_.device_readings.data(), ends_.data(), end_slots_.data(), in_.readings.data(), in_.probes.data(),
                in_.first_summand.data(), in_.summands.data(), summand_slots_.data(), in_.unknowns.data(), slots_.data(),
                control_terms_.data(), on_trunk_.data()};
    }

    const Circuit circuit;

  private:
    MeteringInput in_;
    int32_t max_degree_ = 0;
    std::vector<int32_t> free_slot_, end_slots_, slots_, summand_slots_;
    std::vector<DeviceTables> devices_;
    std::vector<End> ends_;
    std::vector<uint8_t> on_trunk_;
    std::vector<ControlTerm> control_terms_;
};

}  // namespace pydsse
