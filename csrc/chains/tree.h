// A random walk down a tree: each node is its parent plus an independent increment, and some nodes are observed.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

namespace pydsse::chains {

struct TreeWalk {
    int64_t nodes;
    const int64_t* parent;   // each is earlier than its child; -1 is a root at zero
    const double* variance;  // of each increment
    const double *information, *information_vector;  // of the observations
    double *mean, *posterior_variance;               // out: of each node
    double* increment_square;                        // out: the expected square of each increment

    // Returns the log-likelihood, less that of the observations if nothing moved.
    double run() const {
        std::vector<double> precision(information, information + nodes), vector(information_vector, information_vector + nodes);
        double twice_log_likelihood = 0;
        for (int64_t k = nodes - 1; k >= 0; --k) {
            const double passed = 1 / (1 + variance[k] * precision[k]);
            twice_log_likelihood += std::log(passed) + variance[k] * passed * vector[k] * vector[k];
            if (parent[k] < 0) continue;
            precision[parent[k]] += passed * precision[k];
            vector[parent[k]] += passed * vector[k];
        }
        for (int64_t k = 0; k < nodes; ++k) {
            const double above = parent[k] < 0 ? 0 : mean[parent[k]], above_variance = parent[k] < 0 ? 0 : posterior_variance[parent[k]];
            const double passed = 1 / (1 + variance[k] * precision[k]), own = variance[k] * passed;
            const double increment = own * (vector[k] - precision[k] * above);
            mean[k] = above + increment;
            posterior_variance[k] = own + passed * passed * above_variance;
            increment_square[k] = increment * increment + own + (1 - passed) * (1 - passed) * above_variance;
        }
        return twice_log_likelihood / 2;
    }
};

}  // namespace pydsse::chains
