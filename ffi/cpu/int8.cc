#include "ffi/cpu/int8.h"

#include "ffi/cpu/int8_terms.h"
#include "ffi/cpu/micro_kernel.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

constexpr Index kHeader = 2;  // A rounded row starts with its step and its centre.

using Bytes = uint8_t __attribute__((vector_size(kLanes)));

// In two steps, or GCC moves the lanes one by one.
JAXOPS_INLINE Bytes low_bytes(Bits words) {
  return __builtin_convertvector(__builtin_convertvector(words, Halves), Bytes);
}

// The nearest even integer, as a signed byte. Whatever `x` is, the result is a valid code.
JAXOPS_INLINE Bits nearest(Vec x) { return WordTerms::field<8>((Bits)(x + 0x1.8p23f), 0); }

Index words_of(Index depth) {
  return ceil_div(depth, DotTerms::is_available() ? DotTerms::kCodes : PairTerms::kCodes);
}

}  // namespace

Index Int8Matrix::floats(Index depth, Index columns) {
  return (words_of(depth) + kNotes) * round_up(columns, kTileColumns);
}

Int8Matrix::Int8Matrix(Index depth, Index columns, float* memory)
    : has_dots_(DotTerms::is_available()),
      depth_(depth),
      columns_(columns),
      words_(words_of(depth)),
      panels_(memory + kNotes * round_up(columns, kTileColumns)),
      notes_{memory, round_up(columns, kTileColumns)} {}

template <class Terms>
void Int8Matrix::set_panel_as(Index column, Rows matrix) const {
  constexpr int kWidth = 32 / Terms::kCodes;
  const Index count = min(kTileColumns, columns_ - column);
  float spare[kTileColumns] = {};
  auto row = [&](Index k) -> const float* {
    const Pointer from = k < depth_ ? matrix[k] : Pointer{};
    return count == kTileColumns ? read_row(from, count, spare) : load_row(from, count, spare);
  };
  Vec peak[kTileVectors] = {}, poison[kTileVectors] = {}, inverse[kTileVectors];
  for (Index k = 0; k < depth_; ++k) {
    if (k + 8 < depth_) prefetch(matrix[k + 8], count);
    const float* values = row(k);
    JAXOPS_EACH(v, kTileVectors) {
      const Vec w = load(values + v * kLanes);
      peak[v] = larger(absolute(w), peak[v]);
      poison[v] += w * 0.0f;
    }
  }
  JAXOPS_EACH(v, kTileVectors) inverse[v] = peak[v] > 0.0f ? 127.0f / peak[v] : Vec{};

  Bits totals[kTileVectors] = {};
  for (Index word = 0; word < words_; ++word) {
    Bits words[kTileVectors] = {};
    JAXOPS_EACH(i, Terms::kCodes) {
      const float* values = row(word * Terms::kCodes + i);
      JAXOPS_EACH(v, kTileVectors) {
        const Bits code = nearest(load(values + v * kLanes) * inverse[v]);
        totals[v] += code;
        words[v] |= (code & ((1u << kWidth) - 1)) << i * kWidth;
      }
    }
    float* to = panels_ + column * words_ + word * kTileColumns;
    JAXOPS_EACH(v, kTileVectors) store(to + v * kLanes, words[v]);
  }
  JAXOPS_EACH(v, kTileVectors) {
    const Tile notes = notes_.from(0, column + v * kLanes);
    const Vec scale = peak[v] / 127.0f + poison[v];
    store(notes[kScale], scale);
    store(notes[kScaledTotal], scale * __builtin_convertvector((Mask)totals[v], Vec));
    store(notes[kStart], Bits{} - totals[v] * static_cast<uint32_t>(Terms::kOffset));
  }
}

void Int8Matrix::set_panel(Index column, Rows values) const {
  has_dots_ ? set_panel_as<DotTerms>(column, values) : set_panel_as<PairTerms>(column, values);
}

Tile Int8Matrix::take_codes(Index rows, Scratch& scratch) const {
  return take_tile(rows, kHeader + padded(words_), scratch);
}

template <class Terms>
void Int8Matrix::round_as(const float* row, float* codes) const {
  const Index n = depth_, whole = n / kLanes * kLanes;
  const Vec first = splat(n ? row[0] : 0.0f);
  Vec low = first, high = first, poison{};
  auto meet = [&](Vec x) {
    low = smaller(x, low);
    high = larger(x, high);
    poison = (Vec)((Bits)poison | (Bits)(x - x));
  };
  for (Index i = 0; i < whole; i += kLanes) meet(load(row + i));
  if (whole < n) meet(first_lanes(n - whole) ? load(row + whole) : first);
  const float least = -largest_of(-low), range = largest_of(high) - least + sum_of(poison);
  const float inverse = range > 0.0f ? 255.0f / range : 0.0f;
  codes[0] = range / 255.0f;
  codes[1] = least + 128.0f * codes[0];

  char* to = reinterpret_cast<char*>(codes + kHeader);
  for (Index i = 0; i < n; i += kLanes) {
    // Its low byte is the code plus 128.
    const Bits bits = (Bits)((load(row + i) - least) * inverse + 0x1.8p23f);
    if constexpr (Terms::kCodes == 4) {
      store(to + i, low_bytes(bits ^ (128u - Terms::kOffset)));
    } else {
      store(to + 2 * i, __builtin_convertvector((bits & 0xffu) - 128u, Halves));
    }
  }
}

void Int8Matrix::round(const float* row, float* codes) const {
  has_dots_ ? round_as<DotTerms>(row, codes) : round_as<PairTerms>(row, codes);
}

template <class Terms, int kRows>
void Int8Matrix::multiply_as(Tile codes, Index rows, Index column, Tile out) const {
  const Tile notes = notes_.from(0, column);
  for (; rows >= kRows; rows -= kRows, codes = codes.from(kRows, 0), out = out.from(kRows, 0)) {
    Bits sums[kRows][kTileVectors];
    JAXOPS_EACH(r, kRows) {
      JAXOPS_EACH(v, kTileVectors) sums[r][v] = load<Bits>(notes[kStart] + v * kLanes);
    }
    add_products<false, Terms>(sums, codes.data + kHeader, codes.stride, panels_ + column * words_,
                               kTileColumns, words_);
    JAXOPS_EACH(r, kRows) {
      const float step = codes[r][0], centre = codes[r][1];
      JAXOPS_EACH(v, kTileVectors) {
        const Vec sum = __builtin_convertvector((Mask)sums[r][v], Vec) * step;
        // Adding 0 rounds this product, so every kRows fuses the other one and gives the same bits.
        const Vec shift = load(notes[kScaledTotal] + v * kLanes) * centre + 0.0f;
        store(out[r] + v * kLanes, sum * load(notes[kScale] + v * kLanes) + shift);
      }
    }
  }
  if constexpr (kRows > 1) {
    if (rows > 0) multiply_as<Terms, kRows - 1>(codes, rows, column, out);
  }
}

void Int8Matrix::multiply(Tile codes, Index rows, Index column, Tile out) const {
  has_dots_ ? multiply_as<DotTerms>(codes, rows, column, out)
            : multiply_as<PairTerms>(codes, rows, column, out);
}

}  // namespace jaxops::JAXOPS_VARIANT
