// Checks the layers of a decoder once, and the inputs of each decode pass through them.
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>

#include <array>

#include "arguments.h"

namespace {

using Pair = std::pair<nb::handle, nb::handle>;

struct PackedLayer {
  Layer layer;
  std::array<PackedWeight, kProjections> weights;
  int64_t hidden, kv_heads, head_size;
  std::vector<Tensor> constants;  // the biases and norms that `layer` points to

  Pointer keep(nb::handle tensor, const char* name, nb::handle dtype, int64_t size) {
    return tensor.is_none() ? Pointer{} : constants.emplace_back(dense(tensor, name, dtype, {size})).pointer();
  }

  Pointer keep_norm(nb::handle tensor, int64_t size) { return keep(tensor, "a norm", float_type(tensor), size); }

  SumNorms keep_norms(const Pair& norms) {
    require(!norms.first.is_none(), "each residual sum needs a norm");
    return {keep_norm(norms.first, hidden), keep_norm(norms.second, hidden)};
  }
};

PackedLayer pack_layer(const std::array<PackedWeight, kProjections>& weights, nb::handle biases, nb::handle norms,
                       int64_t heads, int64_t kv_heads, const std::string& kind, float eps, float offset, float scale,
                       std::optional<float> softcap, std::optional<int64_t> window) {
  const Packed &qkv = weights[kQkv].layout, &out = weights[kOut].layout;
  const Packed &gate_up = weights[kGateUp].layout, &down = weights[kDown].layout;
  require(heads > 0 && kv_heads > 0 && heads % kv_heads == 0, "heads must be a multiple of kv_heads");
  PackedLayer packed{{}, weights, qkv.depth, kv_heads, out.depth / heads, {}};
  require(packed.head_size % 2 == 0, "the head size must be even");
  require(out.depth == heads * packed.head_size && qkv.cols == (heads + 2 * kv_heads) * packed.head_size &&
              out.cols == packed.hidden && gate_up.depth == packed.hidden && gate_up.cols == 2 * down.depth &&
              down.cols == packed.hidden,
          "the weights must have the sizes of one layer");
  Layer& layer = packed.layer;
  for (int i = 0; i < kProjections; ++i) {
    require(weights[i].kernels == weights[0].kernels, "the weights must be packed for one instruction set");
    layer.weights[i] = weights[i].layout;
    layer.biases[i] = packed.keep(nb::object(biases[i]), "bias", torch().float32, weights[i].layout.cols).floats();
  }
  const auto pair = [&](int i) { return Pair{nb::object(norms[2 * i]), nb::object(norms[2 * i + 1])}; };
  require(pair(0).first.is_none() == pair(0).second.is_none(), "q and k must both have a norm, or neither");
  layer.q_norm = packed.keep_norm(pair(0).first, packed.head_size);
  layer.k_norm = packed.keep_norm(pair(0).second, packed.head_size);
  layer.attention_norms = packed.keep_norms(pair(1)), layer.mlp_norms = packed.keep_norms(pair(2));
  layer.heads = heads, layer.activation = activation(kind), layer.eps = eps, layer.offset = offset;
  layer.scale = scale, layer.softcap = checked_softcap(softcap), layer.window = checked_window(window);
  return packed;
}

Heads checked_pool(nb::handle pool, nb::handle dtype, const PackedLayer& layer) {
  const Tensor checked(pool, "a pool", dtype, {kAny, layer.kv_heads, layer.head_size});
  require(checked.strides[2] == 1, "a pool's last dimension must be contiguous");
  return checked.heads();
}

using LayerLoras = std::array<std::vector<const PackedLora*>, kProjections>;

nb::object decode_layers(const std::vector<const PackedLayer*>& layers, const std::vector<LayerLoras>& packed_loras,
                         nb::handle choices_in, nb::handle stream_in, nb::handle x_in, const std::vector<Pair>& angles,
                         const std::vector<Pair>& pools, nb::handle slots_in, nb::handle table_in,
                         nb::handle lengths_in) {
  const size_t count = layers.size();
  require(count && std::count(layers.begin(), layers.end(), nullptr) == 0, "layers must hold a layer, and no None");
  require(packed_loras.size() == count && angles.size() == count && pools.size() == count,
          "loras, angles and pools must have an entry for each layer");
  const Tensor x = numbers(x_in, "x", {kAny, layers[0]->hidden}).copy();
  const Tensor stream = floats(stream_in, "stream", x.shape).copy();
  const int64_t rows = x.shape[0], lora_count = packed_loras[0][0].size();
  const std::optional<Tensor> choices = checked_choices(choices_in, rows, lora_count);
  const Tensor slots = dense(slots_in, "slots", torch().int32, {rows});
  const Tensor table = dense(table_in, "table", torch().int32, {rows, kAny});
  const Tensor lengths = dense(lengths_in, "lengths", torch().int32, {rows});
  const Kernels* kernels = layers[0]->weights[0].kernels;

  std::vector<LayerPass> passes(count);
  std::vector<Lora> loras;
  std::vector<Tensor> tables;  // cosines and sines, of which most layers have their neighbour's
  loras.reserve(count * kProjections * lora_count);
  int64_t window = 0, pool_size = INT64_MAX;
  for (size_t i = 0; i < count; ++i) {
    const PackedLayer& layer = *layers[i];
    require(layer.hidden == x.shape[1] && layer.head_size == layers[0]->head_size &&
                layer.weights[0].kernels == kernels,
            "the layers must have one hidden size, head size and instruction set");
    if (i == 0 || !angles[i].first.is(angles[i - 1].first) || !angles[i].second.is(angles[i - 1].second))
      for (nb::handle half : {angles[i].first, angles[i].second})
        tables.push_back(floats(half, "angles", {rows, layer.head_size / 2}));
    LayerPass& pass = passes[i] = {&layer.layer,
                                   {},
                                   tables.end()[-2].strided<float>(),
                                   tables.back().strided<float>(),
                                   checked_pool(pools[i].first, x.dtype, layer),
                                   checked_pool(pools[i].second, x.dtype, layer)};
    for (int p = 0; p < kProjections; ++p) {
      require(int64_t(packed_loras[i][p].size()) == lora_count, "each projection must have the same number of loras");
      pass.loras[p] = loras.data() + loras.size();
      for (const PackedLora* lora : packed_loras[i][p]) loras.push_back(checked_lora(lora, layer.weights[p], x.bf16()));
    }
    window = std::max(window, layer.layer.window), pool_size = std::min({pool_size, pass.k.tokens, pass.v.tokens});
  }

  const Paths paths{table.strided<int32_t>(), nullptr, lengths.data<int32_t>()};
  const Decode in{passes.data(), int64_t(count),        stream.matrix(),       x.matrix(),
                  lora_count,    data_or_null(choices), slots.data<int32_t>(), paths};
  require(std::all_of(in.slots, in.slots + rows, [=](int32_t slot) { return slot >= 0 && slot < pool_size; }),
          "slots names a slot outside the cache");
  check_slots(paths, rows, window, pool_size);
  launch(kernels->decode_layers, in);
  return x.object;
}

}  // namespace

void bind_decoder(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<PackedLayer>(module, "PackedLayer");
  module.def("pack_layer", &pack_layer, "weights"_a, "biases"_a, "norms"_a, "heads"_a, "kv_heads"_a, "kind"_a, "eps"_a,
             "offset"_a, "scale"_a, "softcap"_a.none(), "window"_a.none());
  module.def("decode_layers", &decode_layers);
}
