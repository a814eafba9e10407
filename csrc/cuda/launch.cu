// Sizes a kernel's tiles for the GPU and launches it on the caller's stream.
#define PYDSSE_VARIANT gpu

#include <cuda_runtime.h>

#include <algorithm>

#include "../kernels/current.h"
#include "../kernels/power_flow.h"
#include "../launch.h"
#include "tile.cuh"

namespace pydsse::cuda {
namespace {

constexpr size_t max_spill_bytes = size_t{2} << 30;

void check(cudaError_t status, const char* action) {
    if (status == cudaSuccess) return;
    cudaGetLastError();  // or the next launch would report this error as its own
    throw std::runtime_error(std::string("CUDA could not ") + action + ": " + cudaGetErrorString(status));
}

class OnDevice {
  public:
    explicit OnDevice(int device) : device_(device) {
        check(cudaGetDevice(&previous_), "name the current device");
        if (device_ != previous_) check(cudaSetDevice(device_), "select the device");
    }
    ~OnDevice() {
        if (device_ != previous_) cudaSetDevice(previous_);
    }

    size_t attribute(cudaDeviceAttr which) const {
        int value = 0;
        check(cudaDeviceGetAttribute(&value, which, device_), "describe the device");
        return size_t(value);
    }

  private:
    int device_, previous_ = 0;
};

template <class Args>
__global__ void __launch_bounds__(gpu::max_block) kernel(const Args args, int lanes, char* spill, size_t tile_bytes) {
    extern __shared__ __align__(16) char shared[];
    char* memory = spill ? spill + blockIdx.x * tile_bytes : shared;
    gpu::run_tiles(args, lanes, reinterpret_cast<typename Args::Real*>(memory));
}

}  // namespace

bool works(int device) {
    try {
        const OnDevice on(device);
        cudaFuncAttributes attributes;
        check(cudaFuncGetAttributes(&attributes, kernel<LossArgs<double>>), "load the kernels");
        return true;
    } catch (const std::runtime_error&) {
        return false;
    }
}

std::shared_ptr<void> upload(const void* host, size_t bytes, int device) {
    const OnDevice on(device);
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes), "allocate the feeder's tables");
    std::shared_ptr<void> owner(memory, [](void* p) { cudaFree(p); });
    check(cudaMemcpy(memory, host, bytes, cudaMemcpyHostToDevice), "copy the feeder's tables");
    check(cudaStreamSynchronize(nullptr), "finish copying the feeder's tables");  // before any other stream reads
    return owner;
}

template <class Args>
void launch(const Args& args, int device, uintptr_t stream_handle) {
    const OnDevice on(device);
    const auto stream = reinterpret_cast<cudaStream_t>(stream_handle);
    const auto bytes_for = [&](int lanes) {
        return size_t(gpu::scratch_lanes(args)) * gpu::pitch_for(lanes) * sizeof(typename Args::Real);
    };

    // Rows of a product go to many threads, on a tile in shared memory where two such tiles fit.
    // A triangular solve is sequential, so it takes one thread a snapshot.
    const size_t shared_limit = on.attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) / 2;
    int lanes = 32;
    while (Args::splits_rows && lanes > 4 && bytes_for(lanes) > shared_limit) lanes /= 2;
    const int threads = Args::splits_rows ? gpu::max_block : lanes;
    const size_t tile_bytes = bytes_for(lanes);
    const bool in_shared = tile_bytes <= shared_limit;

    size_t blocks = std::min(size_t(args.batch + lanes - 1) / lanes,
                             on.attribute(cudaDevAttrMultiProcessorCount) * (1024 / threads));
    std::shared_ptr<void> spill;
    if (in_shared) {
        check(cudaFuncSetAttribute(kernel<Args>, cudaFuncAttributeMaxDynamicSharedMemorySize, int(shared_limit)),
              "reserve shared memory");
    } else {
        blocks = std::clamp<size_t>(max_spill_bytes / tile_bytes, 1, blocks);
        void* memory = nullptr;
        check(cudaMallocAsync(&memory, blocks * tile_bytes, stream), "allocate a workspace");
        spill.reset(memory, [stream](void* p) { cudaFreeAsync(p, stream); });
    }
    kernel<<<unsigned(blocks), threads, in_shared ? tile_bytes : 0, stream>>>(
        args, lanes, static_cast<char*>(spill.get()), tile_bytes);
    check(cudaGetLastError(), "launch a kernel");
}

#define PYDSSE_INSTANTIATE(Args) template void launch(const Args&, int, uintptr_t);
PYDSSE_GPU_KERNELS(PYDSSE_INSTANTIATE)

}  // namespace pydsse::cuda
