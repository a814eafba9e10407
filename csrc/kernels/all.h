// Every kernel, for the CPU's launcher to instantiate.
#pragma once

#include "current.h"
#include "device_chain.h"
#include "estimate_results.h"
#include "power_flow.h"

#define PYDSSE_KERNELS(X) PYDSSE_GPU_KERNELS(X) X(EstimateArgs) X(DeviceChainArgs)
