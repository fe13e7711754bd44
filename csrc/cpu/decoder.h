// A decode pass through all layers. At a few rows a call from Python for each op would take as long as its weights.
#pragma once

#include <memory>

#include "attention.h"
#include "gemm.h"
#include "kernels.h"
#include "pointwise.h"

namespace {

// The ops and their order are those of binac_fast's `Layer`, and so are the results, to the bit.
class DecodeLayer {
 public:
  static int64_t floats(const Decode& in, const Layer& layer) { return in.x.rows * widest(layer) * 2; }

  DecodeLayer(const Decode& in, const LayerPass& pass, float* memory, int threads)
      : in(in),
        pass(pass),
        layer(*pass.layer),
        threads(threads),
        projected(memory, in.x.data.bf16),
        mixed(memory + in.x.rows * widest(layer), in.x.data.bf16) {}

  void run() const {
    add_to_stream(project(kOut, attend(project(kQkv, in.x))), layer.attention_norms);
    const Matrix gate_up = project(kGateUp, in.x);
    gated(gate_up, layer.activation, mixed, threads);
    add_to_stream(project(kDown, dense(mixed, gate_up.cols / 2)), layer.mlp_norms);
  }

 private:
  const Decode& in;
  const LayerPass& pass;
  const Layer& layer;
  const int threads;
  const Pointer projected, mixed;  // a projection's output, and the input of the next

  static int64_t widest(const Layer& layer) {
    int64_t cols = 0;
    for (const Packed& weight : layer.weights) cols = std::max(cols, weight.cols);
    return round_up(cols, kLineFloats);
  }

  Matrix dense(Pointer data, int64_t cols) const { return {data, in.x.rows, cols, cols, 1}; }
  Norm norm(Matrix x, Pointer weight) const { return {x, weight, layer.eps, layer.offset}; }

  Matrix project(Projection which, Matrix x) const {
    const Matrix out = dense(projected, layer.weights[which].cols);
    linear({x, layer.weights[which], layer.biases[which], pass.loras[which], in.lora_count, in.choices, out, {}},
           threads);
    return out;
  }

  // The norms and the rotation work in place.
  Matrix attend(Matrix qkv) const {
    const int64_t size = pass.k.size, heads = layer.heads, kv_heads = pass.k.heads;
    const Heads q_and_k{qkv.data, qkv.rows, heads + kv_heads, size, qkv.cols, size};
    for (int64_t row = 0; row < qkv.rows; ++row) {
      const Pointer q = qkv.at(row, 0), k = q + heads * size, v = k + kv_heads * size;
      if (layer.q_norm.address) {
        rms_norm(norm({q, heads, size, size, 1}, layer.q_norm), q, 1);
        rms_norm(norm({k, kv_heads, size, size, 1}, layer.k_norm), k, 1);
      }
      rotate_token(q_and_k, pass.cos, pass.sin, row, q);
      for (int64_t head = 0; head < kv_heads; ++head) {
        convert(k + head * size, pass.k.at(in.slots[row], head), size);
        convert(v + head * size, pass.v.at(in.slots[row], head), size);
      }
    }
    const Heads q{qkv.data, qkv.rows, heads, size, qkv.cols, size};
    decode_attention({q, pass.k, pass.v, in.paths, layer.window, layer.scale, layer.softcap, mixed}, threads);
    return dense(mixed, heads * size);
  }

  void add_to_stream(Matrix update, const SumNorms& norms) const {
    if (norms.update.address) rms_norm(norm(update, norms.update), update.data, threads);
    add_norm(norm(in.stream, norms.sum), update, in.stream.data, in.x.data, threads);
  }
};

void decode_layers(const Decode& in, int threads) {
  int64_t floats = 0;
  for (int64_t i = 0; i < in.layers; ++i) floats = std::max(floats, DecodeLayer::floats(in, *in.passes[i].layer));
  const std::unique_ptr<Line[]> memory(new Line[floats / kLineFloats]);  // the ops use the scratch memory themselves
  for (int64_t i = 0; i < in.layers; ++i)
    DecodeLayer(in, in.passes[i], reinterpret_cast<float*>(memory.get()), threads).run();
}

}  // namespace
