// The batches that a kernel reads and writes, by name.
//
// A NumPy array is checked here for its type, shape and layout, and is never converted or copied.
// A torch tensor arrives as its address, and pydsse.physics has checked it.
#pragma once

#include <pybind11/complex.h>
#include <pybind11/numpy.h>

#include <algorithm>
#include <complex>

#include "../kernels/args.h"
#include "../launch.h"

namespace pydsse {

namespace py = pybind11;

using Shape = std::initializer_list<int64_t>;

template <class E>
struct NumpyType {
    using type = E;
};

template <class T>
struct NumpyType<Cx<T>> {
    using type = std::complex<T>;
};

inline void check_shape(const char* name, const py::array& array, Shape shape) {
    if (std::equal(shape.begin(), shape.end(), array.shape(), array.shape() + array.ndim())) return;
    py::list wanted;
    for (const int64_t size : shape) wanted.append(size);
    throw py::value_error(py::str("{} must have shape {}, not {}").format(name, py::tuple(wanted), array.attr("shape")));
}

// Use it while the GIL is held. The caller keeps the arrays alive.
class Operands {
  public:
    explicit Operands(Place place) : place_(place) {}

    template <class E>
    const E* input(const char* name, py::handle given, Shape shape) const {
        return memory<E>(name, given, shape, false);
    }

    template <class E>
    E* output(const char* name, py::handle given, Shape shape) const {
        E* start = memory<E>(name, given, shape, true);
        if (place_.device < 0) cpu::prefer_huge_pages(start, elements(shape) * sizeof(E));
        return start;
    }

    // These two give a null pointer for None.
    template <class E>
    const E* optional_input(const char* name, py::handle given, Shape shape) const {
        return given.is_none() ? nullptr : input<E>(name, given, shape);
    }

    template <class E>
    E* optional_output(const char* name, py::handle given, Shape shape) const {
        return given.is_none() ? nullptr : output<E>(name, given, shape);
    }

  private:
    static size_t elements(Shape shape) {
        size_t count = 1;
        for (const int64_t size : shape) count *= size_t(size);
        return count;
    }

    template <class E>
    E* memory(const char* name, py::handle given, Shape shape, bool written) const {
        using Number = typename NumpyType<E>::type;
        const auto fault = [&](const std::string& what) { return std::string(name) + " must " + what; };
        if (PyLong_CheckExact(given.ptr())) {
            const auto address = given.cast<uintptr_t>();
            if (!address && elements(shape)) throw py::value_error(fault("not be a null address"));
            return reinterpret_cast<E*>(address);
        }
        if (!py::isinstance<py::array_t<Number>>(given)) {
            throw py::type_error(fault("be an array of " + std::string(py::str(py::dtype::of<Number>()))));
        }
        const auto array = py::reinterpret_borrow<py::array>(given);
        check_shape(name, array, shape);
        const bool aligned = reinterpret_cast<uintptr_t>(array.data()) % alignof(E) == 0;
        if (!(array.flags() & py::array::c_style) || !aligned) throw py::value_error(fault("be row-major and aligned"));
        if (written && !array.writeable()) throw py::value_error(fault("be writeable"));
        if (place_.device >= 0) throw py::value_error(fault("be on the GPU"));
        return static_cast<E*>(const_cast<void*>(array.data()));
    }

    Place place_;
};

}  // namespace pydsse
