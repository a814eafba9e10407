#include "../tables/matrix.h"
#include "bind.h"

namespace pydsse {
namespace {

template <class T>
void product(const Matrix& m, const Where& where, int64_t batch, bool adjoint, py::handle values, py::handle x,
             py::handle offset, py::handle state, py::handle out) {
    const Place place = place_of(where);
    const Operands given(place);
    ProductArgs<T> a{};
    a.batch = batch;
    a.matrix = m.rows(adjoint, false, place.device);
    a.controls = m.controls(place.device);
    a.values = given.input<Cx<T>>("values", values, {m.value_count});
    a.x = given.input<Cx<T>>("x", x, {batch, a.matrix.columns});
    a.offset = given.optional_input<Cx<T>>("offset", offset, {batch, a.matrix.rows});
    a.state = given.optional_input<T>("state", state, {batch, a.controls.count});
    a.out = given.output<Cx<T>>("out", out, {batch, a.matrix.rows});
    launch_without_gil(a, place);
}

template <class T>
void loss(const Matrix& m, const Where& where, int64_t batch, py::handle values, py::handle v, py::handle i,
          py::handle state, double scale, py::handle losses, py::handle grad_v, py::handle grad_i) {
    const Place place = place_of(where);
    const Operands given(place);
    const bool padded = place.device < 0 && batch >= 32;  // enough to repay copying the values
    LossArgs<T> a{};
    a.batch = batch;
    a.matrix = m.rows(false, padded, place.device);
    a.adjoint = m.rows(true, padded, place.device);
    a.controls = m.controls(place.device);
    const int64_t nodes = a.matrix.rows;
    if (a.matrix.columns != nodes) throw std::invalid_argument("the current loss needs a square matrix");
    a.values = given.input<Cx<T>>("values", values, {m.value_count});
    a.v = given.input<Cx<T>>("v", v, {batch, nodes});
    a.i = given.input<Cx<T>>("i", i, {batch, nodes});
    a.state = given.optional_input<T>("state", state, {batch, a.controls.count});
    a.scale = T(scale);
    a.loss = given.output<T>("losses", losses, {batch});
    a.grad_v = given.optional_output<Cx<T>>("grad_v", grad_v, {batch, nodes});
    a.grad_i = given.optional_output<Cx<T>>("grad_i", grad_i, {batch, nodes});
    if (padded) {
        thread_local std::vector<Cx<T>> with_zero;
        with_zero.assign(a.values, a.values + m.value_count);
        with_zero.push_back({});
        a.values = with_zero.data();
    }
    launch_without_gil(a, place);
}

template <class T>
void outer(const Matrix& m, const Where& where, int64_t batch, py::handle left, py::handle right, py::handle sums) {
    const Place place = place_of(where);
    const Operands given(place);
    OuterArgs<T> a{};
    a.batch = batch;
    a.matrix = m.rows(false, false, place.device);
    a.value_count = m.value_count;
    a.left = given.input<Cx<T>>("left", left, {batch, a.matrix.rows});
    a.right = given.input<Cx<T>>("right", right, {batch, a.matrix.columns});
    a.sums = given.output<Cx<T>>("sums", sums, {place.threads, m.value_count});
    launch_without_gil(a, place);
}

template <class T>
void bind_precision(py::class_<Matrix>& matrix, const std::string& suffix) {
    matrix.def(("product_" + suffix).c_str(), &product<T>, "place"_a, "batch"_a, "adjoint"_a, "values"_a, "x"_a,
               "offset"_a, "state"_a, "out"_a);
    matrix.def(("loss_" + suffix).c_str(), &loss<T>, "place"_a, "batch"_a, "values"_a, "v"_a, "i"_a, "state"_a,
               "scale"_a, "losses"_a, "grad_v"_a, "grad_i"_a);
    matrix.def(("outer_" + suffix).c_str(), &outer<T>, "place"_a, "batch"_a, "left"_a, "right"_a, "sums"_a);
}

}  // namespace

void bind_current(py::module_& module) {
    py::class_<Matrix> matrix(module, "Matrix");
    matrix.def(py::init<const SparseInput&>());
    bind_precision<float>(matrix, "single");
    bind_precision<double>(matrix, "double");
}

}  // namespace pydsse
