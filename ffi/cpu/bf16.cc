#include "ffi/cpu/bf16.h"

#include "ffi/cpu/bf16_terms.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

constexpr Index kWords = kBlockDepth / 2, kPairedColumns = 64;

// Sums of small integers are exact in any order, and every other eighth of a bf16 step is a tie.
bool agrees_with_portable_code() {
  const Vec ramp = __builtin_convertvector(lane_numbers(), Vec);
  const Vec low = 1.0f + ramp * 0x1p-9f, high = -3.0f - ramp * 0x1p-7f;
  const Vec left = (Vec)PortableBf16Terms::narrow(ramp - 3.0f, 7.0f - ramp);
  const Vec right = (Vec)PortableBf16Terms::narrow(ramp * 3.0f, ramp - 9.0f);
  Vec got[] = {ramp, (Vec)Bf16Terms::narrow(low, high)};
  Vec want[] = {ramp, (Vec)PortableBf16Terms::narrow(low, high)};
  Bf16Terms::add(got[0], left, right);
  PortableBf16Terms::add(want[0], left, right);
  return is_confirmed("bf16", got, want, sizeof got);
}

template <int... I>
JAXOPS_INLINE Shorts interleave(Vec even, Vec odd, std::integer_sequence<int, I...>) {
  return shuffle<(I / 2 + I % 2 * kLanes)...>(Bf16Terms::narrow(even, odd), Shorts{});
}

// `read(k)` gives one vector of row k. Beyond the last row are zeros.
template <class Read>
JAXOPS_INLINE void pair_column(const Read& read, Index depth, Tile to) {
  constexpr std::make_integer_sequence<int, 2 * kLanes> kAll;
  for (Index k = 0; k < depth / 2; ++k)
    store(to[k], interleave(read(2 * k), read(2 * k + 1), kAll));
  if (depth % 2) store(to[depth / 2], interleave(read(depth - 1), Vec{}, kAll));
}

// For a row of a left operand whose runs of kGroup terms lie `spacing` apart.
JAXOPS_INLINE void pair_terms(const float* row, Index depth, Index spacing, float* to) {
  for (Index k = 0; k < depth; k += 2 * kLanes) {
    const float* from = row + k / kGroup * spacing + k % kGroup;
    const Index left = depth - k;
    const Vec high = left > kLanes ? load_first(from + kLanes, left - kLanes) : Vec{};
    store(to + k / 2, Bf16Terms::narrow(load_first(from, left), high));
  }
}

// Moves a product's outputs, and all that goes with them, down and to the right.
Product moved(Product p, Index row, Index column) {
  p.out = p.out.from(row, column);
  if (p.bias) p.bias += row;
  if (p.start.data) p.start = p.start.from(row, column);
  if (p.factors) p.factors += column;
  return p;
}

}  // namespace

Rounding rounding_for(const Tensor& activations) {
  if (!Bf16Terms::kExists || activations.base.dtype != DType::kBF16) return Rounding::kNone;
  static const bool is_usable = Bf16Terms::is_offered() && agrees_with_portable_code();
  return is_usable ? Rounding::kBF16 : Rounding::kNone;
}

void pair_rows(Tile from, Index depth, Index columns, Tile to) {
  for (Index j = 0; j < columns; j += kLanes) {
    pair_column([&](Index k) { return load(from[k] + j); }, depth, to.from(0, j));
  }
}

void multiply_by_pairs(Form form, const Product& p, Index columns) {
  alignas(64) float words[kPairedRows * (kWords + 16)];
  const bool is_transposed = form == Form::kByColumns;
  const Tile left{words, is_transposed ? kPairedRows : kWords + 16};
  static_assert(kPairedRows % kLanes == 0);
  for (Index row = 0; row < p.rows; row += kPairedRows) {
    Product block = moved(p, row, 0);
    block.a = left.data, block.stride = left.stride;
    block.rows = min(kPairedRows, p.rows - row), block.depth = ceil_div(p.depth, 2);
    for (Index i = 0; i < block.rows; i += is_transposed ? kLanes : 1) {
      if (is_transposed) {
        auto read = [&](Index k) {
          return load_first(p.a + k * p.stride + row + i, block.rows - i);
        };
        pair_column(read, p.depth, left.from(0, i));
      } else if (form == Form::kPacked) {
        pair_terms(p.a + (row + i) * kGroup, p.depth, p.stride, left[i]);
      } else {
        pair_terms(p.a + (row + i) * p.stride, p.depth, kGroup, left[i]);
      }
    }
    if constexpr (Bf16Terms::kExists) {  // The other variants need not compile these kernels.
      is_transposed ? multiply_as<Form::kByColumns, Bf16Terms>(block, columns)
                    : multiply_as<Form::kByRows, Bf16Terms>(block, columns);
    }
  }
}

void multiply_in_bf16(Form form, const Product& p, Index columns) {
  alignas(64) float words[kWords * (kPairedColumns + 16)];
  const Tile right{words, kPairedColumns + 16};
  // How far apart the left operand's runs of kGroup terms lie.
  const Index spacing = form == Form::kPacked   ? p.stride
                        : form == Form::kByRows ? kGroup
                                                : kGroup * p.stride;
  for (Index column = 0; column < columns; column += kPairedColumns) {
    const Index width = min(kPairedColumns, columns - column);
    Product block = moved(p, 0, column);
    block.b = right;
    for (Index k = 0; k < max(p.depth, 1); k += kBlockDepth) {
      block.a = p.a + k / kGroup * spacing, block.depth = min(kBlockDepth, p.depth - k);
      pair_rows(p.b.from(k, column), block.depth, width, right);
      multiply_by_pairs(form, block, width);
      // Further terms are added to these.
      block.bias = nullptr, block.accumulates = block.factors;
      block.start = block.factors ? Tile{} : block.out;
    }
  }
}

}  // namespace jaxops::JAXOPS_VARIANT
