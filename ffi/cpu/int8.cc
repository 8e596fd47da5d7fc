#include "ffi/cpu/int8.h"

#include "ffi/cpu/int8_terms.h"
#include "ffi/cpu/micro_kernel.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

constexpr Index kHeader = 2;  // A rounded row starts with its step and its centre.

using Bytes = uint8_t __attribute__((vector_size(kLanes)));

// The nearest even integer, as a signed byte. Whatever `x` is, the result is a valid code.
JAXOPS_INLINE Bits nearest(Vec x) { return WordTerms::field<8>((Bits)(x + 0x1.8p23f), 0); }

}  // namespace

Int8Layer::Int8Layer(Index inputs, Index outputs, Context& context)
    : has_dots_(DotTerms::is_available()),
      inputs_(inputs),
      outputs_(outputs),
      words_(ceil_div(inputs, has_dots_ ? DotTerms::kCodes : PairTerms::kCodes)) {
  const Index columns = round_up(outputs, kTileColumns);
  panels_ = context.shared(words_ * columns);
  notes_ = {context.shared(kNotes * columns), columns};
}

// One panel.
template <class Terms>
void Int8Layer::pack_columns(Pointer weight, Index column, float* spare) const {
  constexpr int kWidth = 32 / Terms::kCodes;
  const Index count = min(kTileColumns, outputs_ - column);
  auto row = [&](Index k) {
    const Pointer from = k < inputs_ ? weight + (k * outputs_ + column) : Pointer{};
    if (count == kTileColumns) return read_row(from, count, spare);
    copy({}, kTileColumns, pointer_to(spare));
    return static_cast<const float*>(load_row(from, count, spare));
  };
  Vec peak[kTileVectors] = {}, poison[kTileVectors] = {}, inverse[kTileVectors];
  for (Index k = 0; k < inputs_; ++k) {
    if (k + 8 < inputs_) prefetch(weight + ((k + 8) * outputs_ + column), count);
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

void Int8Layer::set_weights(Pointer weight, Pointer bias, Context& context) {
  load_row(bias, outputs_, notes_[kBias]);
  const auto pack =
      has_dots_ ? &Int8Layer::pack_columns<DotTerms> : &Int8Layer::pack_columns<PairTerms>;
  context.parallel_ranges(ceil_div(outputs_, kTileColumns), inputs_ * kTileColumns,
                          [&](Index first, Index count, Scratch& scratch) {
                            float* spare = scratch.take(kTileColumns);
                            for (Index panel = first; panel < first + count; ++panel) {
                              (this->*pack)(weight, panel * kTileColumns, spare);
                            }
                          });
}

Tile Int8Layer::take_codes(Index rows, Scratch& scratch) const {
  return take_tile(rows, kHeader + padded(words_), scratch);
}

template <class Terms>
void Int8Layer::round_as(const float* row, float* codes) const {
  const Index n = inputs_, whole = n / kLanes * kLanes;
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
      store(to + i, __builtin_convertvector(bits ^ (128u - Terms::kOffset), Bytes));
    } else {
      store(to + 2 * i, __builtin_convertvector((bits & 0xffu) - 128u, Halves));
    }
  }
}

void Int8Layer::round(const float* row, float* codes) const {
  has_dots_ ? round_as<DotTerms>(row, codes) : round_as<PairTerms>(row, codes);
}

template <class Terms, int kRows>
void Int8Layer::multiply_tile(Tile codes, Index rows, Index column, Tile out) const {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_tile<Terms, kRows - 1>(codes, rows, column, out);
  }
  const Tile notes = notes_.from(0, column);
  Bits sums[kRows][kTileVectors];
  JAXOPS_EACH(r, kRows) {
    JAXOPS_EACH(v, kTileVectors) sums[r][v] = load<Bits>(notes[kStart] + v * kLanes);
  }
  add_products<false, Terms>(sums, codes.data + kHeader, codes.stride, panels_ + column * words_,
                             kTileColumns, words_);
  JAXOPS_EACH(r, kRows) {
    JAXOPS_EACH(v, kTileVectors) {
      const Vec sum = __builtin_convertvector((Mask)sums[r][v], Vec) * codes[r][0];
      store(out[r] + v * kLanes, sum * load(notes[kScale] + v * kLanes) +
                                     load(notes[kScaledTotal] + v * kLanes) * codes[r][1]);
    }
  }
}

void Int8Layer::apply(Tile codes, Index rows, Activation activation, Rows residual, Rows out,
                      Scratch& scratch) const {
  const auto multiply =
      has_dots_ ? &Int8Layer::multiply_tile<DotTerms> : &Int8Layer::multiply_tile<PairTerms>;
  const Index most = max(min(kBlockFloats / max(words_, 1), 512) / kTileColumns, 1) * kTileColumns;
  const Tile sums = take_tile(kTileRows + 1, most, scratch);
  for (Index first = 0; first < outputs_; first += most) {
    const Index width = min(most, outputs_ - first),
                pace = ceil_div(kTileRows * kTileColumns, width);
    for (Index row = 0; row < rows; row += kTileRows) {
      const Index count = min(kTileRows, rows - row);
      const Rows added{residual[row] + first, residual.stride},
          result{out[row] + first, out.stride};
      Upcoming read{added.first, added.stride, count, width};
      Upcoming written{result.first, result.stride, count, width};
      for (Index j = 0; j < width; j += kTileColumns) {
        read.fetch(pace);
        written.fetch(pace);
        (this->*multiply)(codes.from(row, 0), count, first + j, sums.from(0, j));
      }
      finish_rows(sums, count, width, notes_[kBias] + first, activation, added, result,
                  sums[kTileRows]);
    }
  }
}

}  // namespace jaxops::JAXOPS_VARIANT
