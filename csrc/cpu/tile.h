// A tile on the CPU: as many snapshots as L has lanes, worked on by one thread.
// load() and store() transpose between the caller's (batch, width) layout and one lane a snapshot.
#pragma once

#include <cstring>

#include "../kernels/scratch.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace pydsse::PYDSSE_VARIANT {

// Hands out memory that scratch_lanes() has sized.
template <class L>
struct Arena {
    using Lane = L;
    template <class E>
    using Array = E*;

    L* unused;

    template <class E>
    PYDSSE_INLINE E* array(int64_t size) {
        E* taken = reinterpret_cast<E*>(unused);
        unused += lanes_for<E, L>(size);
#ifdef __SANITIZE_ADDRESS__
        ASAN_UNPOISON_MEMORY_REGION(taken, size * sizeof(E));
        ASAN_POISON_MEMORY_REGION(taken + size, gap_lanes * sizeof(L));
#endif
        return taken;
    }
};

// Brings two ranges of memory into the cache behind other work, a few lines at each step.
struct ReadAhead {
    uintptr_t first, second;
    int lines;

    PYDSSE_INLINE void step() {
#ifdef __GNUC__
        for (int k = 0; k < lines; ++k, first += 64, second += 64) {
            __builtin_prefetch(reinterpret_cast<const void*>(first), 0, 2);
            __builtin_prefetch(reinterpret_cast<const void*>(second), 0, 2);
        }
#endif
    }
};

template <class T, class L>
struct Tile {
    using Lane = L;
    static constexpr int lanes = sizeof(L) / sizeof(T);
    static constexpr int32_t worker = 0, workers = 1;
    static constexpr uintptr_t cached_bytes = 2 << 20;  // a smaller batch is in the cache already

    int64_t batch, first;
    int count;  // spare lanes repeat the last snapshot and are not stored
    int thread;

    // This tile's part of `now` and the next tile's part of `next`, if it is given, in a step for each band.
    ReadAhead read_ahead(const Cx<T>* now, const Cx<T>* next, const Rows& m) const {
        const uintptr_t row = m.rows * sizeof(Cx<T>), here = reinterpret_cast<uintptr_t>(now) + first * row;
        const bool worthwhile = lanes > 1 && m.rows == m.columns && batch * row > cached_bytes;
        return {here, next ? reinterpret_cast<uintptr_t>(next) + (first + lanes) * row : here,
                worthwhile ? int(lanes * row / 64 / (m.band_count + 1)) + 1 : 0};
    }

    void sync() const {}
    L sum_over_workers(L value) const { return value; }

    // Calls use(k, block, size) with columns k to k + size of the tile's rows, a lane a row.
    template <class Use>
    PYDSSE_INLINE void each_block(const T* from, int32_t width, Use use) const {
        constexpr int size = lanes > 1 ? lanes : 2;
        const T* rows[lanes];
        for (int s = 0; s < lanes; ++s) rows[s] = from + (first + (s < count ? s : count - 1)) * width;
        int32_t k = 0;
        for (; k + size <= width; k += size) {
            L block[size];
            if constexpr (lanes > 1) {
                PYDSSE_UNROLL
                for (int s = 0; s < lanes; ++s) std::memcpy(&block[s], rows[s] + k, sizeof(L));
                transpose(block);
            } else {
                block[0] = rows[0][k], block[1] = rows[0][k + 1];
            }
            use(k, block, size);
        }
        if (k == width) return;
        L rest[size]{};
        for (int32_t j = 0; j < width - k; ++j) {
            for (int s = 0; s < lanes; ++s) reinterpret_cast<T*>(rest + j)[s] = rows[s][k + j];
        }
        use(k, rest, width - k);
    }

    void load(L* to, const T* from, int32_t width) const {
        each_block(from, width, [&](int32_t k, const L* block, int size) {
            PYDSSE_UNROLL
            for (int j = 0; j < size; ++j) to[k + j] = block[j];
        });
    }

    // Calls use(column, value) without keeping the columns. A GPU stages them in the third argument.
    template <class Use>
    PYDSSE_INLINE void visit(const Cx<T>* from, int32_t width, Cx<L>*, Use use) const {
        each_block(reinterpret_cast<const T*>(from), 2 * width, [&](int32_t k, const L* block, int size) {
            PYDSSE_UNROLL
            for (int j = 0; j < size; j += 2) use((k + j) / 2, Cx<L>{block[j], block[j + 1]});
        });
    }

    void store(T* to, const L* from, int32_t width) const {
        to += first * width;
        int32_t k = 0;
        if constexpr (lanes > 1) {
            for (; k + lanes <= width; k += lanes) {
                L block[lanes];
                PYDSSE_UNROLL
                for (int s = 0; s < lanes; ++s) block[s] = from[k + s];
                transpose(block);
                PYDSSE_UNROLL
                for (int s = 0; s < lanes; ++s) {
                    if (s < count) std::memcpy(to + int64_t{s} * width + k, &block[s], sizeof(L));
                }
            }
            for (; k < width; ++k) {
                for (int s = 0; s < count; ++s) to[int64_t{s} * width + k] = from[k][s];
            }
        } else if (width > 0) {
            std::memcpy(to, from + k, sizeof(T) * width);
        }
    }

    void load(Cx<L>* to, const Cx<T>* from, int32_t width) const {
        load(reinterpret_cast<L*>(to), reinterpret_cast<const T*>(from), 2 * width);
    }

    void store(Cx<T>* to, const Cx<L>* from, int32_t width) const {
        store(reinterpret_cast<T*>(to), reinterpret_cast<const L*>(from), 2 * width);
    }

    auto padded(const T* from) const {
        struct {
            T values[lanes];
        } copy;
        for (int s = 0; s < lanes; ++s) copy.values[s] = from[first + (s < count ? s : count - 1)];
        return copy;
    }

    // One number a snapshot.
    PYDSSE_INLINE L get(const T* from) const {
        L value;
        std::memcpy(&value, count == lanes ? from + first : padded(from).values, sizeof(L));
        return value;
    }

    PYDSSE_INLINE void put(T* to, L value) const {
        if (count == lanes) {
            std::memcpy(to + first, &value, sizeof(L));
        } else {
            std::memcpy(to + first, &value, sizeof(T) * count);
        }
    }

    // Adds the snapshots' values to one element of this thread's row of `sums`.
    void accumulate(Cx<T>* sums, int32_t width, int32_t index, Cx<L> value) const {
        Cx<T>& sum = sums[int64_t{thread} * width + index];
        if constexpr (lanes > 1) {
            Cx<T> total{};
            for (int s = 0; s < count; ++s) total.re += value.re[s], total.im += value.im[s];
            sum = sum + total;
        } else {
            sum = sum + value;
        }
    }
};

}  // namespace pydsse::PYDSSE_VARIANT
