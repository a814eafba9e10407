// What the binding files share. Tables arrive as arrays and are checked here, once. Batches arrive
// as addresses, whose shapes, types and devices pydsse.physics has checked.
#pragma once

#include <pybind11/complex.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <complex>

#include "../tables/table.h"

namespace pydsse {

namespace py = pybind11;

template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;
using Indices = Array<int64_t>;
using Complexes = Array<std::complex<double>>;
using Address = uintptr_t;
using Where = std::tuple<int, uintptr_t, int>;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

inline Place place_of(const Where& where) { return {std::get<0>(where), std::get<1>(where), std::get<2>(where)}; }

inline Complex complex_of(std::complex<double> z) { return {z.real(), z.imag()}; }

template <class E>
const E* input(Address address) {
    return reinterpret_cast<const E*>(address);
}

template <class E>
E* output(Address address, int64_t elements, Place place) {
    E* memory = reinterpret_cast<E*>(address);
    if (place.device < 0) cpu::prefer_huge_pages(memory, size_t(elements) * sizeof(E));
    return memory;
}

// at() raises IndexError where an array is shorter than the first.
inline std::vector<Coupling> couplings_of(const Indices& row, const Indices& column, const Complexes& value,
                                          int64_t rows, int64_t columns) {
    std::vector<Coupling> couplings(checked_index(row.size(), max_entries, "the number of entries"));
    for (py::ssize_t k = 0; k < row.size(); ++k) {
        couplings[k] = {checked_index(row.at(k), rows, "row"), checked_index(column.at(k), columns, "column"),
                        complex_of(value.at(k))};
    }
    return couplings;
}

void bind_current(py::module_& module);
void bind_estimate(py::module_& module);
void bind_power_flow(py::module_& module);

}  // namespace pydsse
