// A Kalman filter over the latent vector z. Each entry is a first-order process of unit variance.
// Such a process is the same backwards, so a smoother is this filter run both ways.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace pydsse::chains {

// A Gaussian over n variables, as a matrix and a vector: its covariance and mean, or its information form.
struct Gaussian {
    int64_t n;
    std::vector<double> matrix = std::vector<double>(n * n), vector = std::vector<double>(n);

    struct Scale {
        double quadratic, log_determinant;  // v' M^-1 v and log det M
    };

    // From either form to the other, by Gauss-Jordan. Returns the scale of the form that it had.
    Scale invert() {
        double quadratic = 0, log_determinant = 0;
        for (int64_t k = 0; k < n; ++k) {
            double* own = &matrix[k * n];
            const double pivot = 1 / own[k];
            quadratic += vector[k] * vector[k] * pivot;
            log_determinant -= std::log(pivot);
            own[k] = 1;
            for (int64_t j = 0; j < n; ++j) own[j] *= pivot;
            vector[k] *= pivot;
            for (int64_t i = 0; i < n; ++i) {
                if (i == k) continue;
                double* row = &matrix[i * n];
                const double multiple = row[k];
                row[k] = 0;
                for (int64_t j = 0; j < n; ++j) row[j] -= multiple * own[j];
                vector[i] -= multiple * vector[k];
            }
        }
        return {quadratic, log_determinant};
    }

    // Takes in evidence, from the information form to the other. Returns the log of the product's integral.
    double updated(const double* information, const double* information_vector) {
        for (int64_t k = 0; k < n * n; ++k) matrix[k] += information[k];
        for (int64_t k = 0; k < n; ++k) vector[k] += information_vector[k];
        const Scale scale = invert();
        return (scale.quadratic - scale.log_determinant) / 2;
    }

    void make_standard() {
        for (int64_t k = 0; k < n * n; ++k) matrix[k] = k % (n + 1) == 0;
        std::fill(vector.begin(), vector.end(), 0.0);
    }
};

struct LatentFilter {
    int64_t steps, n;
    const double* correlation;                   // (steps, n), with the step before
    const double *information, *information_vector;  // (steps, n, n) and (steps, n): what each step's readings say
    double jump_probability;                     // that a step forgets the past
    double *precision, *vector;                  // out: each step's prior, from the earlier ones, in information form
    double *covariance, *mean;                   // in and out: the belief before the first step, and after the last

    // Returns the log-likelihood, less a term that the process does not change.
    double run() const {
        Gaussian belief{n}, prior{n}, fresh{n};
        std::copy_n(covariance, n * n, belief.matrix.begin());
        std::copy_n(mean, n, belief.vector.begin());
        double log_likelihood = 0;
        for (int64_t t = 0; t < steps; ++t) {
            const double* keep = correlation + t * n;
            for (int64_t i = 0; i < n; ++i) {
                for (int64_t j = 0; j < n; ++j) belief.matrix[i * n + j] *= keep[i] * keep[j];
                belief.matrix[i * (n + 1)] += 1 - keep[i] * keep[i];
                belief.vector[i] *= keep[i];
            }
            const Gaussian::Scale predicted = belief.invert();
            const double *matrix_now = information + t * n * n, *vector_now = information_vector + t * n;
            prior = belief;
            double evidence = belief.updated(matrix_now, vector_now) - (predicted.quadratic + predicted.log_determinant) / 2;
            fresh.make_standard();
            const double after_jump = fresh.updated(matrix_now, vector_now) + std::log(jump_probability);
            if (after_jump > evidence) {
                evidence = after_jump;
                belief = fresh;
                prior.make_standard();
            }
            log_likelihood += evidence;
            std::copy_n(prior.matrix.begin(), n * n, precision + t * n * n);
            std::copy_n(prior.vector.begin(), n, vector + t * n);
        }
        std::copy_n(belief.matrix.begin(), n * n, covariance);
        std::copy_n(belief.vector.begin(), n, mean);
        return log_likelihood;
    }
};

}  // namespace pydsse::chains
