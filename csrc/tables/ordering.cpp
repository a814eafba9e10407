#include "ordering.h"

#include <algorithm>
#include <set>
#include <tuple>

namespace pydsse {

Ordering::Ordering(const std::vector<int32_t>& bus, const std::vector<bool>& injects,
                   const std::vector<Coupling>& entries, int32_t root)
    : pivot_(bus.size()) {
    order_by_bus(bus, injects, entries, root);
    find_fill(entries);
    const auto& neighbour = neighbour_.host;
    for (int32_t k = 0; k < node_.size(); ++k) {
        for (int32_t p = start_.host[k]; p < start_.host[k + 1]; ++p) {
            for (int32_t q = start_.host[k]; q < start_.host[k + 1]; ++q) {
                target_.host.push_back(slot(neighbour[p], neighbour[q]));
            }
        }
        checked_index(int64_t(target_.host.size()), max_entries, "the number of factor updates");
    }
}

// Minimum degree on the graph of buses. Buses without injections go first while they are stubs or
// links of a chain: that is a Kron reduction, which leaves the iteration a smaller system.
void Ordering::order_by_bus(const std::vector<int32_t>& bus, const std::vector<bool>& injects,
                            const std::vector<Coupling>& entries, int32_t root) {
    const int32_t size = int32_t(bus.size());
    std::vector<std::vector<int32_t>> members(size);
    std::vector<std::set<int32_t>> adjacent(size);
    std::vector<bool> active(size);
    for (int32_t node = 0; node < size; ++node) {
        members[bus[node]].push_back(node);
        if (injects[node]) active[bus[node]] = true;
    }
    for (const Coupling& entry : entries) {
        const int32_t a = bus[entry.row], b = bus[entry.column];
        if (a != b) adjacent[a].insert(b), adjacent[b].insert(a);
    }

    const auto rank = [&](int32_t b) {
        const bool waits = root < 0 ? active[b] || adjacent[b].size() > 2 : b == root;
        return std::tuple(waits, adjacent[b].size(), root < 0 ? b : size - b, b);
    };
    std::set<decltype(rank(0))> queue;
    for (int32_t b = 0; b < size; ++b) {
        if (!members[b].empty()) queue.insert(rank(b));
    }
    bool reducing = true;
    while (!queue.empty()) {
        const int32_t b = std::get<3>(*queue.begin());
        queue.erase(queue.begin());
        for (const int32_t node : members[b]) {
            pivot_[node] = node_.size();
            node_.host.push_back(node);
        }
        reducing = reducing && root < 0 && !active[b];
        if (reducing) first_active_ = node_.size();
        for (const int32_t other : adjacent[b]) {
            queue.erase(rank(other));
            adjacent[other].insert(adjacent[b].begin(), adjacent[b].end());
            adjacent[other].erase(other), adjacent[other].erase(b);
            queue.insert(rank(other));
        }
    }
}

// Eliminating a pivot joins its later neighbours to the first of them.
void Ordering::find_fill(const std::vector<Coupling>& entries) {
    std::vector<std::set<int32_t>> later(pivot_.size());
    for (const Coupling& entry : entries) {
        const auto [a, b] = std::minmax(pivot_[entry.row], pivot_[entry.column]);
        if (a != b) later[a].insert(b);
    }
    start_.host.push_back(0);
    for (const auto& joined : later) {
        if (!joined.empty()) later[*joined.begin()].insert(std::next(joined.begin()), joined.end());
        for (const int32_t k : joined) neighbour_.host.push_back(node_.host[k]);
        start_.host.push_back(neighbour_.size());
    }
}

int32_t Ordering::slot(int32_t row, int32_t column) const {
    const auto [first, second] = std::minmax(pivot_[row], pivot_[column]);
    if (first == second) return first;
    const auto all = neighbour_.host.begin();
    const auto found = std::lower_bound(all + start_.host[first], all + start_.host[first + 1], second,
                                        [&](int32_t node, int32_t k) { return pivot_[node] < k; });
    if (found == all + start_.host[first + 1] || pivot_[*found] != second) {
        throw std::invalid_argument("an entry lies outside the matrix's pattern");
    }
    const bool upper = pivot_[row] < pivot_[column];
    return node_.size() + (upper ? neighbour_.size() : 0) + int32_t(found - all);
}

Elimination Ordering::on(int d) const {
    return {node_.size(), neighbour_.size(), first_active_, node_.on(d), start_.on(d), neighbour_.on(d), target_.on(d)};
}

}  // namespace pydsse
