// A checked view of a torch tensor, read through its Python attributes so that nothing links to libtorch.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"
#include "memory.h"

namespace nb = nanobind;

using Shape = std::vector<int64_t>;
constexpr int64_t kAny = -1;

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

// Looked up once and never released: static objects outlive the interpreter.
struct Torch {
  nb::handle module = nb::module_::import_("torch").release();
  nb::handle tensor = get("Tensor"), empty = get("empty"), get_num_threads = get("get_num_threads");
  nb::handle float32 = get("float32"), bfloat16 = get("bfloat16"), int32 = get("int32"), int64 = get("int64");
  nb::handle cpu = get("device")("cpu").release();
  nb::handle dtype = name("dtype"), is_cpu = name("is_cpu"), shape = name("shape"), stride = name("stride"),
             data_ptr = name("data_ptr"), device = name("device");

  nb::handle get(const char* attribute) const { return nb::object(module.attr(attribute)).release(); }
  static nb::handle name(const char* text) { return PyUnicode_InternFromString(text); }
};

inline const Torch& torch() {
  static const Torch instance;
  return instance;
}

// The dtype that a tensor of fp32 or bf16 must have. Any other is refused as not being fp32.
inline nb::handle float_type(nb::handle tensor) {
  return nb::getattr(tensor, torch().dtype, nb::none()).is(torch().bfloat16) ? torch().bfloat16 : torch().float32;
}

class Tensor {
 public:
  nb::object object;
  nb::handle dtype;
  Shape shape, strides;

  // Of any shape.
  Tensor(nb::handle tensor, const char* name, nb::handle dtype)
      : object(nb::borrow(tensor)), dtype(dtype), name_(name) {
    if (!nb::isinstance(tensor, torch().tensor)) fail("be a tensor", nb::inst_name(tensor).c_str());
    if (!tensor.attr(torch().dtype).is(dtype)) fail("be " + text(dtype), text(tensor.attr(torch().dtype)));
    if (!nb::cast<bool>(tensor.attr(torch().is_cpu))) fail("be on the CPU", text(tensor.attr(torch().device)));
    read_layout();
  }

  Tensor(nb::handle tensor, const char* name, nb::handle dtype, const Shape& expected) : Tensor(tensor, name, dtype) {
    bool matches = shape.size() == expected.size();
    for (size_t i = 0; matches && i < shape.size(); ++i) matches = expected[i] == kAny || expected[i] == shape[i];
    if (!matches) fail("have shape " + text(expected), text(shape));
  }

  static Tensor empty(const Shape& shape, nb::handle dtype = torch().float32) {
    nb::list sizes;
    for (int64_t size : shape) sizes.append(size);
    Tensor result(torch().empty(sizes, nb::arg("dtype") = dtype, nb::arg("device") = torch().cpu), "result", dtype);
    prefer_huge_pages(result.data_, result.size() * (result.bf16() ? 2 : 4));
    return result;
  }

  // Copies the tensor unless its last dimension is contiguous.
  Tensor with_dense_rows() && {
    if (shape.empty()) fail("have a dimension", "none");
    if (shape.back() > 1 && strides.back() != 1) make_contiguous();
    strides.back() = 1;
    return std::move(*this);
  }

  // Copies the tensor unless all its rows are dense and evenly spaced, which `rows` needs.
  Tensor with_even_rows() && {
    if (shape.size() > 2) make_contiguous();
    return std::move(*this).with_dense_rows();
  }

  // Copies a matrix unless its rows or its columns are dense.
  Tensor with_dense_lines() && {
    if (shape[0] == 1 && strides[1] != 1) strides[0] = 1;
    return strides[0] == 1 ? std::move(*this) : std::move(*this).with_dense_rows();
  }

  // A contiguous copy, for a kernel to overwrite.
  Tensor copy() const {
    const Tensor result = empty(shape, dtype);
    result.object.attr("copy_")(object.attr("detach")());
    return result;
  }

  bool bf16() const { return dtype.is(torch().bfloat16); }
  int64_t size() const { return product(shape.size()); }

  template <class T = float>
  T* data() const {
    return static_cast<T*>(data_);
  }

  template <class T>
  Strided<const T*> strided() const {
    return {data<T>(), shape[0], shape[1], strides[0], strides[1]};
  }

  Pointer pointer() const { return {data_, bf16()}; }
  Matrix matrix() const { return {pointer(), shape[0], shape[1], strides[0], strides[1]}; }

  Matrix rows() const {
    return {pointer(), product(shape.size() - 1), shape.back(), shape.size() == 2 ? strides[0] : shape.back(), 1};
  }

  Heads heads() const { return {pointer(), shape[0], shape[1], shape[2], strides[0], strides[1]}; }

 private:
  const char* name_;
  void* data_ = nullptr;

  static Shape numbers(nb::object tuple) {
    Shape result(nb::len(tuple));
    for (size_t i = 0; i < result.size(); ++i) result[i] = PyLong_AsLongLong(PyTuple_GetItem(tuple.ptr(), i));
    if (PyErr_Occurred()) throw nb::python_error();
    return result;
  }

  static std::string text(nb::handle value) { return nb::str(value).c_str(); }
  static std::string text(const Shape& sizes) {
    std::string result;
    for (int64_t size : sizes) result += (result.empty() ? "" : ", ") + (size == kAny ? "*" : std::to_string(size));
    return "[" + result + "]";
  }

  [[noreturn]] void fail(const std::string& wanted, const std::string& found) const {
    throw std::invalid_argument(std::string(name_) + " must " + wanted + ", not " + found);
  }

  int64_t product(size_t dimensions) const {
    int64_t result = 1;
    for (size_t i = 0; i < dimensions; ++i) result *= shape[i];
    return result;
  }

  void read_layout() {
    shape = numbers(object.attr(torch().shape));
    strides = numbers(object.attr(torch().stride)());
    data_ = reinterpret_cast<void*>(nb::cast<uintptr_t>(object.attr(torch().data_ptr)()));
    if (!data_ && size()) fail("have storage", "a null pointer");
  }

  void make_contiguous() {
    object = object.attr("contiguous")();
    read_layout();
  }
};
