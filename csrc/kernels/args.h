// What a kernel is given: plain views of memory that is already on the kernel's device.
// Batched arrays are row-major, (batch, width). A null pointer means "not given" or "not wanted".
#pragma once

#include <cstdint>

namespace pydsse {

template <class T>
struct Cx {
    T re, im;
};
using Complex = Cx<double>;

// Y(state) = Y(base state) + sum of weight(state) * term. A weight is zero at the base state.
struct Weight {
    int32_t control;
    int32_t order;  // a tap t weighs t^order, -1 or -2; a status weighs 1 from step `order` on
    double base;    // the control's base state
};

struct Term {
    int32_t index;  // a column in Rows, a slot of the factors in Circuit
    int32_t weight;
    Complex value;
};

struct Controls {
    int32_t count, weight_count;
    const Weight* weights;
};

// Consecutive rows with the same columns, as the phases of a bus have. They share their loads of x.
struct Band {
    int32_t row, height, length;
    int32_t first;  // in Rows::entries
};
constexpr int max_band_height = 3;

// A sparse matrix by bands of rows. Its values are kept apart, so that they can be learned.
struct Rows {
    int32_t rows, columns, band_count;
    const Band* bands;
    const int32_t* entries;  // for each column of a band: the column, then each row's index into the values
    const int32_t* term_start;
    const Term* terms;
    double imaginary_sign;  // -1 conjugates every value
};

template <class T>
struct ProductArgs {  // out = matrix * x - offset
    using Real = T;
    static constexpr bool splits_rows = true;
    int64_t batch;
    Rows matrix;
    Controls controls;
    const Cx<T>*values, *x, *offset;
    const T* state;
    Cx<T>* out;
};

template <class T>
struct LossArgs {  // loss = scale * sum over nodes of |Y v - i|, and its gradients
    using Real = T;
    static constexpr bool splits_rows = true;
    int64_t batch;
    Rows matrix, adjoint;
    Controls controls;
    const Cx<T>*values, *v, *i;
    const T* state;
    T scale;
    T* loss;
    Cx<T>*grad_v, *grad_i;
};

template <class T>
struct OuterArgs {  // sums[value] += left[row] * conj(right[column]) over the batch
    using Real = T;
    static constexpr bool splits_rows = true;
    int64_t batch;
    Rows matrix;
    int32_t value_count;
    const Cx<T>*left, *right;
    Cx<T>* sums;  // (threads, value_count), zeroed; the caller adds the rows up
};

// How a branch's power follows u = |v| / base. docs/power-flow.md has the formulas.
struct Law {
    double low, minimum, maximum;  // the edges of four regions of u; region 2 is the normal band
    double polynomial[4][2][3];    // [region][P or Q]: coefficients of 1, u and u^2
    double exponent[2];            // in the band, the polynomial is multiplied by u^exponent
    double cutoff;                 // the load drops out below this u, if it is positive
};

struct Branch {
    int32_t from, to, device, law;
    double inverse_base;  // 1 / volts
    double siemens_per_kva;
    Complex nominal;  // siemens that the factored matrix already holds for this branch
};

struct Injection {
    int32_t node;
    Complex scaled, fixed;  // Norton amperes that follow the source voltage, and that do not
};

struct Coupling {
    int32_t row, column;
    Complex value;
};

// The pattern of A = L D U. Factors are stored as [1/D by pivot | L | U], L and U by neighbour.
struct Elimination {
    int32_t size, links;
    int32_t first_active;  // earlier pivots carry no injection, so iterations skip them
    const int32_t* node;   // by pivot
    const int32_t* start;
    const int32_t* neighbour;  // the later nodes that each pivot is joined to
    const int32_t* target;     // the slot that each pair of a pivot's neighbours updates
};

// Node index `size` is the ground.
struct Circuit {
    Elimination pattern;
    Controls controls;
    int32_t device_count, branch_count, injection_count, coupling_count, term_count, port_count;
    const Complex*matrix, *factors;  // at the base state, before and after factoring
    const Term* terms;
    const Law* laws;
    const Branch* branches;
    const Injection* injections;
    const Coupling* couplings;  // the sources' own admittance
    const int32_t* port;        // node -> its column of the current output; port_count if none
    const Complex* start;       // volts across each branch in the base case
};

struct FlowInputs {
    using Real = double;
    static constexpr bool splits_rows = false;
    int64_t batch;
    Circuit circuit;
    const Complex* power;
    const double *source, *state;
    double tolerance;
    int32_t max_iterations;
};

struct FlowArgs : FlowInputs {
    Complex *voltage{}, *current{}, *drawn{};
    double* change{};  // the last step, per unit; above the tolerance or NaN where it failed
};

struct FlowAdjointArgs : FlowInputs {
    const Complex *voltage{}, *grad_voltage{};
    Complex* grad_power{};
    double* grad_source{};
    Complex* multiplier{};  // optional, by node: the loss moves by Re(multiplier . the injected current)
};

// The kernels that also run on a GPU. all.h adds the others.
#define PYDSSE_GPU_KERNELS(X)                                                           \
    X(ProductArgs<float>) X(ProductArgs<double>) X(LossArgs<float>) X(LossArgs<double>) \
    X(OuterArgs<float>) X(OuterArgs<double>) X(FlowArgs) X(FlowAdjointArgs)

}  // namespace pydsse
