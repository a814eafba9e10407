// What the estimator's kernel is given. The conventions are those of args.h, and docs/estimator.md has the equations.
#pragma once

#include "args.h"

namespace pydsse {

// A reading that depends on some of the circuit's unknowns. Any of them may be the ground.
struct Reading {
    enum Kind : int32_t {
        modulus,  // these four are of x[0] - x[1]
        degrees,
        real,
        imaginary,
        kilowatts,  // these two are of x[0] conj(x[1]) + x[2] conj(x[3]) + ...
        kilovars,
        unused,
        kinds
    };
    static constexpr int32_t max_unknowns = 16;
    int32_t channel, kind;
    int32_t first, count;  // in Metering::unknowns
    int32_t first_slot;    // in Metering::slots, which has one for each pair of them; -1 with the ground
};

// One term of a phasor whose modulus gets a variance:  the sum of  factor * x[unknown].
struct Summand {
    int32_t unknown;
    int32_t weight;        // of a control, which multiplies the factor; or -1
    int32_t control_term;  // that is the factor, where the unknown is a control's change; or -1
    Complex factor;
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
struct ControlTerm {
    int32_t column, weight, slot;
    Complex value;
};

// The circuit's unknowns are the nodes, then free variables with priors of their own, then metered currents.
// The free variables are those of the source, then the controls' changes.
struct Metering {
    static constexpr int32_t source_count = 3;
    int32_t nodes, free_count, channel_count, reading_count, probe_count, modulus_count, max_degree;
    int32_t control_term_count, stamped_term_count;  // the first so many are the network's, and the rest the moduli's
    const int32_t* free_slot;
    const DeviceTables* devices;
    const DeviceReading* device_readings;
    const End* ends;
    const int32_t* end_slots;
    const Reading* readings;
    const Reading* probes;  // phasors that nothing reads, but that the caller wants to know
    const int32_t* first_summand;  // by modulus, and then where the last one's end
    const Summand* summands;
    const int32_t* summand_slots;  // for each modulus, the lower triangle of its summands' pairs
    const int32_t *unknowns, *slots;
    const ControlTerm* control_terms;
    const uint8_t* on_trunk;  // by unknown: it is eliminated into by a free variable or a probe, or is one
};

struct Covariance {  // of a real and an imaginary part
    double rr, ri, ii;
};

// A meter shows  gain * value + offset + noise,  with the variance (absolute + share |value|)^2 + floor.
struct Meter {
    double gain, offset, absolute, share, floor;
    double usual_variance;  // of its prediction from all other readings
    double limit;           // sigmas off that prediction from which it is surprising
};

// Set points are  mean + factors z + own,  and free variables  free_mean + free_factors z + their own.
// Arrays by channel are stored (channels, batch). Any array by step may be null, but for `values`, `change` and `misfit`.
struct EstimateArgs {
    using Real = double;
    static constexpr bool splits_rows = false;
    int64_t batch;
    Circuit circuit;
    Metering metering;
    int32_t rank;         // of z
    int32_t device_rank;  // the first so many of z move the devices
    int32_t first_held;   // from here on, z stays at its prior mean, and its prior's doubt goes into the error bars alone
    int32_t max_iterations;
    double tolerance;
    double mirrored_limit;  // in place of a meter's, where a device's own reading has the other sign than its mean

    const Complex *mean, *factors;
    const Covariance* own;
    const Complex* free_mean;
    const double* free_factors;  // (free, rank); they move the real parts
    const Covariance* free_covariance;
    const Meter* meters;

    const double* values;  // NaN where missing
    int64_t stride;        // between the rows of `values`
    const double* added_noise;  // by channel: a variance
    const double* state;
    const Complex *shift, *free_shift;  // added to the means
    const double* own_by_step;          // (batch, devices, 3), in place of `own`
    const double* widening;             // (batch, devices + source_count): added to the variance of P, of Q and of a real part
    const double *latent_precision, *latent_vector;  // z's prior in information form; otherwise it is standard normal

    double* change;  // the last step, per unit
    double* misfit;  // chi-square, the prior's share included
    double *count, *surprise;  // the readings used, and the largest one's square distance over its limit's
    double* log_determinant;   // of the readings' covariance, up to a constant of the network
    Complex *voltages, *drawn, *power, *free;
    double *latent, *expected, *noise_variance;
    double *information, *information_vector;  // what the readings alone say of z
    Complex *own_information, *own_vector;     // and what a device's own say of its P and Q, less the prior mean
    Complex *probe, *probe_response;           // the phasor, and (batch, probe_count, rank) its derivative by z

    // These need the selected inverse.
    double* probe_own_variance;  // of its modulus, with z known
    double* expected_variance;
    double* score;  // (5, devices + source_count, batch): the evidence's gradient by a prior mean, and its information
    double *v_variance, *angle_variance;  // in volts and radians, squared
    Complex* power_variance;              // of P and of Q
    double* modulus_variance;
};

}  // namespace pydsse
