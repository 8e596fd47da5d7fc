// Moving rows between XLA's buffers and f32, and the prologue and epilogue of the fused kernels.
//
// Arithmetic is written once, on *padded rows*: f32, and a whole number of vectors long. A row of
// a buffer that is already of that form is used in place; any other goes through scratch.
#pragma once

#include "ffi/cpu/context.h"
#include "ffi/cpu/simd.h"

namespace jaxops::JAXOPS_VARIANT {

// An f32 matrix of padded rows.
struct Tile {
  float* data;
  Index stride;

  JAXOPS_INLINE float* operator[](Index row) const { return data + row * stride; }
  JAXOPS_INLINE Tile from(Index row, Index column) const { return {(*this)[row] + column, stride}; }
};

// Evenly spaced rows of a buffer.
struct Rows {
  Pointer first;
  Index stride;

  JAXOPS_INLINE Pointer operator[](Index row) const { return first + row * stride; }
};

// Copies exactly `n` elements, converting if the types differ. A null source gives zeros.
void copy(Pointer from, Index n, Pointer to);

// Copies `n` elements into a padded row, with zeros after them.
JAXOPS_INLINE float* load_row(Pointer from, Index n, float* row) {
  if (n % kLanes != 0) store(row + n / kLanes * kLanes, Vec{});
  copy(from, n, pointer_to(row));
  return row;
}

JAXOPS_INLINE float* load_row(Pointer from, Index n, Scratch& scratch) {
  return load_row(from, n, scratch.take(padded(n)));
}

// Starts fetching `n` elements into L2. The hardware does not foresee short rows far apart.
JAXOPS_INLINE void prefetch(Pointer row, Index n) {
  const Index bytes = row ? n * byte_width(row.dtype) : 0;
  for (Index i = 0; i < bytes; i += 64) __builtin_prefetch(row.bytes + i, 0, 2);
}

JAXOPS_INLINE float* floats(Pointer pointer) { return reinterpret_cast<float*>(pointer.bytes); }

JAXOPS_INLINE bool is_padded_row(Pointer row, Index n) {
  return row && row.dtype == DType::kF32 && n % kLanes == 0;
}

// A padded row to read: `from` itself if it is one, or else a copy in `spare`.
JAXOPS_INLINE const float* read_row(Pointer from, Index n, float* spare) {
  return is_padded_row(from, n) ? floats(from) : load_row(from, n, spare);
}

// A padded row to compute `to` in. Pass it to `write_row` afterwards.
JAXOPS_INLINE float* row_for(Pointer to, Index n, float* spare) {
  return is_padded_row(to, n) ? floats(to) : spare;
}

JAXOPS_INLINE void write_row(const float* row, Index n, Pointer to) {
  if (row != floats(to)) copy(pointer_to(row), n, to);
}

// The sum of `term(i)`, a vector of terms from `i` on, over [0, n). Blocks are added in f64, so
// that the error does not grow with `n`.
template <class Term>
JAXOPS_INLINE float sum_row(Index n, const Term& term) {
  constexpr Index kBlock = 128 * kLanes;
  auto block = [&](Index start, Index end) __attribute__((always_inline)) {
    Vec parts[4] = {};
    Index i = start;
    for (; i + 4 * kLanes <= end; i += 4 * kLanes) {
      JAXOPS_EACH(v, 4) parts[v] += term(i + v * kLanes);
    }
    for (; i < end; i += kLanes) parts[0] += first_lanes(end - i) ? term(i) : Vec{};
    return sum_of((parts[0] + parts[1]) + (parts[2] + parts[3]));
  };
  if (n <= kBlock) return block(0, n);
  double total = 0;
  for (Index start = 0; start < n; start += kBlock) total += block(start, min(n, start + kBlock));
  return static_cast<float>(total);
}

// Writes the padded row of maxima over a 2x2 cell of `n`-element tokens, which lie `right` and
// `below` elements after `corner`. NaN wins. `spare` is a padded row.
void pool_cell(Pointer corner, Index right, Index below, Index n, float* out, float* spare);

// Layer norm of rows of one width.
class Norm {
 public:
  // Null `scale` and `bias` make a norm that is off.
  Norm(Pointer scale, Pointer bias, Index n, float eps, Scratch& scratch);

  JAXOPS_INLINE explicit operator bool() const { return scale_ != nullptr; }
  JAXOPS_INLINE const float* scale() const { return scale_; }
  JAXOPS_INLINE const float* bias() const { return bias_; }

  // Writes the padded row `(x - mean) / deviation` and returns `1 / deviation`.
  float standardize(Pointer x, float* out) const;
  // Scales and shifts a standardized row. `out` may be `row`.
  void affine(const float* row, float* out) const;
  // Both steps, or a plain copy if the norm is off.
  void apply(Pointer x, float* out) const;
  // Writes the gradient of `x`, from that of the result and from what `standardize` gave.
  void gradient(const float* d_out, const float* standard, float inverse, float* d_x) const;

 private:
  template <class Finish>
  float standardize(Pointer x, float* out, const Finish& finish) const;

  const float *scale_ = nullptr, *bias_ = nullptr;
  Index n_;
  float eps_;
};

// out = activation(values + bias) + residual, for `rows` rows of `n`. `values` may be overwritten.
// `bias` is a padded row or null. `residual` may be null, and otherwise needs the padded row
// `spare`.
void finish_rows(Tile values, Index rows, Index n, const float* bias, Activation activation,
                 Rows residual, Rows out, float* spare);

// values = activation(values + bias).
JAXOPS_INLINE void activate_rows(Tile values, Index rows, Index n, const float* bias,
                                 Activation activation) {
  finish_rows(values, rows, padded(n), bias, activation, {},
              {pointer_to(values.data), values.stride}, nullptr);
}

// The same, which also writes the activation's derivatives to `slopes`.
void activate_rows(Tile values, Index rows, Index n, const float* bias, Activation activation,
                   Tile slopes);

// out = a * b, for padded rows.
JAXOPS_INLINE void multiply_rows(const float* a, const float* b, Index n, float* out) {
  for (Index i = 0; i < n; i += kLanes) store(out + i, load(a + i) * load(b + i));
}

JAXOPS_INLINE void scale_tile(Tile tile, Index rows, Index columns, float factor) {
  for (Index r = 0; r < rows; ++r) {
    for (Index i = 0; i < columns; i += kLanes) store(tile[r] + i, load(tile[r] + i) * factor);
  }
}

// sums += terms, for padded rows.
JAXOPS_INLINE void add_row(const float* terms, Index n, float* sums) {
  for (Index i = 0; i < n; i += kLanes) store(sums + i, load(sums + i) + load(terms + i));
}

}  // namespace jaxops::JAXOPS_VARIANT
