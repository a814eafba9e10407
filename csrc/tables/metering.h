// The estimator's tables for one circuit and one set of channels.
#pragma once

#include <algorithm>

#include "../kernels/estimate_args.h"
#include "circuit.h"

namespace pydsse {

struct MeteringInput {
    int32_t nodes, free_count, channel_count;
    std::vector<Reading> readings;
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
        for (Reading& r : in_.readings) {
            for (int i = 0; i < 4; ++i) r.slots[i / 2][i % 2] = slot(i / 2 ? r.b : r.a, i % 2 ? r.b : r.a);
        }
        for (size_t k = 0; k < network.terms.size(); ++k) {
            const Coupling& term = network.terms[k];
            const int32_t weight = checked_index(network.term_weight[k], circuit.controls.weight_count, "weight");
            const int32_t variable = in_.variable_of_control.at(circuit.controls.weights[weight].control);
            if (variable >= 0) levers_.push_back({checked_index(term.column, e.size, "node"), weight, slot(checked_index(term.row, e.size, "node"), variable), term.value});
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
        return {in_.nodes, in_.free_count, in_.channel_count, int32_t(in_.readings.size()), int32_t(levers_.size()), max_degree_,
                free_slot_.data(), devices_.data(), in_.device_readings.data(), ends_.data(), end_slots_.data(),
                in_.readings.data(), levers_.data()};
    }

    const Circuit circuit;

  private:
    MeteringInput in_;
    int32_t max_degree_ = 0;
    std::vector<int32_t> free_slot_, end_slots_;
    std::vector<DeviceTables> devices_;
    std::vector<End> ends_;
    std::vector<Lever> levers_;
};

}  // namespace pydsse
