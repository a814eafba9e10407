#include "../tables/matrix.h"
#include "bind.h"

namespace pydsse {
namespace {

template <class T>
void product(const Matrix& m, const Where& where, int64_t batch, bool adjoint, Address values, Address x,
             Address offset, Address state, Address out) {
    const Place place = place_of(where);
    const Rows rows = m.rows(adjoint, false, place.device);
    launch(ProductArgs<T>{batch, rows, m.controls(place.device), input<Cx<T>>(values), input<Cx<T>>(x),
                          input<Cx<T>>(offset), input<T>(state), output<Cx<T>>(out, batch * rows.rows, place)},
           place);
}

template <class T>
void loss(const Matrix& m, const Where& where, int64_t batch, Address values, Address v, Address i, Address state,
          double scale, Address losses, Address grad_v, Address grad_i) {
    const Place place = place_of(where);
    const Cx<T>* y = input<Cx<T>>(values);
    const bool padded = place.device < 0 && batch >= 32;  // enough to repay copying the values
    if (padded) {
        thread_local std::vector<Cx<T>> with_zero;
        with_zero.assign(y, y + m.value_count);
        with_zero.push_back({});
        y = with_zero.data();
    }
    const Rows rows = m.rows(false, padded, place.device);
    if (rows.rows != rows.columns) throw std::invalid_argument("the current loss needs a square matrix");
    const int64_t size = batch * rows.rows;
    launch(LossArgs<T>{batch, rows, m.rows(true, padded, place.device), m.controls(place.device), y,
                       input<Cx<T>>(v), input<Cx<T>>(i), input<T>(state), T(scale), output<T>(losses, batch, place),
                       output<Cx<T>>(grad_v, size, place), output<Cx<T>>(grad_i, size, place)},
           place);
}

template <class T>
void outer(const Matrix& m, const Where& where, int64_t batch, Address left, Address right, Address sums) {
    const Place place = place_of(where);
    launch(OuterArgs<T>{batch, m.rows(false, false, place.device), m.value_count, input<Cx<T>>(left), input<Cx<T>>(right),
                        output<Cx<T>>(sums, m.value_count, place)},
           place);
}

}  // namespace

void bind_current(py::module_& module) {
    py::class_<Matrix>(module, "Matrix")
        .def(py::init<const SparseInput&>())
        .def("product_single", &product<float>, WithoutGil())
        .def("product_double", &product<double>, WithoutGil())
        .def("loss_single", &loss<float>, WithoutGil())
        .def("loss_double", &loss<double>, WithoutGil())
        .def("outer_single", &outer<float>, WithoutGil())
        .def("outer_double", &outer<double>, WithoutGil());
}

}  // namespace pydsse
