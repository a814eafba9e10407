// Every kernel, for the CPU's launcher to instantiate.
#pragma once

#include "current.h"
#include "estimate.h"
#include "power_flow.h"

#define PYDSSE_KERNELS(X) PYDSSE_GPU_KERNELS(X) X(EstimateArgs)
