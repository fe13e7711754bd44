// What the bindings share: packed operands, checks of arguments, and the call of a kernel.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "kernels.h"
#include "tensor.h"

// Runs a kernel on torch's number of threads, without the GIL.
template <class Kernel, class... Arguments>
void launch(Kernel kernel, const Arguments&... arguments) {
  const int threads = nb::cast<int>(torch().get_num_threads());
  nb::gil_scoped_release unlocked;
  kernel(arguments..., threads);
}

inline Tensor dense(nb::handle tensor, const char* name, nb::handle dtype, const Shape& shape) {
  return Tensor(tensor, name, dtype, shape).with_dense_rows();
}

inline Tensor floats(nb::handle tensor, const char* name, const Shape& shape) {
  return dense(tensor, name, torch().float32, shape);
}

// These three take fp32 or bf16.
inline Tensor numbers(nb::handle tensor, const char* name, const Shape& shape) {
  return dense(tensor, name, float_type(tensor), shape);
}

inline Tensor number_rows(nb::handle tensor, const char* name) {
  return Tensor(tensor, name, float_type(tensor)).with_even_rows();
}

inline Tensor operand(nb::handle tensor, const char* name, const Shape& shape) {
  return Tensor(tensor, name, float_type(tensor), shape).with_dense_lines();
}

inline float checked_softcap(std::optional<float> softcap) {
  require(!softcap || (std::isnormal(*softcap) && *softcap > 0), "softcap must be positive and finite");
  return softcap.value_or(0);
}

struct PackedWeight {
  const Kernels* kernels;  // the layout is theirs
  Packed layout;
  nb::object storage;
};

struct PackedLora {
  PackedWeight down;
  bool bf16;
  std::vector<Packed> ups;
  std::vector<nb::object> storages;
};

inline Lora checked_lora(const PackedLora* lora, const PackedWeight& weight, bool bf16) {
  require(lora, "lora must not hold None");
  require(lora->down.layout.depth == weight.layout.depth && lora->ups.back().cols == weight.layout.cols,
          "lora must have the weight's input and output sizes");
  require(lora->down.kernels == weight.kernels, "lora and the weight must be packed for one instruction set");
  require(lora->bf16 || !bf16, "lora must be packed in bfloat16, since x is");
  return {lora->down.layout, lora->ups.data(), int64_t(lora->ups.size())};
}

inline std::optional<Tensor> checked_choices(nb::handle choices_in, int64_t rows, int64_t loras) {
  if (choices_in.is_none()) return require(loras <= 1, "several adapters need choices"), std::nullopt;
  const Tensor choices = dense(choices_in, "choices", torch().int32, {rows});
  const int32_t* first = choices.data<int32_t>();
  require(std::all_of(first, first + rows, [=](int32_t choice) { return choice >= -1 && choice < loras; }),
          "choices must be -1 or the index of an adapter");
  return choices;
}

inline const int32_t* data_or_null(const std::optional<Tensor>& indices) {
  return indices ? indices->data<int32_t>() : nullptr;
}

inline int64_t checked_window(std::optional<int64_t> window) {
  require(!window || *window > 0, "window must be positive");
  return window.value_or(INT64_MAX);
}

inline void check_slots(const Paths& paths, int64_t rows, int64_t window, int64_t pool_size) {
  for (int64_t row = 0; row < rows; ++row) {
    const int32_t length = paths.lengths[row];
    require(length >= 0 && length <= paths.table.cols, "lengths must lie between 0 and the table's width");
    require(!paths.table_rows || (paths.table_rows[row] >= 0 && paths.table_rows[row] < paths.table.rows),
            "table_rows names a row outside the table");
    const int32_t* slots = paths.slots(row);
    int32_t lowest = 0, highest = -1;
    for (int64_t p = paths.first_seen(row, window); p < length; ++p)
      lowest = std::min(lowest, slots[p]), highest = std::max(highest, slots[p]);
    require(lowest >= 0 && highest < pool_size, "table names a slot outside the cache");
  }
}

inline Activation activation(const std::string& kind) {
  if (kind == "silu") return Activation::silu;
  if (kind == "gelu_tanh") return Activation::gelu_tanh;
  throw std::invalid_argument("kind must be silu or gelu_tanh, not " + kind);
}
