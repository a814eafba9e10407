// The forward-backward algorithm, for a control's positions or a meter's health.
//
// At each step the state is drawn anew from `usual` with the probability `renewal`. Otherwise state k stays with the
// probability stay[k], or is reached from any lower state with rise[k], or from any higher one with fall[k].
#pragma once

#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

namespace pydsse::chains {

struct DiscreteChain {
    int64_t steps, n;
    const double *stay, *rise, *fall;  // (steps, n); null where every state stays
    const double *renewal, *usual;     // (steps) and (n)
    const double* likelihood;          // (steps, n)
    const double* start;               // (n): the belief before the first step
    double *predicted, *later;         // out, (steps, n): the belief from the earlier steps, and the likelihood of the later

    // Returns the log-likelihood.
    double forward() const {
        std::vector<double> belief(start, start + n);
        double log_likelihood = 0;
        for (int64_t t = 0; t < steps; ++t) {
            double* next = predicted + t * n;
            double below = 0, above = 0;
            for (int64_t k = 0; k < n; ++k) {
                next[k] = stay ? stay[t * n + k] * belief[k] + rise[t * n + k] * below : belief[k];
                below += belief[k];
            }
            for (int64_t k = n - 1; k >= 0; --k) {
                next[k] = (1 - renewal[t]) * (next[k] + (stay ? fall[t * n + k] * above : 0)) + renewal[t] * usual[k];
                above += belief[k];
            }
            for (int64_t k = 0; k < n; ++k) belief[k] = next[k] * likelihood[t * n + k];
            log_likelihood += std::log(normalise(belief));
        }
        return log_likelihood;
    }

    void backward() const {
        std::vector<double> message(n, 1.0), weighted(n);
        for (int64_t t = steps - 1; t >= 0; --t) {
            for (int64_t k = 0; k < n; ++k) {
                later[t * n + k] = message[k];
                weighted[k] = message[k] * likelihood[t * n + k];
            }
            const double renewed = renewal[t] * std::inner_product(weighted.begin(), weighted.end(), usual, 0.0);
            double falling = 0, rising = 0;
            for (int64_t k = 0; k < n; ++k) {
                message[k] = stay ? stay[t * n + k] * weighted[k] + falling : weighted[k];
                if (stay) falling += fall[t * n + k] * weighted[k];
            }
            for (int64_t k = n - 1; k >= 0; --k) {
                message[k] = (1 - renewal[t]) * (message[k] + rising) + renewed;
                if (stay) rising += rise[t * n + k] * weighted[k];
            }
            normalise(message);
        }
    }

    static double normalise(std::vector<double>& weights) {
        const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
        for (double& weight : weights) weight /= total;
        return total;
    }
};

}  // namespace pydsse::chains
