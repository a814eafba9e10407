// What the binding files share. Tables are converted, checked and copied once. operands.h checks the batches.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "../tables/table.h"
#include "operands.h"

namespace pydsse {

using namespace py::literals;

template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;
using Indices = Array<int64_t>;
using Complexes = Array<std::complex<double>>;
using Where = std::tuple<int, uintptr_t, int>;

inline Place place_of(const Where& where) { return {std::get<0>(where), std::get<1>(where), std::get<2>(where)}; }

inline Complex complex_of(std::complex<double> z) { return {z.real(), z.imag()}; }

template <class Args>
void launch_without_gil(const Args& args, Place place) {
    const py::gil_scoped_release released;
    launch(args, place);
}

inline std::vector<Coupling> couplings_of(const Indices& row, const Indices& column, const Complexes& value,
                                          int64_t rows, int64_t columns) {
    check_shape("the columns", column, {row.size()});
    check_shape("the values", value, {row.size()});
    std::vector<Coupling> couplings(checked_index(row.size(), max_entries, "the number of entries"));
    for (py::ssize_t k = 0; k < row.size(); ++k) {
        couplings[k] = {checked_index(row.at(k), rows, "row"), checked_index(column.at(k), columns, "column"),
                        complex_of(value.at(k))};
    }
    return couplings;
}

void bind_chains(py::module_& module);
void bind_current(py::module_& module);
void bind_estimate(py::module_& module);
void bind_power_flow(py::module_& module);

}  // namespace pydsse
