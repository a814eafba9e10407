// Chooses the instruction set, and shares a batch among threads.
#include "../launch.h"

#include <algorithm>
#include <atomic>

#include "../kernels/all.h"

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif

#ifdef PYDSSE_HAS_AVX512
#define PYDSSE_AVX512(X) X(avx512, __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
#else
#define PYDSSE_AVX512(X)
#endif
#ifdef PYDSSE_HAS_AVX2
#define PYDSSE_AVX2(X) X(avx2, __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
#else
#define PYDSSE_AVX2(X)
#endif
#ifdef PYDSSE_HAS_BASELINE
#define PYDSSE_BASELINE(X) X(baseline, true)
#else
#define PYDSSE_BASELINE(X)
#endif
#define PYDSSE_VARIANTS(X) PYDSSE_AVX512(X) PYDSSE_AVX2(X) PYDSSE_BASELINE(X) X(scalar, true)

namespace pydsse {

#define PYDSSE_DECLARE(name, supported)                          \
    namespace name {                                             \
    template <class Args>                                        \
    void run_range(const Args&, int64_t, int64_t, int, void*);   \
    }
PYDSSE_VARIANTS(PYDSSE_DECLARE)

namespace cpu {
namespace {

struct Variant {
    const char* name;
    bool supported;
};

const std::vector<Variant>& variants() {
#define PYDSSE_DESCRIBE(name, supported) {#name, supported},
    static const std::vector<Variant> all{PYDSSE_VARIANTS(PYDSSE_DESCRIBE)};
    return all;
}

std::atomic<size_t>& chosen() {
    const auto supported = [](const Variant& v) { return v.supported; };
    static std::atomic<size_t> index(std::find_if(variants().begin(), variants().end(), supported) - variants().begin());
    return index;
}

struct alignas(64) WidestLane {
    char bytes[64];
};

// Kept between calls: fresh pages would cost more than a small kernel.
WidestLane* workspace(size_t lanes) {
    thread_local std::vector<WidestLane> memory;
    if (memory.size() < lanes) {
        memory = std::vector<WidestLane>();
        memory.reserve(lanes);
        prefer_huge_pages(memory.data(), lanes * sizeof(WidestLane));
        memory.resize(lanes);
    }
    return memory.data();
}

}  // namespace

std::vector<std::string> instruction_sets() {
    std::vector<std::string> names;
    for (const Variant& v : variants()) {
        if (v.supported) names.emplace_back(v.name);
    }
    return names;
}

std::string instruction_set() { return variants()[chosen()].name; }

void use_instruction_set(const std::string& name) {
    for (size_t k = 0; k < variants().size(); ++k) {
        if (variants()[k].supported && name == variants()[k].name) return chosen().store(k);
    }
    throw std::invalid_argument("this machine does not run the instruction set " + name);
}

int default_threads() {
#ifdef _OPENMP
    return omp_get_max_threads();
#else
    return 1;
#endif
}

// Faulting a large fresh output in 4 kB pages takes longer than computing it.
void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
    constexpr uintptr_t page = 4096, worthwhile = 4 << 20;
    if (!memory || bytes < worthwhile) return;
    const uintptr_t skip = -reinterpret_cast<uintptr_t>(memory) % page;
    madvise(static_cast<char*>(memory) + skip, (bytes - skip) / page * page, MADV_HUGEPAGE);
#endif
}

template <class Args>
void launch(const Args& args, int threads) {
    if (threads > 1) spin_only_on_free_cores();
#define PYDSSE_POINT(name, supported) &name::run_range<Args>,
    static constexpr void (*runners[])(const Args&, int64_t, int64_t, int, void*) = {PYDSSE_VARIANTS(PYDSSE_POINT)};
    const auto runner = runners[chosen()];
    const int64_t lanes = host::scratch_lanes(args);

    // Shares are whole tiles of the widest variant, so no result depends on the number of threads.
    constexpr int64_t tile = sizeof(WidestLane) / sizeof(typename Args::Real);
    const int64_t tiles = (args.batch + tile - 1) / tile;
    int64_t shares = 1;
#ifdef _OPENMP
    constexpr int64_t lanes_worth_a_thread = Args::splits_rows ? 2048 : 256;
    shares = std::clamp<int64_t>(tiles * lanes / lanes_worth_a_thread, 1, std::clamp<int64_t>(threads, 1, tiles));
#endif
    WidestLane* memory = workspace(size_t(shares * lanes));
    const auto run_share = [&](int share) {
        const int64_t first = tiles * share / shares * tile, last = tiles * (share + 1) / shares * tile;
        runner(args, first, std::min(last, args.batch), share, memory + share * lanes);
    };
    if (shares == 1) return run_share(0);
#ifdef _OPENMP
    // The whole team is kept, even for fewer shares: resizing torch's pool is slow.
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int share = 0; share < int(shares); ++share) run_share(share);
#endif
}

#define PYDSSE_INSTANTIATE(Args) template void launch(const Args&, int);
PYDSSE_KERNELS(PYDSSE_INSTANTIATE)

}  // namespace cpu
}  // namespace pydsse
