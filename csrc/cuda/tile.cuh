// A tile on a GPU: one block, with `workers` threads for each of `lanes` snapshots.
// Arrays are laid out [index][snapshot], so the threads of a warp touch neighbouring words, and
// load() and store() walk the caller's (batch, width) layout in order.
#pragma once

#include "../kernels/scratch.h"

namespace pydsse::PYDSSE_VARIANT {

constexpr int max_block = 256;

template <class E>
struct Column {
    E* data;
    int pitch;
    PYDSSE_INLINE E& operator[](int32_t index) const { return data[int64_t{index} * pitch]; }
};

// An odd pitch keeps the transposing copies off a single bank of shared memory.
PYDSSE_INLINE int pitch_for(int lanes) { return lanes + 1; }

// Hands out memory that scratch_lanes() has sized.
template <class T>
struct Arena {
    using Lane = T;
    template <class E>
    using Array = Column<E>;

    T* unused;
    int lane, pitch;

    template <class E>
    PYDSSE_INLINE Column<E> array(int64_t size) {
        const Column<E> taken{reinterpret_cast<E*>(unused) + lane, pitch};
        unused += lanes_for<E, T>(size) * pitch;
        return taken;
    }
};

template <class T>
struct Tile {
    using Lane = T;

    int64_t first;
    int count;  // spare lanes repeat the last snapshot and are not stored
    int lanes, lane;
    int32_t worker, workers;

    struct ReadAhead {  // other warps hide the latency
        __device__ void step() const {}
    };
    __device__ ReadAhead read_ahead(const Cx<T>*, const Cx<T>*, const Rows&) const { return {}; }

    __device__ void sync() const { __syncthreads(); }

    __device__ T sum_over_workers(T value) const {
        __shared__ T parts[max_block];
        sync();
        parts[threadIdx.x] = value;
        sync();
        T total = 0;
        for (int k = 0; k < workers; ++k) total += parts[k * lanes + lane];
        return total;
    }

    template <class E>
    __device__ void load(Column<E> to, const E* from, int32_t width) const {
        for (uint32_t e = threadIdx.x; e < uint32_t(lanes) * width; e += blockDim.x) {
            const int s = e / width, k = e % width;
            (&to[k])[s - lane] = from[(first + min(s, count - 1)) * width + k];
        }
        sync();
    }

    // Calls use(column, value) for this worker's columns. It overwrites `staging`.
    template <class E, class Use>
    __device__ void visit(const E* from, int32_t width, Column<E> staging, Use use) const {
        sync();
        load(staging, from, width);
        for (int32_t k = worker; k < width; k += workers) use(k, staging[k]);
    }

    template <class E>
    __device__ void store(E* to, Column<E> from, int32_t width) const {
        sync();
        for (uint32_t e = threadIdx.x; e < uint32_t(count) * width; e += blockDim.x) {
            const int s = e / width, k = e % width;
            to[first * width + e] = (&from[k])[s - lane];
        }
        sync();
    }

    __device__ T get(const T* from) const { return from[first + min(lane, count - 1)]; }

    __device__ void put(T* to, T value) const {
        if (worker == 0 && lane < count) to[first + lane] = value;
    }

    __device__ void accumulate(Cx<T>* sums, int32_t, int32_t index, Cx<T> value) const {
        if (lane >= count) return;
        atomicAdd(&sums[index].re, value.re);
        atomicAdd(&sums[index].im, value.im);
    }
};

// A block takes every gridDim-th tile. `memory` holds its arrays, in shared or global memory.
template <class Args>
__device__ void run_tiles(const Args& args, int lanes, typename Args::Real* memory) {
    using T = typename Args::Real;
    for (int64_t first = int64_t{blockIdx.x} * lanes; first < args.batch; first += int64_t{gridDim.x} * lanes) {
        const int count = int(args.batch - first < lanes ? args.batch - first : lanes);
        const int thread = threadIdx.x, threads = blockDim.x;
        const Tile<T> tile{first, count, lanes, thread % lanes, thread / lanes, threads / lanes};
        Arena<T> arena{memory, tile.lane, pitch_for(lanes)};
        run(tile, args, Scratch<Arena<T>, Args>{arena, args});
        tile.sync();
    }
}

}  // namespace pydsse::PYDSSE_VARIANT
