// The pattern of a sparse matrix and of its conjugate transpose, in bands of rows.
#pragma once

#include <set>

#include "table.h"

namespace pydsse {

class Matrix {
  public:
    explicit Matrix(const SparseInput& in)
        : value_count(int32_t(in.entries.size())),
          control_count_(in.control_count),
          exact_{{in, false, 1.0}, {in, true, 1.0}},
          padded_{{in, false, max_padding}, {in, true, max_padding}} {
        weights_.host = in.weights;
    }

    // Padded bands are taller, and so faster in vector lanes. They read a zero at values[value_count].
    Rows rows(bool adjoint, bool padded, int device) const { return (padded ? padded_ : exact_)[adjoint].on(device); }
    Controls controls(int device) const { return {control_count_, weights_.size(), weights_.on(device)}; }

    const int32_t value_count;

  private:
    static constexpr double max_padding = 1.4;

    using Row = std::multimap<int32_t, int32_t>;  // column -> index of the entry or the term

    struct ByRow {
        int32_t rows, columns;
        bool adjoint;
        Table<Band> bands;
        Table<int32_t> entries, term_start;
        Table<Term> terms;

        ByRow(const SparseInput& in, bool transposed, double padding)
            : rows(transposed ? in.columns : in.rows), columns(transposed ? in.rows : in.columns), adjoint(transposed) {
            const std::vector<Row> fixed = group(in.entries);
            for (int32_t row = 0; row < rows; row += bands.host.back().height) {
                add_band(fixed, row, padding, int32_t(in.entries.size()));
            }
            term_start.host.push_back(0);
            for (const Row& row : group(in.terms)) {
                for (const auto& [column, k] : row) terms.host.push_back({column, in.term_weight[k], in.terms[k].value});
                term_start.host.push_back(terms.size());
            }
        }

        std::vector<Row> group(const std::vector<Coupling>& items) const {
            std::vector<Row> grouped(rows);
            for (size_t k = 0; k < items.size(); ++k) {
                const Coupling& item = items[k];
                grouped[adjoint ? item.column : item.row].emplace(adjoint ? item.row : item.column, int32_t(k));
            }
            return grouped;
        }

        void add_band(const std::vector<Row>& fixed, int32_t first, double padding, int32_t zero) {
            std::set<int32_t> shared;
            int32_t height = 0;
            for (size_t stored = 0; height < max_band_height && first + height < rows; ++height) {
                std::set<int32_t> wider = shared;
                for (const auto& entry : fixed[first + height]) {
                    if (fixed[first + height].count(entry.first) > 1) throw std::invalid_argument("an entry is repeated");
                    wider.insert(entry.first), ++stored;
                }
                if (double(wider.size() * (height + 1)) > padding * double(stored)) break;
                shared.swap(wider);
            }
            bands.host.push_back({first, height, int32_t(shared.size()), entries.size()});
            for (const int32_t column : shared) {
                entries.host.push_back(column);
                for (int32_t row = first; row < first + height; ++row) {
                    const auto found = fixed[row].find(column);
                    entries.host.push_back(found == fixed[row].end() ? zero : found->second);
                }
            }
        }

        Rows on(int d) const {
            return {rows, columns, bands.size(), bands.on(d), entries.on(d), term_start.on(d), terms.on(d), adjoint ? -1.0 : 1.0};
        }
    };

    int32_t control_count_;
    ByRow exact_[2], padded_[2];
    Table<Weight> weights_;
};

}  // namespace pydsse
