#include "../tables/metering.h"
#include "bind.h"

namespace pydsse {
namespace {

// A row of `readings` or `probes` is (channel, kind, how many unknowns), and `unknowns` lists them all in that order.
// A row of `device_readings` is (channel, part, first branch, last branch). Each row of `moduli` takes the unknowns to a phasor.
std::unique_ptr<MeteringTables> build(const CircuitTables& tables, const SparseInput& network, int64_t nodes, int64_t free_count,
                                      const Indices& readings, const Indices& probes, const Indices& unknowns,
                                      const Indices& device_readings, const Indices& variable_of_control,
                                      const SparseInput& moduli) {
    const Circuit c = tables.on(-1);
    const int64_t size = c.pattern.size, channels = readings.shape(0) + device_readings.shape(0);
    MeteringInput in;
    in.nodes = checked_index(nodes, size + 1, "the number of nodes");
    in.free_count = checked_index(free_count, size - nodes + 1, "the number of free variables");
    if (in.free_count < Metering::source_count) throw std::invalid_argument("the source needs its free variables");
    in.channel_count = checked_index(channels, max_dimension, "the number of channels");
    const auto reading_at = [&](const Indices& table, py::ssize_t row, int64_t limit) {
        const int32_t first = int32_t(in.unknowns.size()), count = checked_index(table.at(row, 2), Reading::max_unknowns + 1, "count");
        if (count == 0 || count % 2) throw std::invalid_argument("a reading depends on pairs of unknowns");
        const int32_t kind = checked_index(table.at(row, 1), Reading::kinds, "kind");
        if (kind < Reading::kilowatts && count != 2) throw std::invalid_argument("only powers add up");
        for (int32_t k = 0; k < count; ++k) in.unknowns.push_back(checked_index(unknowns.at(first + k), size + 1, "unknown"));
        return Reading{checked_index(table.at(row, 0), limit, "channel"), kind, first, count, 0};
    };
    for (py::ssize_t k = 0; k < readings.shape(0); ++k) in.readings.push_back(reading_at(readings, k, channels));
    for (py::ssize_t k = 0; k < probes.shape(0); ++k) in.probes.push_back(reading_at(probes, k, probes.shape(0)));
    for (py::ssize_t k = 0; k < device_readings.shape(0); ++k) {
        in.device_readings.push_back({checked_index(device_readings.at(k, 0), channels, "channel"),
                                      checked_index(device_readings.at(k, 1), 2, "part"),
                                      checked_index(device_readings.at(k, 2), c.branch_count, "branch"),
                                      checked_index(device_readings.at(k, 3), c.branch_count + 1, "branch")});
    }
    for (int32_t k = 0; k < c.controls.count; ++k) {
        in.variable_of_control.push_back(checked_index(variable_of_control.at(k) + 1, size + 1, "variable") - 1);
    }
    return std::make_unique<MeteringTables>(tables, network, moduli, std::move(in));
}

// Arrays by name. One that the kernel never asks for is an error, so a misspelt name cannot pass for an absent one.
class NamedArrays {
  public:
    NamedArrays(const py::dict& arrays, Place place) : left_(arrays.attr("copy")()), operands_(place) {}

    template <class E>
    const E* required(const char* name, Shape shape) {
        return operands_.input<E>(name, take(name), shape);
    }

    template <class E>
    const E* optional(const char* name, Shape shape) {
        return operands_.optional_input<E>(name, take(name), shape);
    }

    template <class E>
    E* wanted(const char* name, Shape shape) {
        return operands_.optional_output<E>(name, take(name), shape);
    }

    void require_all_taken() const {
        if (!left_.empty()) throw py::key_error(py::str("the estimator has no array {}").format(py::list(left_)));
    }

  private:
    py::object take(const char* name) { return left_.attr("pop")(name, py::none()); }

    py::dict left_;
    Operands operands_;
};

// `values` is (channels, batch), and its rows may be slices of longer ones.
void estimate(const MeteringTables& tables, int threads, const py::array_t<double>& values, const py::dict& named, int32_t rank,
              int32_t device_rank, int32_t first_held, double tolerance, int32_t max_iterations, double mirrored_limit) {
    EstimateArgs a{};
    a.circuit = tables.circuit;
    a.metering = tables.view();
    const Metering& m = a.metering;
    const int64_t batch = a.batch = values.shape(1), devices = a.circuit.device_count, channels = m.channel_count;
    check_shape("values", values, {channels, batch});
    if ((batch > 1 && values.strides(1) != sizeof(double)) || values.strides(0) % int64_t{sizeof(double)}) {
        throw py::value_error("each channel's values must be consecutive");
    }
    a.values = values.data();
    a.stride = values.strides(0) / int64_t{sizeof(double)};
    a.rank = checked_index(rank, 1 << 10, "the rank");
    a.device_rank = checked_index(device_rank, rank + 1, "the devices' rank");
    a.first_held = checked_index(first_held, rank + 1, "the first held variable");
    a.tolerance = tolerance;
    a.max_iterations = std::max(max_iterations, 1);
    a.mirrored_limit = mirrored_limit;

    const Place place{-1, 0, threads};
    NamedArrays arrays(named, place);
    a.mean = arrays.required<Complex>("mean", {devices});
    a.factors = arrays.required<Complex>("factors", {devices, device_rank});
    a.own = reinterpret_cast<const Covariance*>(arrays.required<double>("own", {devices, 3}));
    a.free_mean = arrays.required<Complex>("free_mean", {m.free_count});
    a.free_factors = arrays.required<double>("free_factors", {m.free_count, rank});
    a.free_covariance = reinterpret_cast<const Covariance*>(arrays.required<double>("free_covariance", {m.free_count, 3}));
    a.meters = reinterpret_cast<const Meter*>(arrays.required<double>("meters", {channels, sizeof(Meter) / sizeof(double)}));

    a.added_noise = arrays.optional<double>("added_noise", {channels, batch});
    a.state = arrays.optional<double>("state", {batch, a.circuit.controls.count});
    a.shift = arrays.optional<Complex>("shift", {batch, devices});
    a.free_shift = arrays.optional<Complex>("free_shift", {batch, m.free_count});
    a.own_by_step = arrays.optional<double>("own_by_step", {batch, devices, 3});
    a.widening = arrays.optional<double>("widening", {batch, devices + m.source_count});
    a.latent_precision = arrays.optional<double>("latent_precision", {batch, rank, rank});
    if (a.latent_precision) a.latent_vector = arrays.required<double>("latent_vector", {batch, rank});

    a.change = arrays.wanted<double>("change", {batch});
    a.misfit = arrays.wanted<double>("misfit", {batch});
    if (!a.change || !a.misfit) throw py::key_error("the estimator always gives the change and the misfit");
    a.count = arrays.wanted<double>("count", {batch});
    a.surprise = arrays.wanted<double>("surprise", {batch});
    a.log_determinant = arrays.wanted<double>("log_determinant", {batch});
    a.voltages = arrays.wanted<Complex>("voltages", {batch, m.nodes});
    a.drawn = arrays.wanted<Complex>("drawn", {batch, devices});
    a.power = arrays.wanted<Complex>("power", {batch, devices});
    a.free = arrays.wanted<Complex>("free", {batch, m.free_count});
    a.latent = arrays.wanted<double>("latent", {batch, rank});
    a.expected = arrays.wanted<double>("expected", {channels, batch});
    a.noise_variance = arrays.wanted<double>("noise_variance", {channels, batch});
    a.information = arrays.wanted<double>("information", {batch, rank, rank});
    a.information_vector = arrays.wanted<double>("information_vector", {batch, rank});
    a.own_information = arrays.wanted<Complex>("own_information", {batch, devices});
    a.own_vector = arrays.wanted<Complex>("own_vector", {batch, devices});
    a.probe = arrays.wanted<Complex>("probe", {batch, m.probe_count});
    a.probe_response = arrays.wanted<Complex>("probe_response", {batch, m.probe_count, rank});
    a.probe_own_variance = arrays.wanted<double>("probe_own_variance", {m.probe_count, batch});
    a.expected_variance = arrays.wanted<double>("expected_variance", {channels, batch});
    a.score = arrays.wanted<double>("score", {5, devices + m.source_count, batch});
    a.v_variance = arrays.wanted<double>("v_variance", {batch, m.nodes});
    a.angle_variance = arrays.wanted<double>("angle_variance", {batch, m.nodes});
    a.power_variance = arrays.wanted<Complex>("power_variance", {batch, devices});
    a.modulus_variance = arrays.wanted<double>("modulus_variance", {batch, m.modulus_count});
    arrays.require_all_taken();

    const py::gil_scoped_release released;
    if (batch) cpu::launch(a, threads);
}

}  // namespace

void bind_estimate(py::module_& module) {
    py::class_<MeteringTables>(module, "Metering")
        .def(py::init(&build), py::keep_alive<1, 2>(), "circuit"_a, "network"_a, "nodes"_a, "free_count"_a, "readings"_a, "probes"_a,
             "unknowns"_a, "device_readings"_a, "variable_of_control"_a, "moduli"_a)
        .def("estimate", &estimate, "threads"_a, "values"_a.noconvert(), "arrays"_a, "rank"_a, "device_rank"_a, "first_held"_a,
             "tolerance"_a, "max_iterations"_a, "mirrored_limit"_a);
}

}  // namespace pydsse
