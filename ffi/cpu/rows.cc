#include "ffi/cpu/rows.h"

#include "ffi/cpu/elements.h"
#include "ffi/cpu/math.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

template <DType kFrom, DType kTo>
void convert(const char* from, Index n, char* to) {
  const Index in = byte_width(kFrom), out = byte_width(kTo);
  if (n < kLanes) {
    char source[sizeof(Vec)] = {}, target[sizeof(Vec)];
    __builtin_memcpy(source, from, n * in);
    store_as<kTo>(target, load_as<kFrom>(source));
    __builtin_memcpy(to, target, n * out);
    return;
  }
  const Index last = n - kLanes;  // The last vector may overlap the one before it.
  for (Index i = 0; i < last; i += kLanes) {
    store_as<kTo>(to + i * out, load_as<kFrom>(from + i * in));
  }
  store_as<kTo>(to + last * out, load_as<kFrom>(from + last * in));
}

template <DType kFrom>
void convert(const char* from, Index n, Pointer to) {
  if (to.dtype == DType::kF32) return convert<kFrom, DType::kF32>(from, n, to.bytes);
  if (to.dtype == DType::kF16) return convert<kFrom, DType::kF16>(from, n, to.bytes);
  if (to.dtype == DType::kE4M3) return convert<kFrom, DType::kE4M3>(from, n, to.bytes);
  convert<kFrom, DType::kBF16>(from, n, to.bytes);
}

// Finishes N vectors at a time from element `i` on, and then the rest singly.
template <Activation kActivation, int N = kInterleave>
JAXOPS_INLINE void finish(const float* row, Index n, const float* bias, const float* residual,
                          float* out, Index i = 0) {
  for (; i + (N - 1) * kLanes < n; i += N * kLanes) {
    Vec x[N];
    JAXOPS_EACH(v, N) x[v] = load(row + i + v * kLanes);
    if (bias) {
      JAXOPS_EACH(v, N) x[v] += load(bias + i + v * kLanes);
    }
    activate<kActivation>(x);
    if (residual) {
      JAXOPS_EACH(v, N) x[v] += load(residual + i + v * kLanes);
    }
    JAXOPS_EACH(v, N) store(out + i + v * kLanes, x[v]);
  }
  if constexpr (N > 1) finish<kActivation, 1>(row, n, bias, residual, out, i);
}

template <Activation kActivation>
void finish_each(Tile values, Index rows, Index n, const float* bias, Rows residual, Rows out,
                 float* spare) {
  for (Index r = 0; r < rows; ++r) {
    const float* added = residual.first ? read_row(residual[r], n, spare) : nullptr;
    float* result = row_for(out[r], n, values[r]);
    finish<kActivation>(values[r], n, bias, added, result);
    write_row(result, n, out[r]);
  }
}

// A slope and its value are two chains already, so half as many vectors are in flight.
template <Activation kActivation, int N = kInterleave / 2>
JAXOPS_INLINE void activate_row(float* row, Index n, const float* bias, float* slopes,
                                Index i = 0) {
  for (; i + (N - 1) * kLanes < n; i += N * kLanes) {
    Vec x[N], slope[N];
    JAXOPS_EACH(v, N)
      x[v] = load(row + i + v * kLanes) + (bias ? load(bias + i + v * kLanes) : Vec{});
    activate<kActivation>(x, slope);
    JAXOPS_EACH(v, N) store(row + i + v * kLanes, x[v]);
    JAXOPS_EACH(v, N) store(slopes + i + v * kLanes, slope[v]);
  }
  if constexpr (N > 1) activate_row<kActivation, 1>(row, n, bias, slopes, i);
}

template <Activation kActivation>
void activate_each(Tile values, Index rows, Index n, const float* bias, Tile slopes) {
  for (Index r = 0; r < rows; ++r) activate_row<kActivation>(values[r], n, bias, slopes[r]);
}

}  // namespace

void copy(Pointer from, Index n, Pointer to) {
  if (n <= 0) return;
  if (!from) {
    __builtin_memset(to.bytes, 0, n * byte_width(to.dtype));
  } else if (from.dtype == DType::kF32 && to.dtype == DType::kF32 && n >= kLanes &&
             n <= 4 * kLanes) {
    JAXOPS_EACH(v, 4) {  // Faster than a call of memcpy. The vectors may overlap.
      const Index at = min(v * kLanes, n - kLanes);
      store(floats(to) + at, load(floats(from) + at));
    }
  } else if (from.dtype == to.dtype) {
    __builtin_memcpy(to.bytes, from.bytes, n * byte_width(to.dtype));
  } else if (from.dtype == DType::kF32) {
    convert<DType::kF32>(from.bytes, n, to);
  } else if (from.dtype == DType::kF16) {
    convert<DType::kF16>(from.bytes, n, to);
  } else if (from.dtype == DType::kE4M3) {
    convert<DType::kE4M3>(from.bytes, n, to);
  } else {
    convert<DType::kBF16>(from.bytes, n, to);
  }
}

void pool_cell(Pointer corner, Index right, Index below, Index n, float* out, float* spare) {
  const float* best = read_row(corner, n, out);
  const Index others[] = {right, below, right + below};
  for (Index offset : others) {
    const float* other = read_row(corner + offset, n, spare);
    for (Index i = 0; i < n; i += kLanes) {
      const Vec a = load(best + i);
      store(out + i, a == a ? larger(a, load(other + i)) : a);
    }
    best = out;
  }
}

Norm::Norm(Pointer scale, Pointer bias, Index n, float eps, Scratch& scratch) : n_(n), eps_(eps) {
  if (!scale) return;
  scale_ = load_row(scale, n, scratch);
  bias_ = load_row(bias, n, scratch);
}

template <class Finish>
JAXOPS_INLINE float Norm::standardize(Pointer x, float* out, const Finish& finish) const {
  const Index n = n_;
  const float* row = read_row(x, n, out);
  // `mean` is the rounding error of the first mean. The sums after that do not wait for each other,
  // unless it is a large part of the deviation.
  const float pivot = sum_row(n, [&](Index i) { return load(row + i); }) / n;
  auto moved = [&](Index i) { return load(row + i) - pivot; };
  const float mean = sum_row(n, moved) / n;
  float variance = sum_row(n, [&](Index i) { return moved(i) * moved(i); }) / n;
  auto centred = [&](Index i) { return moved(i) - mean; };
  if (mean * mean > 0x1p-24f * variance) {
    variance = sum_row(n, [&](Index i) { return centred(i) * centred(i); }) / n;
  }
  const float inverse = 1.0f / __builtin_sqrtf(variance + eps_);
  for (Index i = 0; i < n; i += kLanes) store(out + i, finish(centred(i) * inverse, i));
  return inverse;
}

float Norm::standardize(Pointer x, float* out) const {
  return standardize(x, out, [](Vec y, Index) { return y; });
}

void Norm::affine(const float* row, float* out) const {
  const float *scale = scale_, *bias = bias_;
  for (Index i = 0, n = n_; i < n; i += kLanes) {
    store(out + i, load(row + i) * load(scale + i) + load(bias + i));
  }
}

void Norm::apply(Pointer x, float* out) const {
  if (!scale_) return static_cast<void>(load_row(x, n_, out));
  const float *scale = scale_, *bias = bias_;
  standardize(x, out, [&](Vec y, Index i) { return y * load(scale + i) + load(bias + i); });
}

// (g - mean(g) - standard * mean(g * standard)) / deviation, where g = d_out * scale.
void Norm::gradient(const float* d_out, const float* standard, float inverse, float* d_x) const {
  const Index n = n_;
  multiply_rows(d_out, scale_, n, d_x);  // Rounded, so that it cancels its own mean exactly.
  auto g = [&](Index i) { return load(d_x + i); };
  const float mean = sum_row(n, g) / n;
  const float along = sum_row(n, [&](Index i) { return g(i) * load(standard + i); }) / n;
  for (Index i = 0; i < n; i += kLanes) {
    store(d_x + i, (g(i) - mean - load(standard + i) * along) * inverse);
  }
}

void activate_rows(Tile values, Index rows, Index n, const float* bias, Activation activation,
                   Tile slopes) {
  static constexpr decltype(&activate_each<Activation::kNone>) kByActivation[] = {
      activate_each<Activation::kNone>, activate_each<Activation::kGelu>,
      activate_each<Activation::kRelu>, activate_each<Activation::kSilu>,
      activate_each<Activation::kGeluTanh>};
  kByActivation[static_cast<int>(activation)](values, rows, n, bias, slopes);
}

void finish_rows(Tile values, Index rows, Index n, const float* bias, Activation activation,
                 Rows residual, Rows out, float* spare) {
  static constexpr decltype(&finish_each<Activation::kNone>) kByActivation[] = {
      finish_each<Activation::kNone>, finish_each<Activation::kGelu>,
      finish_each<Activation::kRelu>, finish_each<Activation::kSilu>,
      finish_each<Activation::kGeluTanh>};
  kByActivation[static_cast<int>(activation)](values, rows, n, bias, residual, out, spare);
}

}  // namespace jaxops::JAXOPS_VARIANT
