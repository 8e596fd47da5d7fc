// Where a point lies among a map's pixels, and what each of them weighs in its sample. Every kernel
// that samples uses this, and jaxops/ops/_sampler.py is its counterpart in plain JAX.
//
// It is written once for one point and for a vector of them. `Lanes` gives the types `Real` and
// `Int`, and the functions `floor` and `to_int`.
#pragma once

#include "ffi/common/tensor.h"

namespace jaxops {

// Within these, f32 holds a pixel's number and its halves, and int32 counts all the pixels.
constexpr Index kLongestSide = 1 << 22, kMostPixels = 1 << 29;

// The values are those of `MODES` and `PADDINGS` in jaxops/ops/_sampler.py.
enum class Interpolation { kNearest, kLinear, kCubic };
enum class Padding { kZeros, kBorder, kReflection };

JAXOPS_INLINE constexpr int taps_of(Interpolation mode) { return 1 << static_cast<int>(mode); }

struct OneLane {
  using Real = float;
  using Int = int;

  static JAXOPS_INLINE int to_int(float x) { return static_cast<int>(x); }
  static JAXOPS_INLINE float floor(float x) {
    const float truncated = static_cast<float>(to_int(x));
    return truncated > x ? truncated - 1.0f : truncated;
  }
};

// Adding 0 rounds the product, so a chip with FMA puts a point in the same cell as one without.
template <class Real, class Factor>
JAXOPS_INLINE Real rounded_product(Real a, Factor b) {
  return a * b + 0.0f;
}

// NaN gives `low`.
template <class Real>
JAXOPS_INLINE Real clamped(Real x, Real low, Real high) {
  x = x > low ? x : low;
  return x < high ? x : high;
}

// The two pixels around `x`, along an axis of `size` pixels whose first has its centre at 0.
template <class Lanes>
struct Interval {
  using Real = typename Lanes::Real;
  Real low, share;  // The first pixel, and the weight of the second.

  Interval() = default;
  // A point that is far outside, or NaN, is moved to where none of its pixels is on the axis.
  JAXOPS_INLINE Interval(Real x, Real size) {
    x = clamped(x, Real{} - 4.0f, size + 3.0f);
    low = Lanes::floor(x);
    share = x - low;
  }

  JAXOPS_INLINE typename Lanes::Int first() const { return Lanes::to_int(low); }
  JAXOPS_INLINE Real weight(int i) const { return i ? share : 1.0f - share; }
  JAXOPS_INLINE auto has(int i, Real size) const {
    const Real pixel = low + static_cast<float>(i);
    return (pixel >= 0.0f) & (pixel < size);
  }
};

// One axis of a map. A coordinate `c` lies at `(c + offset) * scale + shift` in pixels.
struct SampledAxis {
  int size;
  Padding padding = Padding::kZeros;
  float offset = 0.0f, scale = 1.0f, shift = 0.0f;
  float margin = 0.0f;  // How far beyond the outer pixels' centres a reflection's mirrors stand.
};

// A point's taps along one axis, as in PyTorch's `grid_sample`. A NaN has none.
template <class Lanes>
class Stencil {
 public:
  using Real = typename Lanes::Real;
  using Int = typename Lanes::Int;

  Stencil() = default;
  JAXOPS_INLINE Stencil(const SampledAxis& axis, Interpolation mode, Real coordinate) {
    const Real zero{}, last = zero + static_cast<float>(axis.size - 1);
    Real x = rounded_product(coordinate + axis.offset, axis.scale) + axis.shift;
    size_ = x == x ? last + 1.0f : zero;
    gain_ = zero + axis.scale;
    if (axis.padding == Padding::kReflection) x = reflected(axis, x);
    if (axis.padding != Padding::kZeros) {
      // A cubic's taps are padded one by one, so it only becomes flat further out.
      const Real low = zero - (mode == Interpolation::kCubic ? 1.0f : 0.0f), high = last - low;
      gain_ = ((x > low) & (x < high)) ? gain_ : zero;
      x = clamped(x, low, high);
    }
    around_ = Interval<Lanes>(x, last + 1.0f);
    // Adding 1.5 * 2^23 rounds to the nearest even integer.
    if (mode == Interpolation::kNearest) {
      around_.low = around_.low + around_.share + 0x1.8p23f - 0x1.8p23f;
    }
  }

  // The pixel of tap `i`, or -1 if it has none.
  JAXOPS_INLINE Int pixel(const SampledAxis& axis, Interpolation mode, int i) const {
    const bool is_cubic = mode == Interpolation::kCubic;
    Real at = around_.low + static_cast<float>(i - is_cubic);
    if (is_cubic && axis.padding != Padding::kZeros) {
      const Real last = Real{} + static_cast<float>(axis.size - 1);
      if (axis.padding == Padding::kReflection) {
        at = at < 0.0f ? -2.0f * axis.margin - at : at;
        at = at > last ? 2.0f * (last + axis.margin) - at : at;
      }
      at = clamped(at, Real{}, last);
    }
    return ((at >= 0.0f) & (at < size_)) ? Lanes::to_int(at) : Int{} - 1;
  }

  JAXOPS_INLINE Real weight(Interpolation mode, int i) const {
    if (mode == Interpolation::kNearest) return Real{} + 1.0f;
    if (mode == Interpolation::kLinear) return around_.weight(i);
    const Real t = around_.weight(i < 2);  // The distance to the nearer tap on this side.
    if (i == 0 || i == 3) return kCubic * t * (1.0f - t) * (1.0f - t);
    return ((kCubic + 2.0f) * t - (kCubic + 3.0f)) * t * t + 1.0f;
  }

  // The weight's derivative by the coordinate.
  JAXOPS_INLINE Real slope(Interpolation mode, int i) const {
    if (mode == Interpolation::kNearest) return Real{};
    if (mode == Interpolation::kLinear) return i ? gain_ : -gain_;
    const Real t = around_.weight(i < 2), gain = i < 2 ? gain_ : -gain_;
    if (i == 0 || i == 3) return gain * kCubic * (1.0f - t) * (1.0f - 3.0f * t);
    return gain * (3.0f * (kCubic + 2.0f) * t - 2.0f * (kCubic + 3.0f)) * t;
  }

  JAXOPS_INLINE const Interval<Lanes>& around() const { return around_; }

 private:
  static constexpr float kCubic = -0.75f;  // Keys' parameter, as PyTorch sets it.

  JAXOPS_INLINE Real reflected(const SampledAxis& axis, Real x) {
    const float period = 2.0f * (static_cast<float>(axis.size - 1) + 2.0f * axis.margin);
    if (period <= 0.0f) return gain_ = Real{};
    x = clamped(x, Real{} - 0x1p23f, Real{} + 0x1p23f) + axis.margin;
    x -= period * Lanes::floor(x / period + 0.5f);
    gain_ = x < 0.0f ? -gain_ : gain_;
    return (x < 0.0f ? -x : x) - axis.margin;
  }

  Interval<Lanes> around_;
  Real size_, gain_;  // The axis's size, or 0 for a NaN; and the derivative of the place in pixels.
};

}  // namespace jaxops
