#include "ffi/cpu/int8.h"

#include "ffi/cpu/int8_terms.h"
#include "ffi/cpu/micro_kernel.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

using Bytes = uint8_t __attribute__((vector_size(kLanes)));

// In two steps, or GCC moves the lanes one by one.
JAXOPS_INLINE Bytes low_bytes(Bits words) {
  return __builtin_convertvector(__builtin_convertvector(words, Halves), Bytes);
}

bool dots_agree_with_portable_code() {
  const Bits ramp = (Bits)lane_numbers() + 1u, left = ramp * 0x9e3779b9u,
             right = ramp * 0x85ebca6bu;
  Bits got = ramp, want = ramp;
  DotTerms::add(got, left, right);
  WordTerms::add_portably<DotTerms::kCodes, DotTerms::kOffset>(want, left, right);
  return is_confirmed("int8", &got, &want, sizeof got);
}

template <class Terms>
void round_as(const float* row, Index n, float* codes) {
  const Index whole = n / kLanes * kLanes;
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

  char* to = reinterpret_cast<char*>(codes + kRowHeader);
  for (Index i = 0; i < n; i += kLanes) {
    // Its low byte is the code plus 128.
    const Bits bits = (Bits)((load(row + i) - least) * inverse + kCodeRounder);
    if constexpr (Terms::kCodes == 4) {
      store(to + i, low_bytes(bits ^ (128u - Terms::kOffset)));
    } else {
      store(to + 2 * i, __builtin_convertvector((bits & 0xffu) - 128u, Halves));
    }
  }
}

}  // namespace

bool has_byte_dots() {
  static const bool is_usable = DotTerms::is_offered() && dots_agree_with_portable_code();
  return is_usable;
}

Index code_words(Index codes) {
  return ceil_div(codes, has_byte_dots() ? DotTerms::kCodes : PairTerms::kCodes);
}

void round_row(const float* row, Index n, float* codes) {
  has_byte_dots() ? round_as<DotTerms>(row, n, codes) : round_as<PairTerms>(row, n, codes);
}

Index Int8Matrix::floats(Index depth, Index columns) {
  return (code_words(depth) + kNotes) * round_up(columns, kTileColumns);
}

Int8Matrix::Int8Matrix(Index depth, Index columns, float* memory)
    : has_dots_(has_byte_dots()),
      depth_(depth),
      columns_(columns),
      words_(code_words(depth)),
      panels_(memory + kNotes * round_up(columns, kTileColumns)),
      notes_{memory, round_up(columns, kTileColumns)} {}

// `codes(k, out)` writes the panel's row k.
template <class Terms, class Codes>
void Int8Matrix::pack_as(Index column, const Codes& codes, const float* scales) const {
  Bits totals[kTileVectors] = {};
  for (Index word = 0; word < words_; ++word) {
    Bits rows[Terms::kCodes][kTileVectors] = {};
    JAXOPS_EACH(i, Terms::kCodes) {
      if (word * Terms::kCodes + i < depth_) codes(word * Terms::kCodes + i, rows[i]);
    }
    float* to = panels_ + column * words_ + word * kTileColumns;
    JAXOPS_EACH(v, kTileVectors) {
      store(to + v * kLanes, to_words<Terms>([&](int i) { return rows[i][v]; }, totals[v]));
    }
  }
  JAXOPS_EACH(v, kTileVectors) {
    const Tile notes = notes_.from(0, column + v * kLanes);
    const Vec scale = load(scales + v * kLanes);
    store(notes[kScale], scale);
    store(notes[kScaledTotal], scale * __builtin_convertvector((Mask)totals[v], Vec));
    store(notes[kStart], Bits{} - totals[v] * static_cast<uint32_t>(Terms::kOffset));
  }
}

template <class Codes>
void Int8Matrix::pack(Index column, const Codes& codes, const float* scales) const {
  has_dots_ ? pack_as<DotTerms>(column, codes, scales) : pack_as<PairTerms>(column, codes, scales);
}

void Int8Matrix::set_panel(Index column, Rows matrix) const {
  const Index count = min(kTileColumns, columns_ - column);
  float spare[kTileColumns] = {}, scales[kTileColumns];
  auto row = [&](Index k) -> const float* {
    return count == kTileColumns ? read_row(matrix[k], count, spare)
                                 : load_row(matrix[k], count, spare);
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
  JAXOPS_EACH(v, kTileVectors) {
    inverse[v] = peak[v] > 0.0f ? 127.0f / peak[v] : Vec{};
    store(scales + v * kLanes, peak[v] / 127.0f + poison[v]);
  }
  auto round = [&](Index k, Bits* out) {
    const float* values = row(k);
    JAXOPS_EACH(v, kTileVectors) out[v] = nearest_code(load(values + v * kLanes) * inverse[v]);
  };
  pack(column, round, scales);
}

void Int8Matrix::set_panel(Index column, Rows codes, Pointer scales) const {
  const Index count = min(kTileColumns, columns_ - column);
  float wide_scales[kTileColumns] = {};
  char spare[kTileColumns] = {};
  auto widen = [&](Index k, Bits* out) {
    if (k + 16 < depth_) prefetch(codes[k + 16], count);
    const char* row = codes[k].bytes;
    if (count < kTileColumns) row = static_cast<char*>(__builtin_memcpy(spare, row, count));
    JAXOPS_EACH(v, kTileVectors) {
      const Halves halves = __builtin_convertvector(load<Bytes>(row + v * kLanes), Halves);
      out[v] = WordTerms::field<8>(__builtin_convertvector(halves, Bits), 0);
    }
  };
  pack(column, widen, load_row(scales, count, wide_scales));
}

template <class Terms, int kRows>
void Int8Matrix::multiply_as(Tile codes, Index rows, Index column, Tile out) const {
  const Tile notes = notes_.from(0, column);
  for (; rows >= kRows; rows -= kRows, codes = codes.from(kRows, 0), out = out.from(kRows, 0)) {
    Bits sums[kRows][kTileVectors];
    JAXOPS_EACH(r, kRows) {
      JAXOPS_EACH(v, kTileVectors) sums[r][v] = load<Bits>(notes[kStart] + v * kLanes);
    }
    add_products<false, Terms>(sums, codes.data + kRowHeader, codes.stride,
                               panels_ + column * words_, kTileColumns, words_);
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
