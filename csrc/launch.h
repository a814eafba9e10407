// Runs a kernel on the CPU or on a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace pydsse {

struct Place {
    int device;        // a CUDA device, or -1 for the CPU
    uintptr_t stream;  // on CUDA
    int threads;       // on the CPU
};

namespace cpu {
std::vector<std::string> instruction_sets();  // those that this machine runs, the fastest first
std::string instruction_set();
void use_instruction_set(const std::string& name);
int default_threads();
void spin_only_on_free_cores();  // from now on, for torch's threads too
void prefer_huge_pages(void* memory, size_t bytes);

template <class Args>
void launch(const Args& args, int threads);
}  // namespace cpu

namespace cuda {
bool works(int device);
std::shared_ptr<void> upload(const void* host, size_t bytes, int device);

template <class Args>
void launch(const Args& args, int device, uintptr_t stream);
}  // namespace cuda

#ifdef PYDSSE_CUDA
constexpr bool cuda_built = true;
#else
constexpr bool cuda_built = false;
#endif

template <class Args>
void launch(const Args& args, Place place) {
    if (args.batch == 0) return;
    if (place.device < 0) return cpu::launch(args, place.threads);
#ifdef PYDSSE_CUDA
    cuda::launch(args, place.device, place.stream);
#else
    throw std::runtime_error("pydsse was built without CUDA");
#endif
}

}  // namespace pydsse
