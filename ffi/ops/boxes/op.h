// Ops on boxes. An item is one image. docs/sampling.md has the definitions.
#pragma once

#include "ffi/common/call.h"
#include "ffi/common/sampler.h"

namespace jaxops {

// `Real` is a float, or a vector of them for as many boxes.
template <class Real>
struct Box {
  Real x0, y0, x1, y1;

  JAXOPS_INLINE Real area() const { return rounded_product(x1 - x0, y1 - y0); }

  // Whether it is not inverted, and its coordinates lie within `limit` of 0.
  JAXOPS_INLINE bool is_sound(float limit) const {
    return -limit <= x0 && x0 <= x1 && x1 <= limit && -limit <= y0 && y0 <= y1 && y1 <= limit;
  }
};

template <class Real>
JAXOPS_INLINE Real iou(const Box<Real>& a, Real area_a, const Box<Real>& b, Real area_b) {
  const Real width = (a.x1 < b.x1 ? a.x1 : b.x1) - (a.x0 > b.x0 ? a.x0 : b.x0);
  const Real height = (a.y1 < b.y1 ? a.y1 : b.y1) - (a.y0 > b.y0 ? a.y0 : b.y0);
  // A negative height gives a negative result, which passes no threshold either.
  const Real shared = rounded_product(width > 0.0f ? width : Real{}, height);
  return shared / (area_a + area_b - shared);
}

// A box along one axis of the map, cut into bins that each have `samples` samples.
struct BinAxis {
  float start, bin;
  int samples, size;

  JAXOPS_INLINE float edge(int index) const { return start + static_cast<float>(index) * bin; }

  // Calls `body(pixel, weight)` for the taps of those samples of a bin that may lie in [low, high].
  // A sample within a pixel of the map is moved onto it, and any other counts as 0.
  template <class Body>
  JAXOPS_INLINE void for_each_tap(int index, float low, float high, const Body& body) const {
    if (samples == 0) return;
    const float count = static_cast<float>(samples), length = static_cast<float>(size);
    const float origin = edge(index), step = bin / count, share = 1.0f / count;
    int first = 0, end = samples;
    if (samples > 4 && step > 0.0f) {  // A huge box has far more samples than the map has pixels.
      first = static_cast<int>(clamped((low - origin) / step - 2.0f, 0.0f, count));
      end = static_cast<int>(clamped((high - origin) / step + 2.0f, 0.0f, count));
    }
    JAXOPS_ROLLED
    for (int i = first; i < end; ++i) {
      const float x = origin + (static_cast<float>(i) + 0.5f) * step;
      if (x < -1.0f || x > length) continue;
      const Interval<OneLane> around(clamped(x, 0.0f, length - 1.0f), length);
      JAXOPS_ROLLED
      for (int k = 0; k < 2; ++k) {
        if (around.has(k, length)) body(around.first() + k, around.weight(k) * share);
      }
    }
  }

  template <class Body>
  JAXOPS_INLINE void for_each_tap(int index, const Body& body) const {
    for_each_tap(index, -1.0f, static_cast<float>(size), body);
  }
};

struct Region {
  BinAxis across, down;
};

struct RoiInput {
  Tensor x, boxes;
  Index items, count, channels;
  int rows, columns, bins_down, bins_across, samples;
  float scale;
  bool is_aligned;

  explicit RoiInput(Call& call)
      : x(call.input("x", "hwc")),
        boxes(call.input("boxes", "n4")),
        items(call.items()),
        count(call.size('n')),
        channels(call.size('c')),
        rows(static_cast<int>(call.size('h'))),
        columns(static_cast<int>(call.size('w'))),
        bins_down(static_cast<int>(call.integer("rows", 0, kLongestSide))),
        bins_across(static_cast<int>(call.integer("columns", 0, kLongestSide))),
        samples(static_cast<int>(call.integer("samples", 0, 1024))),
        scale(call.real("scale")),
        is_aligned(call.integer("aligned", 0, 1)) {
    call.require(max(call.size('h'), call.size('w')) <= kLongestSide && pixels() <= kMostPixels,
                 "the map is too large");
    call.set_size('y', bins_down);
    call.set_size('x', bins_across);
  }

  JAXOPS_INLINE Index pixels() const { return Index{rows} * columns; }

  // A box that is not sound has no samples.
  JAXOPS_INLINE Region region_of(const Box<float>& given) const {
    auto place = [&](float value) {
      return rounded_product(value, scale) - (is_aligned ? 0.5f : 0.0f);
    };
    const Box<float> box{place(given.x0), place(given.y0), place(given.x1), place(given.y1)};
    if (!box.is_sound(kLongestSide)) return {};
    return {axis_of(box.x0, box.x1, bins_across, columns),
            axis_of(box.y0, box.y1, bins_down, rows)};
  }

 private:
  JAXOPS_INLINE BinAxis axis_of(float start, float end, int bins, int size) const {
    const float length = is_aligned || end - start > 1.0f ? end - start : 1.0f;
    const float parts = static_cast<float>(bins), bin = length / parts;
    const int nearest = static_cast<int>(bin + 0.5f);
    const int enough = nearest + (static_cast<float>(nearest) * parts < length);
    return {start, bin, samples ? samples : enough, size};
  }
};

struct RoiAlign : RoiInput {
  Tensor out;

  explicit RoiAlign(Call& call) : RoiInput(call), out(call.output("out", "nyxc")) {}
};

// The boxes have no gradient.
struct RoiAlignBackward : RoiInput {
  Tensor cotangent, d_x;

  explicit RoiAlignBackward(Call& call)
      : RoiInput(call), cotangent(call.input("cotangent", "nyxc")), d_x(call.output("x", "hwc")) {
    call.require(bins_down > 0 && bins_across > 0, "there are no outputs to differentiate");
  }
};

struct Nms {
  static constexpr Index kMostBoxes = 1 << 24;
  Tensor boxes, scores, classes, out;
  Index items, count, limit;
  float threshold, min_score;

  explicit Nms(Call& call)
      : boxes(call.input("boxes", "n4")),
        scores(call.input("scores", "n")),
        classes(call.optional_integers("classes", "n")),
        items(call.items()),
        count(call.size('n')),
        limit(call.integer("limit", 0)),
        threshold(call.real("iou_threshold")),
        min_score(call.real("min_score")) {
    call.require(count <= kMostBoxes, "there are too many boxes");
    call.require(threshold >= 0.0f, "`iou_threshold` must not be negative");
    call.set_size('k', limit);
    out = call.integer_output("out", "k");
  }

  // A box that is not sound overlaps nothing.
  static JAXOPS_INLINE Box<float> checked(const Box<float>& box) {
    return box.is_sound(0x1.fffffep127f) ? box : Box<float>{};
  }

  // The best score has the least key, and one that is left out has kLeftOut.
  static constexpr uint32_t kLeftOut = 0xffffffff;
  JAXOPS_INLINE uint32_t key_of(float score) const {
    if (!(score >= min_score)) return kLeftOut;
    const float unsigned_zero = score + 0.0f;
    uint32_t bits;
    __builtin_memcpy(&bits, &unsigned_zero, sizeof bits);
    return bits >> 31 ? bits : bits ^ 0x7fffffff;
  }
};

}  // namespace jaxops

#define JAXOPS_BOX_KERNELS(X) \
  X(nms, Nms)                 \
  X(roi_align, RoiAlign)      \
  X(roi_align_backward, RoiAlignBackward)
