#include <cstring>

#include "../tables/circuit.h"
#include "bind.h"

namespace pydsse {
namespace {

std::unique_ptr<CircuitTables> build(const SparseInput& network, const Indices& bus, const Indices& ports,
                                     int64_t device_count, const Array<double>& laws, const Indices& ends,
                                     const Indices& device, const Indices& law, const Array<double>& base_volts,
                                     const Array<double>& siemens_per_kva, const Complexes& nominal,
                                     const Complexes& start, const SparseInput& sources, const Complexes& scaled,
                                     const Complexes& fixed, int64_t root) {
    const int32_t nodes = network.rows;
    if (nodes == 0 || network.columns != nodes || sources.rows != nodes || sources.columns != nodes) {
        throw std::invalid_argument("the network and its sources need square matrices of one size");
    }
    if (laws.ndim() != 2 || laws.shape(1) * sizeof(double) != sizeof(Law)) {
        throw std::invalid_argument("the table of device laws has the wrong shape");
    }
    CircuitInput in;
    in.network = network, in.couplings = sources.entries;
    in.device_count = checked_index(device_count, max_dimension, "the number of devices");
    in.root = root < 0 ? -1 : checked_index(root, nodes, "bus");
    in.laws.resize(laws.shape(0));
    if (!in.laws.empty()) std::memcpy(in.laws.data(), laws.data(), laws.nbytes());
    for (py::ssize_t k = 0; k < ports.size(); ++k) in.ports.push_back(checked_index(ports.at(k), nodes, "port"));
    for (int32_t k = 0; k < nodes; ++k) {
        in.bus.push_back(checked_index(bus.at(k), nodes, "bus"));
        if (scaled.at(k) != 0.0 || fixed.at(k) != 0.0) {
            in.injections.push_back({k, complex_of(scaled.at(k)), complex_of(fixed.at(k))});
        }
    }
    for (py::ssize_t k = 0; k < device.size(); ++k) {
        in.branches.push_back({checked_index(ends.at(k, 0), nodes + 1, "node"), checked_index(ends.at(k, 1), nodes + 1, "node"),
                               checked_index(device.at(k), device_count, "device"),
                               checked_index(law.at(k), laws.shape(0), "law"), 1.0 / base_volts.at(k),
                               siemens_per_kva.at(k), complex_of(nominal.at(k))});
        in.start.push_back(complex_of(start.at(k)));
    }
    return std::make_unique<CircuitTables>(in);
}

void solve(const CircuitTables& tables, const Where& where, int64_t batch, Address power, Address source, Address state,
           double tolerance, int32_t max_iterations, Address voltage, Address change, Address current, Address drawn) {
    const Place place = place_of(where);
    const Circuit c = tables.on(place.device);
    launch(FlowArgs{{batch, c, input<Complex>(power), input<double>(source), input<double>(state), tolerance, max_iterations},
                    output<Complex>(voltage, batch * c.pattern.size, place),
                    output<Complex>(current, batch * c.port_count, place),
                    output<Complex>(drawn, batch * c.device_count, place), output<double>(change, batch, place)},
           place);
}

void adjoint(const CircuitTables& tables, const Where& where, int64_t batch, Address power, Address state,
             double tolerance, int32_t max_iterations, Address voltage, Address grad_voltage, Address grad_power,
             Address grad_source) {
    const Place place = place_of(where);
    const Circuit c = tables.on(place.device);
    launch(FlowAdjointArgs{{batch, c, input<Complex>(power), nullptr, input<double>(state), tolerance, max_iterations},
                           input<Complex>(voltage), input<Complex>(grad_voltage),
                           output<Complex>(grad_power, batch * c.device_count, place),
                           output<double>(grad_source, batch, place)},
           place);
}

}  // namespace

void bind_power_flow(py::module_& module) {
    py::class_<CircuitTables>(module, "Circuit")
        .def(py::init(&build))
        .def("solve", &solve, WithoutGil())
        .def("adjoint", &adjoint, WithoutGil());
}

}  // namespace pydsse
