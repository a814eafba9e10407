// Chooses the order in which nodes are eliminated, and finds the pattern of the factors.
#pragma once

#include "table.h"

namespace pydsse {

class Ordering {
  public:
    // `bus` groups the nodes, and `injects` marks those where a current enters.
    // With a `root` bus, the order runs strictly from the far ends to it; -1 leaves it free.
    Ordering(const std::vector<int32_t>& bus, const std::vector<bool>& injects, const std::vector<Coupling>& entries,
             int32_t root);

    int32_t slot(int32_t row, int32_t column) const;  // where the factors keep this entry
    Elimination on(int device) const;

  private:
    void order_by_bus(const std::vector<int32_t>& bus, const std::vector<bool>& injects,
                      const std::vector<Coupling>& entries, int32_t root);
    void find_fill(const std::vector<Coupling>& entries);

    int32_t first_active_ = 0;
    std::vector<int32_t> pivot_;  // by node
    Table<int32_t> node_, start_, neighbour_, target_;
};

}  // namespace pydsse
