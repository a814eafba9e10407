// Every kernel for one instruction set. CMake compiles this file once for each.
#if PYDSSE_VECTOR_BYTES
#include "vectors.h"
#endif

#include "../kernels/all.h"
#include "tile.h"

namespace pydsse::PYDSSE_VARIANT {

template <class T, class L, class Args>
PYDSSE_INLINE void run_tile(const Tile<T, L>& tile, const Args& args, void* memory) {
    Arena<L> arena{static_cast<L*>(memory)};
    run(tile, args, Scratch<Arena<L>, Args>{arena, args});
}

template <class Args>
void run_range(const Args& args, int64_t first, int64_t last, int thread, void* memory) {
    using T = typename Args::Real;
#if PYDSSE_VECTOR_BYTES
    using L = decltype(vector_of(T{}));
    constexpr int lanes = Tile<T, L>::lanes;
    for (; last - first > 1; first += lanes) {
        const int count = int(last - first < lanes ? last - first : lanes);
        run_tile(Tile<T, L>{args.batch, first, count, thread}, args, memory);
    }
#endif
    for (; first < last; ++first) {  // a lone snapshot is faster without lanes
        run_tile(Tile<T, T>{args.batch, first, 1, thread}, args, memory);
    }
}

#define PYDSSE_INSTANTIATE(Args) template void run_range(const Args&, int64_t, int64_t, int, void*);
PYDSSE_KERNELS(PYDSSE_INSTANTIATE)

}  // namespace pydsse::PYDSSE_VARIANT
