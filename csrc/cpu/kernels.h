// What one instruction set's kernels offer. They trust their arguments: bindings.cpp checks them.
#pragma once

#include <cstdint>

// To fp32 or bf16 numbers. The kernels widen what they load, compute in fp32, and round what they store.
struct Pointer {
  char* address = nullptr;
  bool bf16 = false;

  Pointer() = default;
  Pointer(float* floats) : address(reinterpret_cast<char*>(floats)) {}
  Pointer(void* address, bool bf16) : address(static_cast<char*>(address)), bf16(bf16) {}

  Pointer operator+(int64_t count) const { return {address + count * (bf16 ? 2 : 4), bf16}; }
  float* floats() const { return reinterpret_cast<float*>(address); }
  uint16_t* halves() const { return reinterpret_cast<uint16_t*>(address); }
};

template <class P>
struct Strided {
  P data;
  int64_t rows, cols, row_stride, col_stride;

  P at(int64_t row, int64_t col) const { return data + (row * row_stride + col * col_stride); }
  Strided transposed() const { return {data, cols, rows, col_stride, row_stride}; }
  Strided block(int64_t row, int64_t col, int64_t height, int64_t width) const {
    return {at(row, col), height, width, row_stride, col_stride};
  }
};
using Matrix = Strided<Pointer>;
using Floats = Strided<const float*>;
using Table = Strided<const int32_t*>;

constexpr int64_t kWidestPanel = 32;

// A right operand [depth, cols], laid out as [panel of columns][depth][panel width].
struct Packed {
  float* data;
  int64_t depth, cols;
  int64_t first;  // a multiple of kWidestPanel; the columns before it are zero, and are not stored
  bool bf16;
};

// Adds (x @ down)[:, p * rank : (p + 1) * rank] @ ups[p] to the output, for each part p.
struct Lora {
  Packed down;
  const Packed* ups;
  int64_t parts;

  int64_t rank() const { return down.cols / parts; }
};

// out = x @ weight + bias, plus the term of each row's adapter. If x is bf16, the adapters are too.
struct Linear {
  Matrix x;
  Packed weight;
  const float* bias;  // may be null
  const Lora* loras;
  int64_t lora_count;
  const int32_t* choices;  // each row's adapter, or -1 for none; if null, every row has the first
  Matrix out;
  Matrix low;  // receives x @ down, unless its data is null
};

// [tokens, heads, head size] with the last stride 1.
struct Heads {
  Pointer data;
  int64_t tokens, heads, size, token_stride, head_stride;

  Pointer at(int64_t token, int64_t head) const { return data + (token * token_stride + head * head_stride); }
};

// The cache slots of each query's positions.
struct Paths {
  Table table;
  const int32_t* table_rows;  // each query's row of the table; if null, its own
  const int32_t* lengths;

  const int32_t* slots(int64_t row) const { return table.at(table_rows ? table_rows[row] : row, 0); }
  int64_t first_seen(int64_t row, int64_t window) const { return lengths[row] > window ? lengths[row] - window : 0; }
};

struct Attention {
  Heads q, k, v;
  Paths paths;
  int64_t window;
  float scale, softcap;  // a softcap of 0 is none
  Pointer out;

  int64_t first_seen(int64_t row) const { return paths.first_seen(row, window); }
};

// The tables are those of TreeLayout, in attention/layout.py.
struct TreeAttention {
  Heads q, k, v, k_cache, v_cache;
  const int32_t *positions, *ends, *path_starts, *path_addresses, *path_ends;
  Table tiles;
  int32_t window;
  float scale, softcap;
};

struct TreeGradients {
  Heads d_out, out;
  Floats lse;
  Pointer dq, dk, dv;
};

struct Sampling {
  Floats logits;
  const float *uniform, *temperatures;
  float softcap;
  int64_t* tokens;
  float* logp;
};

// `mix` and `total` may have null data. Only `mix` may be bf16.
struct Absorb {
  Matrix logits;
  const int64_t* columns;
  Matrix softmax, mix, total;
  float temperature, softcap;
};

struct Norm {
  Matrix x;
  Pointer weight;
  float eps, offset;
};

// out = the gradient of x through the norm, plus `direct`. `copy` gets the same. Those two may have null data.
struct NormGradients {
  Matrix upstream, direct;
  Pointer out, copy;
};

enum class Activation { silu, gelu_tanh };
enum Projection { kQkv, kOut, kGateUp, kDown, kProjections };

// The weights of the norm after a residual sum, and of the one that the update may get before it.
struct SumNorms {
  Pointer sum, update;
};

// What is constant of a decoder's layer. It ends with the norm that the next one begins with.
struct Layer {
  Packed weights[kProjections];
  const float* biases[kProjections];
  Pointer q_norm, k_norm;  // may be null
  SumNorms attention_norms, mlp_norms;
  int64_t heads, window;
  Activation activation;
  float eps, offset, scale, softcap;
};

struct LayerPass {
  const Layer* layer;
  const Lora* loras[kProjections];
  Floats cos, sin;
  Heads k, v;  // the pools
};

// `stream` and its norm `x` are contiguous, and are overwritten by each layer.
struct Decode {
  const LayerPass* passes;
  int64_t layers;
  Matrix stream, x;
  int64_t lora_count;
  const int32_t *choices, *slots;
  Paths paths;
};

// Rows are dense, except that the operands of `pack`, `linear` and `matmul` may have dense columns instead. The last
// argument is the thread count.
struct Kernels {
  bool dot_pairs;  // whether bf16 operands are multiplied without being widened
  int64_t (*packed_floats)(const Packed&);
  void (*pack)(Matrix, const Packed&, int);
  void (*linear)(const Linear&, int);
  void (*matmul)(Matrix a, Matrix b, Matrix fp32_out, bool accumulate, int);
  void (*decode_attention)(const Attention&, int);
  void (*tree_attention)(const TreeAttention&, Pointer out, float* lse, int);
  void (*tree_attention_backward)(const TreeAttention&, const TreeGradients&, int);
  void (*sample)(const Sampling&, int);
  void (*absorb)(const Absorb&, int);
  void (*rotary)(Heads x, Floats cos, Floats sin, Pointer out, int);
  void (*rms_norm)(const Norm&, Pointer out, int);
  void (*add_norm)(const Norm&, Matrix update, Pointer sum, Pointer out, int);
  void (*rms_norm_backward)(const Norm&, const NormGradients&, int);
  void (*gated)(Matrix gate_up, Activation, Pointer out, int);
  void (*gated_backward)(Matrix gate_up, Matrix grad, Activation, Pointer out, int);
  void (*decode_layers)(const Decode&, int);
};

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, avx512_bf16_kernels;
