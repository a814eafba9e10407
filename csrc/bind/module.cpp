#include "bind.h"

namespace pydsse {
namespace {

SparseInput sparse_input(int64_t rows, int64_t columns, const Indices& row, const Indices& column, const Complexes& value,
                         const Indices& term_row, const Indices& term_column, const Complexes& term_value,
                         const Indices& term_control, const Indices& term_order, const Array<double>& base_state) {
    SparseInput in;
    in.rows = checked_index(rows, max_dimension, "the number of rows");
    in.columns = checked_index(columns, max_dimension, "the number of columns");
    in.control_count = checked_index(base_state.size(), max_dimension, "the number of controls");
    in.entries = couplings_of(row, column, value, rows, columns);
    in.terms = couplings_of(term_row, term_column, term_value, rows, columns);
    check_shape("term_control", term_control, {term_row.size()});
    check_shape("term_order", term_order, {term_row.size()});
    std::map<std::pair<int32_t, int32_t>, int32_t> known;
    for (py::ssize_t k = 0; k < term_row.size(); ++k) {
        const int32_t control = checked_index(term_control.at(k), in.control_count, "control");
        const int32_t order = int32_t(term_order.at(k));
        const auto [found, is_new] = known.try_emplace({control, order}, int32_t(known.size()));
        if (is_new) in.weights.push_back({control, order, base_state.at(control)});
        in.term_weight.push_back(found->second);
    }
    return in;
}

bool cuda_works([[maybe_unused]] int device) {
#ifdef PYDSSE_CUDA
    return cuda::works(device);
#else
    return false;
#endif
}

}  // namespace
}  // namespace pydsse

PYBIND11_MODULE(_native, module) {
    using namespace pydsse;
    module.attr("cuda_built") = cuda_built;
    module.def("cuda_works", &cuda_works);
    module.def("default_threads", &cpu::default_threads);
    module.def("spin_only_on_free_cores", &cpu::spin_only_on_free_cores);
    module.def("instruction_sets", &cpu::instruction_sets);
    module.def("instruction_set", &cpu::instruction_set);
    module.def("use_instruction_set", &cpu::use_instruction_set);
    py::class_<SparseInput>(module, "Sparse")
        .def(py::init(&sparse_input), py::kw_only(), "rows"_a, "columns"_a, "row"_a, "column"_a, "value"_a, "term_row"_a,
             "term_column"_a, "term_value"_a, "term_control"_a, "term_order"_a, "base_state"_a);
    bind_current(module);
    bind_power_flow(module);
    bind_estimate(module);
    bind_chains(module);
}
