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
    const int64_t branches = device.size();
    check_shape("bus", bus, {nodes});
    check_shape("scaled", scaled, {nodes});
    check_shape("fixed", fixed, {nodes});
    check_shape("ends", ends, {branches, 2});
    check_shape("law", law, {branches});
    check_shape("base_volts", base_volts, {branches});
    check_shape("siemens_per_kva", siemens_per_kva, {branches});
    check_shape("nominal", nominal, {branches});
    check_shape("start", start, {branches});

    CircuitInput in;
    in.network = network;
    in.couplings = sources.entries;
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
    for (py::ssize_t k = 0; k < branches; ++k) {
        in.branches.push_back({checked_index(ends.at(k, 0), nodes + 1, "node"), checked_index(ends.at(k, 1), nodes + 1, "node"),
                               checked_index(device.at(k), device_count, "device"),
                               checked_index(law.at(k), laws.shape(0), "law"), 1.0 / base_volts.at(k),
                               siemens_per_kva.at(k), complex_of(nominal.at(k))});
        in.start.push_back(complex_of(start.at(k)));
    }
    return std::make_unique<CircuitTables>(in);
}

FlowInputs flow_inputs(const CircuitTables& tables, Place place, int64_t batch, py::handle power, py::handle source,
                       py::handle state, double tolerance, int32_t max_iterations) {
    const Operands given(place);
    FlowInputs a{};
    a.batch = batch;
    a.circuit = tables.on(place.device);
    a.power = given.input<Complex>("power", power, {batch, a.circuit.device_count});
    a.source = given.optional_input<double>("source", source, {batch});
    a.state = given.optional_input<double>("state", state, {batch, a.circuit.controls.count});
    a.tolerance = tolerance;
    a.max_iterations = max_iterations;
    return a;
}

void solve(const CircuitTables& tables, const Where& where, int64_t batch, py::handle power, py::handle source,
           py::handle state, double tolerance, int32_t max_iterations, py::handle voltage, py::handle change,
           py::handle current, py::handle drawn) {
    const Place place = place_of(where);
    const Operands given(place);
    FlowArgs a{flow_inputs(tables, place, batch, power, source, state, tolerance, max_iterations)};
    a.voltage = given.output<Complex>("voltage", voltage, {batch, a.circuit.pattern.size});
    a.change = given.output<double>("change", change, {batch});
    if (!current.is_none() || !drawn.is_none()) {
        a.current = given.output<Complex>("current", current, {batch, a.circuit.port_count});
        a.drawn = given.output<Complex>("drawn", drawn, {batch, a.circuit.device_count});
    }
    launch_without_gil(a, place);
}

void adjoint(const CircuitTables& tables, const Where& where, int64_t batch, py::handle power, py::handle state,
             double tolerance, int32_t max_iterations, py::handle voltage, py::handle grad_voltage,
             py::handle grad_power, py::handle grad_source, py::handle multiplier) {
    const Place place = place_of(where);
    const Operands given(place);
    FlowAdjointArgs a{flow_inputs(tables, place, batch, power, py::none(), state, tolerance, max_iterations)};
    a.voltage = given.input<Complex>("voltage", voltage, {batch, a.circuit.pattern.size});
    a.grad_voltage = given.input<Complex>("grad_voltage", grad_voltage, {batch, a.circuit.pattern.size});
    a.grad_power = given.output<Complex>("grad_power", grad_power, {batch, a.circuit.device_count});
    a.grad_source = given.output<double>("grad_source", grad_source, {batch});
    if (!multiplier.is_none()) {
        a.multiplier = given.output<Complex>("multiplier", multiplier, {batch, a.circuit.pattern.size});
    }
    launch_without_gil(a, place);
}

}  // namespace

void bind_power_flow(py::module_& module) {
    py::class_<CircuitTables>(module, "Circuit")
        .def(py::init(&build), py::kw_only(), "network"_a, "bus"_a, "ports"_a, "device_count"_a, "laws"_a, "ends"_a,
             "device"_a, "law"_a, "base_volts"_a, "siemens_per_kva"_a, "nominal"_a, "start"_a, "sources"_a, "scaled"_a,
             "fixed"_a, "root"_a)
        .def("solve", &solve, "place"_a, "batch"_a, py::kw_only(), "power"_a, "source"_a, "state"_a, "tolerance"_a,
             "max_iterations"_a, "voltage"_a, "change"_a, "current"_a = py::none(), "drawn"_a = py::none())
        .def("adjoint", &adjoint, "place"_a, "batch"_a, py::kw_only(), "power"_a, "state"_a, "tolerance"_a,
             "max_iterations"_a, "voltage"_a, "grad_voltage"_a, "grad_power"_a, "grad_source"_a,
             "multiplier"_a = py::none());
}

}  // namespace pydsse
