// Every kernel for one instruction set. CMake compiles this file once for each.
#if PYDSSE_VECTOR_BYTES
#include "vectors.h"
#endif

#include "../kernels/current.h"
#include "../kernels/estimate.h"
#include "../kernels/power_flow.h"
#include "tile.h"

namespace pydsse::PYDSSE_VARIANT {

template <class Args>
void run_range(const Args& args, int64_t first, int64_t last, int thread, void* memory) {
    using T = typename Args::Real;
#if PYDSSE_VECTOR_BYTES
    using L = decltype(vector_of(T{}));
    constexpr int lanes = Tile<T, L>::lanes;
    for (; last - first > 1; first += lanes) {
        Tile<T, L> tile{args.batch, first, int(last - first < lanes ? last - first : lanes), thread, static_cast<L*>(memory)};
        run(tile, args);
    }
#endif
    for (; first < last; ++first) {  // a lone snapshot is faster without lanes
        Tile<T, T> tile{args.batch, first, 1, thread, static_cast<T*>(memory)};
        run(tile, args);
    }
}

#define PYDSSE_INSTANTIATE(Args) template void run_range(const Args&, int64_t, int64_t, int, void*);
PYDSSE_KERNELS(PYDSSE_INSTANTIATE)

}  // namespace pydsse::PYDSSE_VARIANT
