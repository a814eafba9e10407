// A feeder as the power flow reads it, ordered and factored at its base state.
#pragma once

#include <optional>

#include "../kernels/sparse_lu.h"
#include "ordering.h"

namespace pydsse {

struct CircuitInput {
    SparseInput network;
    std::vector<int32_t> bus, ports;
    int32_t device_count, root;
    std::vector<Law> laws;
    std::vector<Branch> branches;
    std::vector<Complex> start;
    std::vector<Injection> injections;
    std::vector<Coupling> couplings;
};

class CircuitTables {
  public:
    explicit CircuitTables(const CircuitInput& in)
        : device_count_(in.device_count), port_count_(int32_t(in.ports.size())), control_count_(in.network.control_count) {
        const SparseInput& network = in.network;
        const int32_t ground = network.rows;
        weights_.host = network.weights, laws_.host = in.laws, branches_.host = in.branches;
        start_.host = in.start, injections_.host = in.injections, couplings_.host = in.couplings;
        port_.host.assign(ground + 1, port_count_);
        for (int32_t k = 0; k < port_count_; ++k) port_.host[in.ports[k]] = k;

        std::vector<Coupling> entries = network.entries;
        entries.insert(entries.end(), in.couplings.begin(), in.couplings.end());
        std::vector<bool> injects(ground + 1);
        for (const Injection& s : in.injections) injects[s.node] = true;
        for (const Branch& b : in.branches) {
            injects[b.from] = injects[b.to] = true;
            const Complex y = b.nominal, minus{-y.re, -y.im};
            for (const Coupling stamp : {Coupling{b.from, b.from, y}, {b.to, b.to, y}, {b.from, b.to, minus}, {b.to, b.from, minus}}) {
                if (stamp.row != ground && stamp.column != ground) entries.push_back(stamp);
            }
        }
        std::vector<Coupling> pattern = entries;
        pattern.insert(pattern.end(), network.terms.begin(), network.terms.end());
        ordering_.emplace(in.bus, injects, pattern, in.root);

        const Elimination elimination = ordering_->on(-1);
        matrix_.host.resize(host::factor_count(elimination));
        for (const Coupling& entry : entries) {
            Complex& sum = matrix_.host[ordering_->slot(entry.row, entry.column)];
            sum.re += entry.value.re, sum.im += entry.value.im;
        }
        for (size_t k = 0; k < network.terms.size(); ++k) {
            const Coupling& term = network.terms[k];
            terms_.host.push_back({ordering_->slot(term.row, term.column), network.term_weight[k], term.value});
        }
        factors_.host = matrix_.host;
        host::factorise(elimination, factors_.host.data());
    }

    int32_t slot(int32_t row, int32_t column) const { return ordering_->slot(row, column); }

    Circuit on(int d) const {
        return {ordering_->on(d), {control_count_, weights_.size(), weights_.on(d)},
                device_count_, branches_.size(), injections_.size(), couplings_.size(), terms_.size(), port_count_,
                matrix_.on(d), factors_.on(d), terms_.on(d), laws_.on(d), branches_.on(d),
                injections_.on(d), couplings_.on(d), port_.on(d), start_.on(d)};
    }

  private:
    int32_t device_count_, port_count_, control_count_;
    std::optional<Ordering> ordering_;
    Table<Weight> weights_;
    Table<Complex> matrix_, factors_, start_;
    Table<Term> terms_;
    Table<Law> laws_;
    Table<Branch> branches_;
    Table<Injection> injections_;
    Table<Coupling> couplings_;
    Table<int32_t> port_;
};

}  // namespace pydsse
