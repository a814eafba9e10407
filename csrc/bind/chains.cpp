// The estimator's recursions over time and over the feeder's tree. pydsse/physics/chains.py makes their arrays.
#include "../chains/discrete.h"
#include "../chains/latent.h"
#include "../chains/tree.h"
#include "../kernels/device_chain.h"
#include "bind.h"

namespace pydsse {
namespace {

const Operands on_host({-1, 0, 1});

double filter_latent(const py::array& correlation, py::handle information, py::handle information_vector, double jump_probability,
                     py::handle precision, py::handle vector, py::handle covariance, py::handle mean) {
    const int64_t steps = correlation.shape(0), n = correlation.shape(1);
    const chains::LatentFilter filter{steps,
                                      n,
                                      on_host.input<double>("correlation", correlation, {steps, n}),
                                      on_host.input<double>("information", information, {steps, n, n}),
                                      on_host.input<double>("information_vector", information_vector, {steps, n}),
                                      jump_probability,
                                      on_host.output<double>("precision", precision, {steps, n, n}),
                                      on_host.output<double>("vector", vector, {steps, n}),
                                      on_host.output<double>("covariance", covariance, {n, n}),
                                      on_host.output<double>("mean", mean, {n})};
    const py::gil_scoped_release released;
    return filter.run();
}

void smooth_devices(int threads, const py::array& evidence, py::handle hours, py::handle own, py::handle white, py::handle memory,
                    double jump_probability, bool smooths, int64_t kept, py::handle belief, py::handle result, py::handle log_likelihood) {
    const int64_t steps = evidence.shape(0), devices = evidence.shape(2);
    const DeviceChainArgs args{devices,
                               steps,
                               kept,
                               smooths,
                               jump_probability,
                               on_host.input<double>("hours", hours, {steps}),
                               on_host.input<double>("own", own, {3, devices}),
                               on_host.input<double>("white", white, {devices}),
                               on_host.input<double>("memory", memory, {devices}),
                               on_host.input<double>("evidence", evidence, {steps, 4, devices}),
                               on_host.output<double>("belief", belief, {5, devices}),
                               on_host.optional_output<double>("result", result, {steps, 5, devices}),
                               on_host.optional_output<double>("log_likelihood", log_likelihood, {devices})};
    const py::gil_scoped_release released;
    if (devices) cpu::launch(args, threads);
}

double smooth_discrete(const py::array& likelihood, py::handle moves, py::handle renewal, py::handle usual, py::handle start,
                       py::handle predicted, py::handle later) {
    const int64_t steps = likelihood.shape(0), n = likelihood.shape(1);
    const double* stay = on_host.optional_input<double>("moves", moves, {3, steps, n});
    const chains::DiscreteChain chain{steps,
                                      n,
                                      stay,
                                      stay ? stay + steps * n : nullptr,
                                      stay ? stay + 2 * steps * n : nullptr,
                                      on_host.input<double>("renewal", renewal, {steps}),
                                      on_host.input<double>("usual", usual, {n}),
                                      on_host.input<double>("likelihood", likelihood, {steps, n}),
                                      on_host.input<double>("start", start, {n}),
                                      on_host.output<double>("predicted", predicted, {steps, n}),
                                      on_host.optional_output<double>("later", later, {steps, n})};
    const py::gil_scoped_release released;
    if (chain.later) chain.backward();
    return chain.forward();
}

double walk_tree(const Indices& parent, py::handle variance, py::handle information, py::handle information_vector, py::handle mean,
                 py::handle posterior_variance, py::handle increment_square) {
    const int64_t nodes = parent.size();
    for (int64_t k = 0; k < nodes; ++k) checked_index(parent.at(k) + 1, k + 1, "parent");
    return chains::TreeWalk{nodes,
                            parent.data(),
                            on_host.input<double>("variance", variance, {nodes}),
                            on_host.input<double>("information", information, {nodes}),
                            on_host.input<double>("information_vector", information_vector, {nodes}),
                            on_host.output<double>("mean", mean, {nodes}),
                            on_host.output<double>("posterior_variance", posterior_variance, {nodes}),
                            on_host.output<double>("increment_square", increment_square, {nodes})}
        .run();
}

}  // namespace

void bind_chains(py::module_& module) {
    module.def("filter_latent", &filter_latent, "correlation"_a, "information"_a, "information_vector"_a, "jump_probability"_a,
               "precision"_a, "vector"_a, "covariance"_a, "mean"_a);
    module.def("smooth_devices", &smooth_devices, "threads"_a, "evidence"_a, "hours"_a, "own"_a, "white"_a, "memory"_a,
               "jump_probability"_a, "smooths"_a, "kept"_a, "belief"_a, "result"_a, "log_likelihood"_a);
    module.def("smooth_discrete", &smooth_discrete, "likelihood"_a, "moves"_a, "renewal"_a, "usual"_a, "start"_a, "predicted"_a, "later"_a);
    module.def("walk_tree", &walk_tree, "parent"_a, "variance"_a, "information"_a, "information_vector"_a, "mean"_a,
               "posterior_variance"_a, "increment_square"_a);
}

}  // namespace pydsse
