// Tiles whose rows are channels and whose lanes run along tokens: products, and the way in and out.
//
// In this layout a weight is broadcast from where it lies, every result is the next product's
// right operand as it stands, and neither a norm nor a softmax sums across lanes.
#pragma once

#include "ffi/cpu/gemm.h"
#include "ffi/cpu/math.h"
#include "ffi/cpu/micro_kernel.h"

namespace jaxops::JAXOPS_VARIANT {

// Where element (i, k) of a left operand is.
enum class Form {
  kPacked,     // k / kGroup * stride + i * kGroup + k % kGroup
  kByRows,     // i * stride + k
  kByColumns,  // k * stride + i
};

// out (+)= (a * b + bias + start) * factors. Each of the last three may be null, but `factors` not
// if it accumulates.
struct Product {
  const float* a;
  Index stride, rows, depth;
  Tile b, out;
  const float* bias = nullptr;     // By row.
  Tile start = {};                 // Only without a bias.
  const float* factors = nullptr;  // By column.
  bool accumulates = false;
  Rounding rounding = Rounding::kNone;
};

// Rows [row, end) of the panel at `column`, kRows at a time.
template <Form kForm, class Terms, int kRows, int kVectors>
void multiply_strips(const Product& product, Index row, Index end, Index column) {
  const Product p = product;
  for (; row < end; row += kRows) {
    Vec sums[kRows][kVectors];
    if (p.bias) {
      JAXOPS_EACH(r, kRows) {
        JAXOPS_EACH(v, kVectors) sums[r][v] = splat(p.bias[row + r]);
      }
    } else {
      JAXOPS_EACH(r, kRows) {
        JAXOPS_EACH(v, kVectors) {
          sums[r][v] = p.start.data ? load(p.start[row + r] + column + v * kLanes) : Vec{};
        }
      }
    }
    const float* b = p.b.data + column;
    if constexpr (kForm == Form::kPacked) {
      const float* a = p.a + row * kGroup;
      Index left = p.depth;
      for (; left >= kGroup; left -= kGroup, a += p.stride, b += kGroup * p.b.stride) {
        add_products<false>(sums, a, kGroup, b, p.b.stride, kGroup);
      }
      for (; left > 0; --left, ++a, b += p.b.stride) add_products<false>(sums, a, kGroup, b, 0, 1);
    } else {
      const float* a = p.a + (kForm == Form::kByRows ? row * p.stride : row);
      add_products<kForm == Form::kByColumns, Terms>(sums, a, p.stride, b, p.b.stride, p.depth);
    }
    auto finish = [&](const auto& result) {
      float* out = p.out[row] + column;
      JAXOPS_EACH(r, kRows) {
        JAXOPS_EACH(v, kVectors) store(out + v * kLanes, result(out + v * kLanes, sums[r][v], v));
        out += p.out.stride;
      }
    };
    auto factor = [&](int v) { return load(p.factors + column + v * kLanes); };
    if (!p.factors) {
      finish([](const float*, Vec sum, int) { return sum; });
    } else if (p.accumulates) {
      finish([&](const float* old, Vec sum, int v) { return load(old) + sum * factor(v); });
    } else {
      finish([&](const float*, Vec sum, int v) { return sum * factor(v); });
    }
  }
}

template <Form kForm, class Terms, int... I>
JAXOPS_INLINE auto pick_strips(Index rows, Index vectors, std::integer_sequence<int, I...>) {
  static constexpr decltype(&multiply_strips<kForm, Terms, 1, 1>) kKernels[] = {
      multiply_strips<kForm, Terms, I / kTileVectors + 1, I % kTileVectors + 1>...};
  return kKernels[(rows - 1) * kTileVectors + vectors - 1];
}

// Strips are of even height, since a last one of a few rows would wait on its own multiply-adds.
template <Form kForm, class Terms>
void multiply_as(const Product& p, Index columns) {
  constexpr std::make_integer_sequence<int, kTileRows * kTileVectors> kAll;
  const int rows = static_cast<int>(p.rows), strips = (rows + kTileRows - 1) / kTileRows;
  const int height = rows / strips, taller = rows % strips * (height + 1);
  for (Index column = 0; column < columns; column += kTileColumns) {
    const Index vectors = ceil_div(min(columns - column, kTileColumns), kLanes);
    if (taller) pick_strips<kForm, Terms>(height + 1, vectors, kAll)(p, 0, taller, column);
    pick_strips<kForm, Terms>(height, vectors, kAll)(p, taller, rows, column);
  }
}

void multiply_in_bf16(Form form, const Product& p, Index columns);  // See bf16.h.

// Computes whole vectors that cover `columns`.
template <Form kForm>
JAXOPS_INLINE void multiply(const Product& p, Index columns) {
  if (p.rounding == Rounding::kBF16) return multiply_in_bf16(kForm, p, columns);
  multiply_as<kForm, FloatTerms>(p, columns);
}

// Applies `function` in place to arrays of vectors that cover `rows` by `columns` of a tile.
template <class Function>
JAXOPS_INLINE void transform(Tile tile, Index rows, Index columns, const Function& function) {
  for (Index j = 0; j < columns; j += kLanes) {
    Index row = 0;
    for (; row + kInterleave <= rows; row += kInterleave) {
      Vec x[kInterleave];
      JAXOPS_EACH(i, kInterleave) x[i] = load(tile[row + i] + j);
      function(x);
      JAXOPS_EACH(i, kInterleave) store(tile[row + i] + j, x[i]);
    }
    for (; row < rows; ++row) {
      Vec x[] = {load(tile[row] + j)};
      function(x);
      store(tile[row] + j, x[0]);
    }
  }
}

// The same with a function of one vector.
template <class Function>
JAXOPS_INLINE void transform_each(Tile tile, Index rows, Index columns, const Function& function) {
  transform(tile, rows, columns, [&](auto& x) {
    for (Vec& each : x) each = function(each);
  });
}

// Combines `term(row)` over [0, rows), in a fixed order and with several chains in flight.
template <class Term, class Combine>
JAXOPS_INLINE Vec reduce_rows(Index rows, Vec identity, const Term& term, const Combine& combine) {
  Vec parts[] = {identity, identity, identity, identity};
  Index row = 0;
  for (; row + 4 <= rows; row += 4) {
    JAXOPS_EACH(i, 4) parts[i] = combine(term(row + i), parts[i]);
  }
  for (; row < rows; ++row) parts[0] = combine(term(row), parts[0]);
  return combine(combine(parts[0], parts[1]), combine(parts[2], parts[3]));
}

template <class Term>
JAXOPS_INLINE Vec sum_rows(Index rows, const Term& term) {
  return reduce_rows(rows, Vec{}, term, [](Vec a, Vec b) { return a + b; });
}

// Makes column j of `to` the padded row `row(j, spare)`, which may be built in `spare`. `to` needs
// padded(width) rows, and `spares` kLanes.
template <class Row>
JAXOPS_INLINE void gather_columns(const Row& row, Index columns, Index width, Tile to,
                                  Tile spares) {
  for (Index j = 0; j < columns; j += kLanes) {
    const float* rows[kLanes] = {};
    for (int lane = 0; lane < kLanes; ++lane) {
      rows[lane] = j + lane < columns ? row(j + lane, spares[lane]) : rows[0];
    }
    for (Index k = 0; k < width; k += kLanes) {
      Vec square[kLanes];
      JAXOPS_EACH(i, kLanes) square[i] = load(rows[i] + k);
      transpose<kLanes / 2>(square, Lanes{});
      JAXOPS_EACH(i, kLanes) store(to[k + i] + j, square[i]);
    }
  }
}

}  // namespace jaxops::JAXOPS_VARIANT
