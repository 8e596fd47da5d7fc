// Neighbourhood attention: NATTEN's within one map, and NAF's from a fine map to a coarse one. An
// item is one map of up to three axes. docs/attention.md and docs/naf.md have the definitions.
//
// The queries are cut into *tiles*. The windows of a tile's queries all lie in one cuboid of keys,
// its *span*, so a tile is ordinary attention in which a key may count several times, or not at
// all.
#pragma once

#include "ffi/ops/neighborhood/axis.h"

namespace jaxops {

// A query or a key, by its position along each axis.
struct Voxel {
  int z, y, x;
};

struct Cuboid {
  Range zs, ys, xs;

  JAXOPS_INLINE int size() const { return zs.size() * ys.size() * xs.size(); }
  JAXOPS_INLINE Voxel at(int index) const {
    const int line = index / xs.size();
    return {zs.first + line / ys.size(), ys.first + line % ys.size(), xs.first + index % xs.size()};
  }
};

// Corner c of a point is at (down.pixel(c / 2), across.pixel(c % 2)).
struct Corners {
  Between down, across;
  bool is_nan;

  JAXOPS_INLINE float weight(int c) const { return down.weight(c / 2) * across.weight(c % 2); }
  // The weight's derivatives by u and v.
  JAXOPS_INLINE float by_u(int c) const {
    return down.weight(c / 2) * (c % 2 ? across.slope : -across.slope);
  }
  JAXOPS_INLINE float by_v(int c) const {
    return across.weight(c % 2) * (c / 2 ? down.slope : -down.slope);
  }
};

// What all the kernels share. Without `uv`, each query has a row of `out` or `cotangent`.
struct Neighborhood {
  enum Kind { kAttention, kUpsample, kSample };
  static constexpr Index kMostPoints = 1 << 28, kWidest = 1 << 20, kLargestWindow = 1 << 24;
  Tensor q, k, v, uv, bias, out, cotangent, d_q, d_k, d_v, d_uv, d_bias;
  NeighborAxis deep, down, across;  // A map with fewer axes has the last ones.
  Index items;
  int rank = 2, heads, width, value_width, points = 0;
  float scale;
  bool samples;

  Neighborhood(Call& call, Kind kind, bool is_backward)
      : items(call.items()), samples(kind == kSample) {
    uv = bias = out = cotangent = d_q = d_k = d_v = d_uv = d_bias = {{}, 1, {1}, {0}};
    Index sides[3];
    if (kind == kAttention) rank = call.integers("kernel_size", 1, kLongestSide, sides, 3);
    call.require(rank > 0, "`kernel_size` must have a side");
    // The names of the axes, without those that the map lacks.
    auto axes = [&](const char* all) { return all + (3 - rank); };
    const char *keys = axes(kind == kAttention ? "ZYXhd" : "zyxhd"),
               *values = axes(kind == kAttention ? "ZYXhe" : "zyxhe");
    const char *result = samples ? "nhe" : axes("ZYXhe"), *table = rank == 1   ? "hc"
                                                                   : rank == 2 ? "hbc"
                                                                               : "habc";
    q = call.input("q", axes("ZYXhd"));
    k = call.input("k", keys);
    v = call.input("v", values);
    if (samples) uv = call.input("uv", "n2");
    call.require(max(call.size('h'), max(call.size('d'), call.size('e'))) <= kWidest &&
                     (!samples || call.size('n') <= kMostPoints),
                 "there are too many heads, channels or points");
    heads = static_cast<int>(call.size('h'));
    width = static_cast<int>(call.size('d'));
    value_width = static_cast<int>(call.size('e'));
    if (samples) points = static_cast<int>(call.size('n'));
    kind == kAttention ? read_windows(call) : read_scales(call);
    call.require(Index{deep.fine} * down.fine <= kMostPixels / across.fine, "the map is too large");
    if (kind == kAttention) bias = call.optional_input("bias", table);
    if (!is_backward) {
      out = call.output("out", result);
      return;
    }
    cotangent = call.input("cotangent", result);
    d_q = call.optional_output("q", axes("ZYXhd"));
    d_k = call.optional_output("k", keys);
    d_v = call.optional_output("v", values);
    if (samples) d_uv = call.optional_output("uv", "n2");
    if (bias) d_bias = call.optional_sum("bias", table);
  }

  JAXOPS_INLINE int tiles() const { return deep.tiles() * down.tiles() * across.tiles(); }
  JAXOPS_INLINE Voxel tile_at(int tile) const {
    return Cuboid{{0, deep.tiles()}, {0, down.tiles()}, {0, across.tiles()}}.at(tile);
  }
  JAXOPS_INLINE Cuboid queries_of(Voxel tile) const {
    return {deep.pixels_of(tile.z), down.pixels_of(tile.y), across.pixels_of(tile.x)};
  }
  JAXOPS_INLINE Cuboid span_of(const Cuboid& queries) const {
    return {deep.span_of(queries.zs), down.span_of(queries.ys), across.span_of(queries.xs)};
  }
  JAXOPS_INLINE int query_pixel(Voxel at) const {
    return (deep.place(at.z) * down.fine + down.place(at.y)) * across.fine + across.place(at.x);
  }
  JAXOPS_INLINE int key_pixel(Voxel at) const {
    return (deep.place(at.z) * down.coarse + down.place(at.y)) * across.coarse + across.place(at.x);
  }

  JAXOPS_INLINE int window() const { return deep.taps * down.taps * across.taps; }
  // Whether the taps that are off the map count, as keys and values of zeros.
  JAXOPS_INLINE bool pads() const { return across.crosses_scales && !across.shifts; }

  // A head's bias has this many entries, and `bias_entry` of a key's offset from its query picks
  // one.
  JAXOPS_INLINE int bias_size() const { return deep.offsets() * down.offsets() * across.offsets(); }
  JAXOPS_INLINE int bias_entry(int dz, int dy, int dx) const {
    return (dz * down.offsets() + dy) * across.offsets() + dx + bias_size() / 2;
  }

  JAXOPS_INLINE int tile_of(int y, int x) const {
    return y / down.tile * across.tiles() + x / across.tile;
  }
  JAXOPS_INLINE Corners point_at(float u, float v_) const {
    return {down.around(v_), across.around(u), u != u || v_ != v_};
  }

 private:
  void read_scales(Call& call) {
    down = NeighborAxis::across_scales(call, call.size('Y'), call.size('y'));
    across = NeighborAxis::across_scales(call, call.size('X'), call.size('x'));
    scale = 1.0f / __builtin_sqrtf(static_cast<float>(max(width, 1)));
  }

  void read_windows(Call& call) {
    Index window = 1;
    auto read = [&](char pixels, char offsets, int index) {
      const NeighborAxis axis = NeighborAxis::within_a_map(call, call.size(pixels), index, rank);
      call.set_size(offsets, axis.offsets());
      call.require((window *= axis.taps) <= kLargestWindow, "the window is too large");
      return axis;
    };
    if (rank >= 3) deep = read('Z', 'a', rank - 3);
    if (rank >= 2) down = read('Y', 'b', rank - 2);
    across = read('X', 'c', rank - 1);
    scale = call.real("scale");
  }
};

template <Neighborhood::Kind kKind>
struct NeighborhoodForward : Neighborhood {
  explicit NeighborhoodForward(Call& call) : Neighborhood(call, kKind, false) {}
};

template <Neighborhood::Kind kKind>
struct NeighborhoodBackward : Neighborhood {
  explicit NeighborhoodBackward(Call& call) : Neighborhood(call, kKind, true) {}
};

using NeighborhoodAttention = NeighborhoodForward<Neighborhood::kAttention>;
using NeighborhoodUpsample = NeighborhoodForward<Neighborhood::kUpsample>;
using NeighborhoodSample = NeighborhoodForward<Neighborhood::kSample>;
using NeighborhoodAttentionBackward = NeighborhoodBackward<Neighborhood::kAttention>;
using NeighborhoodUpsampleBackward = NeighborhoodBackward<Neighborhood::kUpsample>;
using NeighborhoodSampleBackward = NeighborhoodBackward<Neighborhood::kSample>;

}  // namespace jaxops

#define JAXOPS_NEIGHBORHOOD_KERNELS(X)                              \
  X(neighborhood_attention, NeighborhoodAttention)                  \
  X(neighborhood_attention_backward, NeighborhoodAttentionBackward) \
  X(neighborhood_sample, NeighborhoodSample)                        \
  X(neighborhood_sample_backward, NeighborhoodSampleBackward)       \
  X(neighborhood_upsample, NeighborhoodUpsample)                    \
  X(neighborhood_upsample_backward, NeighborhoodUpsampleBackward)
