// A window-transformer layer. An item is one map. docs/windows.md has the definitions.
//
// Stages:  [embed | expand]  [norm, attention, projection, norm, MLP]  [merge]
//          One whose width is 0 is left out, which gives the ops that stand alone.
// Weights: are packed by jaxops/ops/_window/layout.py, with every width padded to `kGroup`.
//          `matrices` holds each layer as [inputs / kGroup, outputs, kGroup]. `vectors` holds their
//          biases, and then each norm's scale and bias. `table` is padded to 16 queries and keys.
#pragma once

#include "ffi/common/call.h"

namespace jaxops {

// What a window sees beyond the map's edge: Swin's padding and then nothing, Hiera's zeros, or the
// map's reflection.
enum class Border { kMasked, kZeros, kReflected };
// A layer norm, a division by the token's length, or only the scale and the bias.
enum class WindowNorm { kLayer, kLength, kGain };
// How scores become weights. Only a softmax takes its queries scaled.
enum class Weighting { kSoftmax, kL2Exponential, kFp8Exponential };
enum class WindowActivation { kGelu, kSoftGate };

// z * (0.5 + c * (kLinear - kSquare * |c|)), c = clip(z, kBound).
struct SoftGate {
  static constexpr float kBound = 2.0f, kLinear = 0.412109375f, kSquare = 0.0810546875f;
};

// 2^(t * (1 - kCubic * t^2) - kShift), t = clip(score, kBound).
struct L2Exponential {
  static constexpr float kBound = 21.640625f, kCubic = 0.0007119178771972656f, kShift = 5.05078125f;
};

constexpr float kMergeBound = 6.28125f;

// Where a dense layer lies in `matrices` and `vectors`, and its padded outputs.
struct PackedLayer {
  Index matrix, bias, lines;
};

// One axis of the map, with windows that start `offset` tokens before its edge.
struct WindowAxis {
  int length, window, offset;

  JAXOPS_INLINE int windows() const { return (length + offset + window - 1) / window; }
  JAXOPS_INLINE int place(int index, int within) const { return index * window - offset + within; }
  JAXOPS_INLINE bool has(int i) const { return i >= 0 && i < length; }
  // Swin pads a map to whole windows before it shifts them.
  JAXOPS_INLINE bool has_padded(int i) const {
    return i >= 0 && i < (length + window - 1) / window * window;
  }

  // As `jnp.pad` reflects, however far `i` is from [0, size).
  static JAXOPS_INLINE int reflect(int i, int size) {
    if (i >= 0 && i < size) return i;
    if (size == 1) return 0;
    i = (i < 0 ? -i : i) % (2 * size - 2);
    return i < size ? i : 2 * size - 2 - i;
  }
  JAXOPS_INLINE int source(int i) const { return reflect(i, length); }
  // For an even `i`. The coarse map reflects on its own grid.
  JAXOPS_INLINE int coarse_source(int i) const { return reflect(i / 2, length / 2); }
};

struct WindowLayer {
  static constexpr Index kWidest = 1 << 16, kLargestWindow = 64, kLongestSide = 1 << 29;

  Tensor x, coarse, offset, branch_scales, matrices, vectors, table, out, merged;
  Index items;
  int rows, columns, window, shift[2];
  int features, embedded, low, channels, heads, head_width, parts, hidden, outputs, merged_width;
  bool pools, rounds_output;
  float eps;
  PackedLayer embed[2], expand, qkv, shortcut, projection, up, down, merge;
  Index norms[2];  // Where each scale lies in `vectors`. Its bias follows it.
  Index matrix_size = 0, vector_size = 0;

  explicit WindowLayer(Call& call, bool has_results = true) {
    read_sizes(call);
    place_weights();
    read_buffers(call, has_results);
  }

  // The layer's traits. Kernels ask for these, and only these know the kinds.
  JAXOPS_INLINE Border border() const {
    return kind_ == kSwin ? Border::kMasked : kind_ == kHiera ? Border::kZeros : Border::kReflected;
  }
  JAXOPS_INLINE WindowNorm norm(int which) const {
    if (kind_ <= kHiera) return WindowNorm::kLayer;
    return kind_ == kL2 && which == 1 ? WindowNorm::kGain : WindowNorm::kLength;
  }
  JAXOPS_INLINE Weighting weighting() const {
    if (kind_ <= kHiera) return Weighting::kSoftmax;
    return kind_ == kL2 ? Weighting::kL2Exponential : Weighting::kFp8Exponential;
  }
  JAXOPS_INLINE WindowActivation activation() const {
    return kind_ <= kHiera ? WindowActivation::kGelu : WindowActivation::kSoftGate;
  }
  JAXOPS_INLINE bool rounds_to_fp8() const { return kind_ == kFp8; }

  JAXOPS_INLINE int tokens() const { return window * window; }
  JAXOPS_INLINE int table_side() const { return (tokens() + 15) / 16 * 16; }
  JAXOPS_INLINE int cell() const { return low || merged_width || pools ? 2 : 1; }

  // Axis 0 is x, and 1 is y.
  JAXOPS_INLINE WindowAxis axis(int which, Index item) const {
    const auto* given = reinterpret_cast<const int32_t*>(offset.base.bytes);
    const int value = (given ? given[offset.offset(item) + which] : shift[which]) % window;
    const int steps = window + (kind_ == kSwin ? -value : value);
    return {which ? rows : columns, window, steps * cell() % window};
  }

  // The most windows that any item has along an axis.
  JAXOPS_INLINE int most_windows(int which) const {
    if (!offset) return axis(which, 0).windows();
    return WindowAxis{which ? rows : columns, window, window - cell()}.windows();
  }

 private:
  // The values are those of `KINDS` in jaxops/ops/_window/layout.py.
  enum Kind { kSwin, kHiera, kL2, kFp8 } kind_;

  void read_sizes(Call& call) {
    auto width = [&](const char* name, Index least = 0) {
      return static_cast<int>(call.integer(name, least, kWidest));
    };
    items = call.items();
    kind_ = static_cast<Kind>(call.integer("kind", 0, kFp8));
    window = static_cast<int>(call.integer("window", 1, kLargestWindow));
    Index values[2] = {};
    call.integers("shift", 0, kLargestWindow, values, 2);
    for (int i = 0; i < 2; ++i) shift[i] = static_cast<int>(values[i]);
    features = width("features");
    embedded = width("embedded");
    low = width("low");
    channels = width("channels", 1);
    outputs = width("outputs", 1);
    heads = width("heads");
    head_width = width("head_width", heads > 0);
    hidden = width("hidden", heads > 0);
    merged_width = width("merged");
    parts = static_cast<int>(call.integer("parts", heads > 0, 3));
    pools = call.integer("pools", 0, kind_ == kHiera);
    rounds_output = call.integer("round_output", 0, 1);
    eps = call.real("eps");
    call.require(heads || !(head_width || hidden || pools), "a block must have heads");
    call.require(features ? !low : !embedded, "`features`, `embedded` and `low` do not agree");
    call.require(kind_ >= kL2 || (parts == 3 && heads && !(features || low || merged_width)),
                 "this kind is a block alone, with queries, keys and values");
    call.require(pools || outputs == channels, "only a block that pools can widen the map");
    call.require(window % cell() == 0, "`window` must be even");
  }

  void place_weights() {
    auto size = [](Index width) { return round_up(width, kGroup); };
    auto place = [&](Index depth, Index lines) {
      const PackedLayer layer{matrix_size, vector_size, depth ? lines : 0};
      matrix_size += depth * lines;
      vector_size += layer.lines;
      return layer;
    };
    const Index before = size(channels), after = size(outputs), inner = heads * size(head_width);
    embed[0] = place(size(features), embedded ? size(embedded) : before);
    embed[1] = place(size(embedded), before);
    expand = place(size(low), 4 * before);
    qkv = place(before, parts * inner);
    shortcut = place(pools * before, after);
    projection = place(inner, after);
    up = place(after, size(hidden));
    down = place(size(hidden), after);
    merge = place(4 * after, size(merged_width));
    norms[0] = vector_size;
    norms[1] = vector_size + 2 * before;
    vector_size += heads ? 2 * (before + after) : 0;
  }

  void read_buffers(Call& call, bool has_results) {
    const Tensor absent{{}, 1, {1}, {0}};
    call.set_size('c', features ? features : channels);
    call.set_size('l', low);
    call.set_size('o', outputs);
    call.set_size('m', merged_width);
    call.set_size('n', matrix_size / kGroup);
    call.set_size('g', kGroup);
    call.set_size('v', vector_size);
    call.set_size('H', heads);
    call.set_size('t', table_side());
    offset = call.optional_integers("offset", "2");
    branch_scales = call.optional_input("branch_scales", "2");
    vectors = call.input("vectors", "v");
    table = heads && parts == 1 ? call.input("table", "Htt") : call.optional_input("table", "Htt");
    call.require(vectors.base.dtype == DType::kF32 && table.base.dtype == DType::kF32,
                 "`vectors` and `table` must be f32");
    call.require(!(table && pools), "a block that pools has no table");
    call.allow_fp8();
    matrices = call.input("matrices", "ng");

    x = low && !heads ? call.optional_input("x", "hwc") : call.input("x", "hwc");
    coarse = low ? call.input("coarse", "yxl") : absent;
    const bool has_x = call.has_input("x");
    const Index h = has_x ? call.size('h') : 2 * min(call.size('y'), kLongestSide);
    const Index w = has_x ? call.size('w') : 2 * min(call.size('x'), kLongestSide);
    call.require(max(h, w) <= kLongestSide, "the map is too long");
    call.require((h | w) % cell() == 0, "the map's height and width must be even");
    call.require(!low || (call.size('y') == h / 2 && call.size('x') == w / 2),
                 "`coarse` must be half the size of `x`");
    rows = static_cast<int>(h);
    columns = static_cast<int>(w);
    call.set_size('h', h);
    call.set_size('w', w);
    call.set_size('y', h / 2);
    call.set_size('x', w / 2);
    const bool only_merges = !(heads || features || low);
    out = only_merges || !has_results ? absent : call.output("out", pools ? "yxo" : "hwo");
    merged = merged_width && has_results ? call.output("merged", "yxm") : absent;
  }
};

// Of a block alone, in which no token is the reflection of another.
struct WindowBlockBackward : WindowLayer {
  Tensor cotangent, d_x, d_branch_scales, d_matrices, d_vectors, d_table;

  explicit WindowBlockBackward(Call& call)
      : WindowLayer(call, false),
        cotangent(call.input("cotangent", "hwo")),
        d_x(call.optional_output("x", "hwc")),
        d_branch_scales(call.optional_sum("branch_scales", "2")),
        d_matrices(call.optional_sum("matrices", "ng")),
        d_vectors(call.optional_sum("vectors", "v")),
        d_table(call.optional_sum("table", "Htt")) {
    call.require(heads && !(features || low || merged_width || pools), "it takes a block alone");
    call.require(window <= 16 && matrix_size <= 1 << 20, "the block is too large");
    call.require(table || !d_table, "there is no table to differentiate");
    call.require(border() != Border::kReflected ||
                     !(offset || shift[0] || shift[1] || rows % window || columns % window),
                 "this kind needs whole windows and no offset");
    call.require(x.base.dtype != DType::kE4M3 && cotangent.base.dtype != DType::kE4M3 &&
                     d_x.base.dtype != DType::kE4M3,
                 "the maps must not be e4m3");
    call.require(branch_scales.base.dtype == DType::kF32, "`branch_scales` must be f32");
  }
};

using WindowBlock = WindowLayer;
using PatchMerge = WindowLayer;
using PatchExpand = WindowLayer;
using TokenEmbed = WindowLayer;

}  // namespace jaxops

#define JAXOPS_WINDOW_KERNELS(X) \
  X(patch_expand, PatchExpand)   \
  X(patch_merge, PatchMerge)     \
  X(token_embed, TokenEmbed)     \
  X(window_block, WindowBlock)   \
  JAXOPS_CPU_ONLY(X, window_block_backward, WindowBlockBackward)
