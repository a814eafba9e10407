// Constant tables that kernels read, and the checks that keep their indices in bounds.
#pragma once

#include <map>
#include <mutex>

#include "../kernels/args.h"
#include "../launch.h"

namespace pydsse {

// Keeps every index that a kernel forms, such as lanes * width, within 32 bits.
constexpr int64_t max_dimension = 1 << 24, max_entries = 1 << 28;

// A vector on the host, copied to each GPU on first use there.
template <class E>
class Table {
  public:
    std::vector<E> host;

    int32_t size() const { return int32_t(host.size()); }

    const E* on([[maybe_unused]] int device) const {
#ifdef PYDSSE_CUDA
        if (device >= 0 && !host.empty()) {
            const std::lock_guard<std::mutex> lock(mutex_);
            auto& copy = copies_[device];
            if (!copy) copy = cuda::upload(host.data(), host.size() * sizeof(E), device);
            return static_cast<const E*>(copy.get());
        }
#endif
        return host.data();
    }

  private:
    mutable std::mutex mutex_;
    mutable std::map<int, std::shared_ptr<void>> copies_;
};

inline int32_t checked_index(int64_t index, int64_t limit, const char* what) {
    if (index >= 0 && index < limit) return int32_t(index);
    throw std::invalid_argument(std::string(what) + " " + std::to_string(index) + " is outside 0 to " +
                                std::to_string(limit - 1));
}

// A sparse matrix as its entries, with the terms that control states add to it.
struct SparseInput {
    int32_t rows, columns, control_count;
    std::vector<Coupling> entries;
    std::vector<Coupling> terms;
    std::vector<int32_t> term_weight;
    std::vector<Weight> weights;
};

}  // namespace pydsse
