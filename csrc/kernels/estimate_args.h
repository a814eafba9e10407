// What the estimator's kernel is given. The conventions are those of args.h.
#pragma once

#include "args.h"

namespace pydsse {

// A reading that depends on the circuit's unknowns x[a] and x[b]. Either may be the ground.
struct Reading {
    enum Kind : int32_t { modulus, degrees, real, imaginary, kilowatts, kilovars };  // of x[a] - x[b], or x[a] conj(x[b])
    int32_t channel, kind, a, b;
    int32_t slots[2][2];  // where the factors keep each pair of a and b; -1 with the ground
};

// A reading of the power that some branches of one device draw.
struct DeviceReading {
    int32_t channel, part;  // P or Q
    int32_t first_branch, last_branch;
};

struct End {
    int32_t node, branch;
    double sign;  // +1 where the branch draws its current, -1 where it returns it
};

// Each index is where the device's run starts in that table. The next device's ends it.
struct DeviceTables {
    int32_t branch, reading, end, slot;  // a slot for each pair of ends
};

// One term of  dY/dstate V,  the column of a control whose state is in doubt.
struct Lever {
    int32_t column, weight, slot;
    Complex value;
};

// The circuit's unknowns are the nodes, then free variables with priors of their own, then metered currents.
struct Metering {
    int32_t nodes, free_count, channel_count, reading_count, lever_count, max_degree;
    const int32_t* free_slot;
    const DeviceTables* devices;
    const DeviceReading* device_readings;
    const End* ends;
    const int32_t* end_slots;
    const Reading* readings;
    const Lever* levers;
};

struct Covariance {  // of a real and an imaginary part
    double rr, ri, ii;
};

// A reading's variance is (absolute + share |reading|)^2 + added.
struct Noise {
    double absolute, share, added;
    double typical;  // the variance of its prediction from all other readings
};

// Arrays by channel are stored (channels, batch), with `stride` between the rows of `values`.
struct EstimateArgs {
    using Real = double;
    static constexpr bool splits_rows = false;
    int64_t batch, stride;
    Circuit circuit;
    Metering metering;
    int32_t rank, given_channels, max_iterations;
    bool ignores_factors;  // in the estimate; the sigmas then include the error that this makes
    double tolerance;
    const Complex *mean, *factors;  // set points = mean + factors z + own, with z standard normal
    const Covariance* own;
    const Complex* free_mean;
    const Covariance* free_covariance;
    const Noise* noise;
    const double *values, *more_values;  // NaN where missing; the second holds the channels from given_channels on
    const double* state;
    const Complex* shift;             // (batch, devices) added to the mean
    const double *slack, *free_slack;  // (batch, devices) and (batch, free) added variances
    Complex *voltage, *drawn;
    double *change, *misfit, *score;
    double* variance;  // null skips it and the rest
    double *expected, *sigma, *latent, *v_sigma, *vang_sigma;
    double* surprise;  // how much further the readings moved the prior than they were expected to, in variance
    Complex *free, *power, *free_variance, *power_variance;
    double* strain;  // (5, devices, batch): the gradient of the evidence by a device's prior mean, and its covariance
};

}  // namespace pydsse
