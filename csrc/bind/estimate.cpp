#include "../tables/metering.h"
#include "bind.h"

namespace pydsse {
namespace {

using Address = uintptr_t;

template <class E>
const E* input(Address address) {
    return reinterpret_cast<const E*>(address);
}

template <class E>
E* output(Address address, int64_t elements) {
    E* memory = reinterpret_cast<E*>(address);
    cpu::prefer_huge_pages(memory, size_t(elements) * sizeof(E));
    return memory;
}

// Rows of `readings` are (channel, kind, a, b), and of `device_readings` (channel, part, first branch, last branch).
std::unique_ptr<MeteringTables> build(const CircuitTables& tables, const SparseInput& network, int64_t nodes, int64_t free_count,
                                      const Indices& readings, const Indices& device_readings, const Indices& variable_of_control) {
    const Circuit c = tables.on(-1);
    const int64_t unknowns = c.pattern.size, channels = readings.shape(0) + device_readings.shape(0);
    MeteringInput in;
    in.nodes = checked_index(nodes, unknowns + 1, "the number of nodes");
    in.free_count = checked_index(free_count, unknowns - nodes + 1, "the number of free variables");
    in.channel_count = checked_index(channels, max_dimension, "the number of channels");
    for (py::ssize_t k = 0; k < readings.shape(0); ++k) {
        in.readings.push_back({checked_index(readings.at(k, 0), channels, "channel"), checked_index(readings.at(k, 1), 6, "kind"),
                               checked_index(readings.at(k, 2), unknowns + 1, "node"), checked_index(readings.at(k, 3), unknowns + 1, "node"), {}});
    }
    for (py::ssize_t k = 0; k < device_readings.shape(0); ++k) {
        in.device_readings.push_back({checked_index(device_readings.at(k, 0), channels, "channel"), checked_index(device_readings.at(k, 1), 2, "part"),
                                      checked_index(device_readings.at(k, 2), c.branch_count, "branch"),
                                      checked_index(device_readings.at(k, 3), c.branch_count + 1, "branch")});
    }
    for (int32_t k = 0; k < c.controls.count; ++k) {
        in.variable_of_control.push_back(checked_index(variable_of_control.at(k) + 1, unknowns + 1, "variable") - 1);
    }
    return std::make_unique<MeteringTables>(tables, network, std::move(in));
}

void estimate(const MeteringTables& tables, int threads, int64_t batch, int64_t stride, int32_t rank, int32_t given_channels,
              bool ignores_factors, double tolerance, int32_t max_iterations, const std::map<std::string, Address>& arrays) {
    const Metering m = tables.view();
    const auto at = [&](const char* name) { return arrays.count(name) ? arrays.at(name) : 0; };
    const auto reals = [&](const char* name, int64_t width) { return output<double>(at(name), batch * width); };
    const auto complexes = [&](const char* name, int64_t width) { return output<Complex>(at(name), batch * width); };
    const int32_t devices = tables.circuit.device_count;
    const EstimateArgs args{
        batch, stride, tables.circuit, m, rank, given_channels, max_iterations, ignores_factors, tolerance,
        input<Complex>(at("mean")), input<Complex>(at("factors")), input<Covariance>(at("own")),
        input<Complex>(at("free_mean")), input<Covariance>(at("free_covariance")), input<Noise>(at("noise")),
        input<double>(at("values")), input<double>(at("more_values")), input<double>(at("state")),
        input<Complex>(at("shift")), input<double>(at("slack")), input<double>(at("free_slack")),
        complexes("voltages", m.nodes), complexes("drawn", devices),
        reals("change", 1), reals("misfit", 1), reals("score", m.channel_count),
        reals("variance", m.channel_count), reals("expected", m.channel_count), reals("sigma", m.channel_count),
        reals("latent", rank), reals("v_sigma", m.nodes), reals("vang_sigma", m.nodes), reals("surprise", 1),
        complexes("free", m.free_count), complexes("power", devices),
        complexes("free_variance", m.free_count), complexes("power_variance", devices), reals("strain", 5 * devices)};
    if (batch) cpu::launch(args, threads);
}

}  // namespace

void bind_estimate(py::module_& module) {
    py::class_<MeteringTables>(module, "Metering")
        .def(py::init(&build), py::keep_alive<1, 2>())
        .def("estimate", &estimate, py::call_guard<py::gil_scoped_release>());
}

}  // namespace pydsse
