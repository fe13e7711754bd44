// Checks arguments, allocates results and calls the kernels of the chosen instruction set.
#include <cstring>

#include "arguments.h"

namespace {

// Those this CPU can run, the fastest first.
std::vector<std::pair<std::string, const Kernels*>> supported() {
  std::vector<std::pair<std::string, const Kernels*>> result;
#ifdef __x86_64__
  __builtin_cpu_init();
#ifdef HAS_AVX512_BF16
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw"))
    result.emplace_back("avx512_bf16", &avx512_bf16_kernels);
#endif
  if (__builtin_cpu_supports("avx512f")) result.emplace_back("avx512", &avx512_kernels);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) result.emplace_back("avx2", &avx2_kernels);
#endif
  result.emplace_back("portable", &portable_kernels);
  return result;
}

const Kernels* active = supported().front().second;

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& entry : supported()) names.push_back(entry.first);
  return names;
}

void use_instruction_set(const std::string& wanted) {
  for (const auto& [name, kernels] : supported())
    if (name == wanted) return void(active = kernels);
  throw std::invalid_argument("this CPU has no instruction set named " + wanted);
}

bool exact_in_bf16(Matrix weight) {
  if (weight.col_stride != 1) weight = weight.transposed();
  uint32_t seen = 0;
  for (int64_t i = 0; i < weight.rows && !(seen & 0xffff); ++i)
    for (int64_t j = 0; j < weight.cols; ++j) {
      uint32_t bits;
      std::memcpy(&bits, weight.at(i, j).address, sizeof bits);
      seen |= bits;
    }
  return !(seen & 0xffff);
}

// The weight gives the outputs from `first` on.
PackedWeight pack_weight(nb::handle tensor, int64_t first) {
  const Tensor weight = operand(tensor, "weight", {kAny, kAny});
  require(weight.size() > 0, "weight must not be empty");
  const Kernels* kernels = active;
  const bool bf16 = weight.bf16() || exact_in_bf16(weight.matrix());
  Packed layout{nullptr, weight.shape[1], first + weight.shape[0], first, bf16};
  const Tensor storage = Tensor::empty({kernels->packed_floats(layout)});
  layout.data = storage.data();
  launch(kernels->pack, weight.matrix().transposed(), layout);
  return {kernels, layout, storage.object};
}

nb::handle checked_type(nb::handle dtype) {
  require(dtype.is(torch().float32) || dtype.is(torch().bfloat16), "dtype must be torch.float32 or torch.bfloat16");
  return dtype;
}

PackedLora pack_lora(nb::handle a, nb::handle b, const Shape& splits, double scale, nb::handle dtype) {
  require(!splits.empty(), "splits must not be empty");
  const Tensor up(b, "b", torch().float32, {kAny, kAny});
  const Tensor down(a, "a", torch().float32, {int64_t(splits.size()) * up.shape[1], kAny});
  const nb::object scaled = (b.attr("detach")() * nb::float_(scale)).attr("to")(checked_type(dtype));
  PackedLora lora{pack_weight(a.attr("detach")().attr("to")(dtype), 0), dtype.is(torch().bfloat16), {}, {}};
  int64_t first = 0;
  for (int64_t size : splits) {
    require(size > 0 && size <= up.shape[0] - first, "splits must be positive and add up to the rows of b");
    const int64_t zeros = first % kWidestPanel;
    nb::object rows = scaled.attr("narrow")(0, first, size);
    if (zeros) rows = torch().module.attr("constant_pad_nd")(rows, nb::make_tuple(0, 0, zeros, 0));
    const PackedWeight part = pack_weight(rows, first - zeros);
    lora.ups.push_back(part.layout);
    lora.storages.push_back(part.storage);
    first += size;
  }
  require(first == up.shape[0], "splits must be positive and add up to the rows of b");
  return lora;
}

// The output, and the low-rank product if it is kept.
nb::tuple linear(nb::handle x_in, const PackedWeight& weight, nb::handle bias_in,
                 const std::vector<const PackedLora*>& packed, nb::handle choices_in, nb::handle dtype, bool keep_low) {
  const Packed& layout = weight.layout;
  const Tensor x = operand(x_in, "x", {kAny, layout.depth});
  std::optional<Tensor> bias, low;
  if (!bias_in.is_none()) bias = floats(bias_in, "bias", {layout.cols});
  std::vector<Lora> loras;
  for (const PackedLora* lora : packed) loras.push_back(checked_lora(lora, weight, x.bf16()));
  const std::optional<Tensor> choices = checked_choices(choices_in, x.shape[0], loras.size());
  require(!keep_low || (loras.size() == 1 && !choices), "the low-rank product needs one adapter for all rows");
  if (keep_low) low = Tensor::empty({x.shape[0], loras[0].down.cols}, x.dtype);
  const Tensor out = Tensor::empty({x.shape[0], layout.cols}, dtype.is_none() ? x.dtype : checked_type(dtype));
  launch(weight.kernels->linear,
         Linear{x.matrix(), layout, bias ? bias->data() : nullptr, loras.data(), int64_t(loras.size()),
                data_or_null(choices), out.matrix(), low ? low->matrix() : Matrix{}});
  return nb::make_tuple(out.object, low ? low->object : nb::none());
}

bool may_overlap(Matrix a, Matrix b) {
  if (!(a.rows && a.cols && b.rows && b.cols)) return false;
  const auto end = [](Matrix x) { return (x.at(x.rows - 1, x.cols - 1) + 1).address; };
  return a.data.address < end(b) && b.data.address < end(a);
}

bool has_dense_rows(Matrix out) {
  return (out.cols == 1 || out.col_stride == 1) && (out.rows == 1 || out.row_stride >= out.cols);
}

nb::object matmul(nb::handle a_in, nb::handle b_in, nb::handle out_in, bool accumulate) {
  const Tensor a = operand(a_in, "a", {kAny, kAny}), b = operand(b_in, "b", {a.shape[1], kAny});
  require(!accumulate || !out_in.is_none(), "accumulate needs out");
  const Shape shape{a.shape[0], b.shape[1]};
  const Tensor out = out_in.is_none() ? Tensor::empty(shape) : Tensor(out_in, "out", torch().float32, shape);
  if (out.size() == 0) return out.object;
  require(!may_overlap(out.matrix(), a.matrix()) && !may_overlap(out.matrix(), b.matrix()),
          "out must not overlap a or b");
  const Matrix to = out.matrix();
  if (has_dense_rows(to)) {
    launch(active->matmul, a.matrix(), b.matrix(), to, accumulate);
  } else {
    require(has_dense_rows(to.transposed()), "out must have contiguous, separate rows or columns");
    launch(active->matmul, b.matrix().transposed(), a.matrix().transposed(), to.transposed(), accumulate);
  }
  return out.object;
}

nb::object decode_attention(nb::handle q_in, nb::handle k_in, nb::handle v_in, nb::handle table_in,
                            nb::handle lengths_in, nb::handle table_rows_in, float scale, std::optional<float> softcap,
                            std::optional<int64_t> window) {
  const Tensor q = numbers(q_in, "q", {kAny, kAny, kAny});
  const Tensor k = numbers(k_in, "k_cache", {kAny, kAny, q.shape[2]}), v = dense(v_in, "v_cache", k.dtype, k.shape);
  std::optional<Tensor> table_rows;
  if (!table_rows_in.is_none()) table_rows = dense(table_rows_in, "table_rows", torch().int32, {q.shape[0]});
  const Tensor table = dense(table_in, "table", torch().int32, {table_rows ? kAny : q.shape[0], kAny});
  const Tensor lengths = dense(lengths_in, "lengths", torch().int32, {q.shape[0]});
  require(k.shape[1] > 0 && q.shape[1] % k.shape[1] == 0, "query heads must be a multiple of the cache's heads");
  const Tensor out = Tensor::empty(q.shape, q.dtype);
  const Attention in{q.heads(),
                     k.heads(),
                     v.heads(),
                     {table.strided<int32_t>(), data_or_null(table_rows), lengths.data<int32_t>()},
                     checked_window(window),
                     scale,
                     checked_softcap(softcap),
                     out.pointer()};
  check_slots(in.paths, in.q.tokens, in.window, in.k.tokens);
  launch(active->decode_attention, in);
  return out.object;
}

Tensor table_of(nb::handle layout, const char* name, const Shape& shape) {
  return dense(nb::object(layout.attr(name)), name, torch().int32, shape);
}

void check_tiles(const TreeAttention& in) {
  std::vector<std::pair<int32_t, int32_t>> tiles;
  for (int64_t i = 0; i < in.tiles.rows; ++i) tiles.emplace_back(*in.tiles.at(i, 0), *in.tiles.at(i, 1));
  std::sort(tiles.begin(), tiles.end());
  int64_t covered = 0;
  for (const auto& [first, stop] : tiles) {
    require(first == covered && stop > first, "query_tiles must hold each row once");
    covered = stop;
  }
  require(covered == in.q.tokens, "query_tiles must hold each row once");
}

void check_paths(const TreeAttention& in, int64_t entries) {
  for (int64_t row = 0; row < in.q.tokens; ++row) {
    const int64_t start = in.path_starts[row], depth = in.positions[row];
    require(row < in.ends[row] && in.ends[row] <= in.q.tokens, "ends must lie after their rows and within q");
    require(start >= 0 && depth >= 0 && start + depth < entries, "a row's path must lie within path_addresses");
    const int64_t checked = row && start == in.path_starts[row - 1] ? in.positions[row - 1] : 0;
    for (int64_t p = checked; p < depth; ++p) {
      const int32_t address = in.path_addresses[start + p];
      require(address < in.k.tokens && ~address < in.k_cache.tokens,
              "path_addresses names a key outside k or the cache");
    }
  }
}

// Checked, and holding any copies that the kernels read.
struct TreeArguments {
  const Tensor q, k, v, k_cache, v_cache, positions, ends, path_starts, path_addresses, path_ends, tiles;
  TreeAttention in;

  TreeArguments(nb::handle q_in, nb::handle k_in, nb::handle v_in, nb::handle context, nb::handle layout, float scale,
                std::optional<float> softcap, std::optional<int64_t> window)
      : q(numbers(q_in, "q", {kAny, kAny, kAny})),
        k(dense(k_in, "k", q.dtype, {q.shape[0], kAny, q.shape[2]})),
        v(dense(v_in, "v", q.dtype, k.shape)),
        k_cache(context.is_none() ? Tensor::empty({0, k.shape[1], k.shape[2]})
                                  : dense(nb::object(context[0]), "k_cache", q.dtype, {kAny, k.shape[1], k.shape[2]})),
        v_cache(context.is_none() ? k_cache : dense(nb::object(context[1]), "v_cache", q.dtype, k_cache.shape)),
        positions(table_of(layout, "positions", {q.shape[0]})),
        ends(table_of(layout, "ends", positions.shape)),
        path_starts(table_of(layout, "path_starts", positions.shape)),
        path_addresses(table_of(layout, "path_addresses", {kAny})),
        path_ends(table_of(layout, "path_ends", path_addresses.shape)),
        tiles(table_of(layout, "query_tiles", {kAny, 2})) {
    require(k.shape[1] > 0 && q.shape[1] % k.shape[1] == 0, "query heads must be a multiple of k's heads");
    in = {q.heads(),
          k.heads(),
          v.heads(),
          k_cache.heads(),
          v_cache.heads(),
          positions.data<int32_t>(),
          ends.data<int32_t>(),
          path_starts.data<int32_t>(),
          path_addresses.data<int32_t>(),
          path_ends.data<int32_t>(),
          tiles.strided<int32_t>(),
          int32_t(std::min<int64_t>(checked_window(window), INT32_MAX)),
          scale,
          checked_softcap(softcap)};
    check_tiles(in);
    check_paths(in, path_addresses.size());
  }
};

nb::tuple tree_attention(nb::handle q, nb::handle k, nb::handle v, nb::handle context, nb::handle layout, float scale,
                         std::optional<float> softcap, std::optional<int64_t> window) {
  const TreeArguments tree(q, k, v, context, layout, scale, softcap, window);
  const Tensor out = Tensor::empty(tree.q.shape, tree.q.dtype);
  const Tensor lse = Tensor::empty({tree.q.shape[0], tree.q.shape[1]});
  launch(active->tree_attention, tree.in, out.pointer(), lse.data());
  return nb::make_tuple(out.object, lse.object);
}

nb::tuple tree_attention_backward(nb::handle d_out_in, nb::handle out_in, nb::handle lse_in, nb::handle q, nb::handle k,
                                  nb::handle v, nb::handle context, nb::handle layout, float scale,
                                  std::optional<float> softcap, std::optional<int64_t> window) {
  const TreeArguments tree(q, k, v, context, layout, scale, softcap, window);
  const Shape& shape = tree.q.shape;
  const nb::handle dtype = tree.q.dtype;
  const Tensor d_out = dense(d_out_in, "d_out", dtype, shape), out = dense(out_in, "out", dtype, shape);
  const Tensor lse = floats(lse_in, "lse", {shape[0], shape[1]});
  const Tensor dq = Tensor::empty(shape, dtype);
  const Tensor dk = Tensor::empty(tree.k.shape, dtype), dv = Tensor::empty(tree.k.shape, dtype);
  launch(active->tree_attention_backward, tree.in,
         TreeGradients{d_out.heads(), out.heads(), lse.strided<float>(), dq.pointer(), dk.pointer(), dv.pointer()});
  return nb::make_tuple(dq.object, dk.object, dv.object);
}

// From one number, or a tensor with one for each row.
std::vector<float> temperatures_of(nb::handle temperature, int64_t rows) {
  const auto checked = [](float value) {
    return require(std::isfinite(value) && value >= 0, "temperature must be finite and not negative"), value;
  };
  const bool one = !nb::isinstance(temperature, torch().tensor) || nb::cast<int>(temperature.attr("ndim")) == 0;
  if (float value; one && nb::try_cast(temperature, value)) return std::vector<float>(rows, checked(value));
  const Tensor each = floats(temperature, "temperature", {rows});
  std::for_each(each.data(), each.data() + rows, checked);
  return {each.data(), each.data() + rows};
}

nb::tuple sample(nb::handle logits_in, nb::handle uniform_in, nb::handle temperature,
                 std::optional<float> softcap) {
  const Tensor logits = floats(logits_in, "logits", {kAny, kAny});
  const Tensor uniform = floats(uniform_in, "uniform", {logits.shape[0]});
  require(logits.shape[1] > 0, "logits must have a column");
  const std::vector<float> temperatures = temperatures_of(temperature, logits.shape[0]);
  require(std::all_of(uniform.data(), uniform.data() + uniform.size(), [](float u) { return u >= 0 && u <= 1; }),
          "uniform must lie between 0 and 1");
  const Tensor tokens = Tensor::empty(uniform.shape, torch().int64), logp = Tensor::empty(uniform.shape);
  launch(active->sample, Sampling{logits.strided<float>(), uniform.data(), temperatures.data(),
                                  checked_softcap(softcap), tokens.data<int64_t>(), logp.data()});
  return nb::make_tuple(tokens.object, logp.object);
}

// A matrix that a kernel writes in place, so that a copy would not do.
Matrix writable(nb::handle tensor, const char* name, nb::handle dtype, const Shape& shape) {
  const Matrix matrix = Tensor(tensor, name, dtype, shape).matrix();
  if (matrix.rows && matrix.cols && !has_dense_rows(matrix))
    throw std::invalid_argument(std::string(name) + " must have contiguous, separate rows");
  return matrix;
}

void absorb(nb::handle logits_in, nb::handle columns_in, nb::handle softmax, nb::handle mix, nb::handle total,
            float temperature, std::optional<float> softcap) {
  const Matrix logits = writable(logits_in, "logits", torch().float32, {kAny, kAny});
  const Tensor columns = dense(columns_in, "columns", torch().int64, {logits.rows});
  launch(active->absorb,
         Absorb{logits, columns.data<int64_t>(), writable(softmax, "softmax", torch().float32, {5, logits.rows}),
                mix.is_none() ? Matrix{} : writable(mix, "mix", float_type(mix), {logits.rows, logits.cols}),
                total.is_none() ? Matrix{} : writable(total, "total", torch().float32, {logits.rows, kAny}),
                temperature, checked_softcap(softcap)});
}

nb::object rotary(nb::handle x_in, nb::handle cos_in, nb::handle sin_in) {
  const Tensor x = numbers(x_in, "x", {kAny, kAny, kAny});
  require(x.shape[2] % 2 == 0, "the head size must be even");
  const Tensor cos = floats(cos_in, "cos", {x.shape[0], x.shape[2] / 2}), sin = floats(sin_in, "sin", cos.shape);
  const Tensor out = Tensor::empty(x.shape, x.dtype);
  launch(active->rotary, x.heads(), cos.strided<float>(), sin.strided<float>(), out.pointer());
  return out.object;
}

nb::object rms_norm(nb::handle x_in, nb::handle weight_in, float eps, float offset) {
  const Tensor x = number_rows(x_in, "x"), weight = numbers(weight_in, "weight", {x.shape.back()});
  const Tensor out = Tensor::empty(x.shape, x.dtype);
  launch(active->rms_norm, Norm{x.rows(), weight.pointer(), eps, offset}, out.pointer());
  return out.object;
}

nb::object rms_norm_backward(nb::handle grad_in, nb::handle x_in, nb::handle weight_in, float eps, float offset) {
  const Tensor x = number_rows(x_in, "x"), weight = numbers(weight_in, "weight", {x.shape.back()});
  const Tensor grad = Tensor(grad_in, "grad", x.dtype, x.shape).with_even_rows();
  const Tensor out = Tensor::empty(x.shape, x.dtype);
  launch(active->rms_norm_backward, Norm{x.rows(), weight.pointer(), eps, offset},
         NormGradients{grad.rows(), {}, out.pointer(), {}});
  return out.object;
}

nb::tuple add_norm(nb::handle stream_in, nb::handle update_in, nb::handle weight_in, float eps, float offset) {
  const Tensor stream = floats(stream_in, "stream", {kAny, kAny}), update = numbers(update_in, "update", stream.shape);
  const Tensor weight = numbers(weight_in, "weight", {stream.shape[1]});
  const Tensor sum = Tensor::empty(stream.shape), out = Tensor::empty(stream.shape, update.dtype);
  launch(active->add_norm, Norm{stream.matrix(), weight.pointer(), eps, offset}, update.matrix(), sum.pointer(),
         out.pointer());
  return nb::make_tuple(sum.object, out.object);
}

nb::tuple add_norm_backward(nb::handle grad_sum_in, nb::handle grad_in, nb::handle sum_in, nb::handle weight_in,
                            float eps, float offset) {
  const Tensor sum = floats(sum_in, "total", {kAny, kAny}), weight = numbers(weight_in, "weight", {sum.shape[1]});
  const Tensor grad_sum = floats(grad_sum_in, "grad_total", sum.shape), grad = numbers(grad_in, "grad", sum.shape);
  const Tensor d_stream = Tensor::empty(sum.shape);
  const Tensor d_update = grad.bf16() ? Tensor::empty(sum.shape, grad.dtype) : d_stream;
  const Pointer copy = grad.bf16() ? d_update.pointer() : Pointer{};
  launch(active->rms_norm_backward, Norm{sum.matrix(), weight.pointer(), eps, offset},
         NormGradients{grad.matrix(), grad_sum.matrix(), d_stream.pointer(), copy});
  return nb::make_tuple(d_stream.object, d_update.object);
}

Shape gated_shape(Shape shape) {
  require(shape.back() % 2 == 0, "gate_up must have an even width");
  shape.back() /= 2;
  return shape;
}

nb::object gated(nb::handle gate_up_in, const std::string& kind) {
  const Tensor gate_up = number_rows(gate_up_in, "gate_up");
  const Tensor out = Tensor::empty(gated_shape(gate_up.shape), gate_up.dtype);
  launch(active->gated, gate_up.rows(), activation(kind), out.pointer());
  return out.object;
}

nb::object gated_backward(nb::handle grad_in, nb::handle gate_up_in, const std::string& kind) {
  const Tensor gate_up = number_rows(gate_up_in, "gate_up");
  const Tensor grad = Tensor(grad_in, "grad", gate_up.dtype, gated_shape(gate_up.shape)).with_even_rows();
  const Tensor out = Tensor::empty(gate_up.shape, gate_up.dtype);
  launch(active->gated_backward, gate_up.rows(), grad.rows(), activation(kind), out.pointer());
  return out.object;
}

}  // namespace

void bind_cpu(nb::module_& module) {
  using namespace nb::literals;
  torch();  // imports now, so that no thread waits for the GIL while it holds the static's lock
  nb::class_<PackedWeight>(module, "PackedWeight")
      .def_prop_ro("shape", [](const PackedWeight& w) { return nb::make_tuple(w.layout.cols, w.layout.depth); })
      .def_prop_ro("dtype", [](const PackedWeight& w) { return w.layout.bf16 ? torch().bfloat16 : torch().float32; });
  nb::class_<PackedLora>(module, "PackedLora");
  module.def("instruction_sets", &instruction_sets);
  module.def("use_instruction_set", &use_instruction_set);
  module.def("has_bfloat16", [] { return active->dot_pairs; });
  module.def("pack_weight", [](nb::handle weight) { return pack_weight(weight, 0); });
  module.def("pack_lora", &pack_lora);
  module.def("linear", &linear, "x"_a, "packed"_a, "bias"_a.none(), "loras"_a, "choices"_a.none(),
             "dtype"_a.none(), "keep_low"_a);
  module.def("matmul", &matmul, "a"_a, "b"_a, "out"_a.none(), "accumulate"_a);
  module.def("decode_attention", &decode_attention, "q"_a, "k_cache"_a, "v_cache"_a, "table"_a, "lengths"_a,
             "table_rows"_a.none(), "scale"_a, "softcap"_a.none(), "window"_a.none());
  module.def("tree_attention", &tree_attention, "q"_a, "k"_a, "v"_a, "context"_a.none(), "layout"_a, "scale"_a,
             "softcap"_a.none(), "window"_a.none());
  module.def("tree_attention_backward", &tree_attention_backward, "d_out"_a, "out"_a, "lse"_a, "q"_a, "k"_a, "v"_a,
             "context"_a.none(), "layout"_a, "scale"_a, "softcap"_a.none(), "window"_a.none());
  module.def("sample", &sample, "logits"_a, "uniform"_a, "temperature"_a, "softcap"_a.none());
  module.def("absorb", &absorb, "logits"_a, "columns"_a, "softmax"_a, "mix"_a.none(), "total"_a.none(), "temperature"_a,
             "softcap"_a.none());
  module.def("rotary", &rotary);
  module.def("rms_norm", &rms_norm);
  module.def("rms_norm_backward", &rms_norm_backward);
  module.def("add_norm", &add_norm);
  module.def("add_norm_backward", &add_norm_backward);
  module.def("gated", &gated);
  module.def("gated_backward", &gated_backward);
}
