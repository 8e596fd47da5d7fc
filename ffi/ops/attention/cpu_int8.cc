#include "ffi/ops/attention/cpu_int8.h"

#include "ffi/cpu/int8_terms.h"
#include "ffi/cpu/micro_kernel.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

// Here the signed codes are on the left, and the weights' levels on the right.
template <class Terms>
struct Swapped : Terms {
  // What is taken from each level, where the instruction has no unsigned bytes.
  static constexpr uint32_t kShift = Terms::kCodes == 4 && Terms::kOffset == 0 ? 128 : 0;
  static JAXOPS_INLINE void add(Bits& sum, Bits left, Bits right) { Terms::add(sum, right, left); }
};

// Adds two vectors of words, code by code.
template <class Terms>
JAXOPS_INLINE Bits add_codes(Bits a, Bits b) {
  using Octets = uint8_t __attribute__((vector_size(4 * kLanes)));
  return Terms::kCodes == 4 ? (Bits)((Octets)a + (Octets)b) : (Bits)((Shorts)a + (Shorts)b);
}

}  // namespace

Index Int8Values::floats(Index width) {
  return (kNotes + code_words(kKeyTile)) * tile_stride(width);
}

Int8Values::Int8Values(Index width, float* memory)
    : width_(width), notes_{memory, tile_stride(width)}, words_(notes_.from(kNotes, 0)) {}

template <class Terms>
void Int8Values::set_as(Tile values, Index keys) const {
  for (Index e = 0; e < width_; e += kLanes) {
    Vec mean{}, peak{};
    for (Index k = 0; k < keys; ++k) mean += load(values[k] + e);
    mean /= static_cast<float>(keys);
    auto centred = [&](Index k) { return k < keys ? load(values[k] + e) - mean : Vec{}; };
    for (Index k = 0; k < keys; ++k) peak = larger(absolute(centred(k)), peak);
    const Vec inverse = peak > 0.0f ? 127.0f / peak : Vec{};
    Bits total{};
    for (Index k = 0; k < keys; k += Terms::kCodes) {
      auto code = [&](int i) { return nearest_code(centred(k + i) * inverse); };
      store(words_[k / Terms::kCodes] + e, to_words<Terms>(code, total));
    }
    store(notes_[kMean] + e, mean);
    store(notes_[kScale] + e, peak / 127.0f);
    store(notes_[kStart] + e, total * Swapped<Terms>::kShift);
  }
}

void Int8Values::set(Tile values, Index keys) const {
  has_byte_dots() ? set_as<DotTerms>(values, keys) : set_as<PairTerms>(values, keys);
}

template <class Terms, int kRows>
__attribute__((noinline)) void Int8Values::add_strips(Index row, Tile levels, Index words,
                                                      const float* steps, const float* totals,
                                                      Tile out) const {
  for (; row + kRows <= width_; row += kRows) {
    Bits sums[kRows][kTileVectors];
    JAXOPS_EACH(r, kRows) {
      const Bits start =
          Swapped<Terms>::kShift ? Terms::broadcast(notes_[kStart] + row + r) : Bits{};
      JAXOPS_EACH(v, kTileVectors) sums[r][v] = start;
    }
    add_products<true, Swapped<Terms>>(sums, words_.data + row, words_.stride, levels.data,
                                       kTileColumns, words);
    JAXOPS_EACH(r, kRows) {
      const float mean = notes_[kMean][row + r], scale = notes_[kScale][row + r];
      JAXOPS_EACH(v, kTileVectors) {
        float* address = out[row + r] + v * kLanes;
        const Vec sum = __builtin_convertvector((Mask)sums[r][v], Vec) * scale;
        const Vec average = load(address) + load(totals + v * kLanes) * mean;
        store(address, average + sum * load(steps + v * kLanes));
      }
    }
  }
  if constexpr (kRows > 1) add_strips<Terms, kRows - 1>(row, levels, words, steps, totals, out);
}

template <class Terms>
void Int8Values::add_as(Tile weights, Index keys, const float* peaks, const float* totals,
                        Tile out) const {
  float steps[kTileColumns];
  Vec inverse[kTileVectors];
  JAXOPS_EACH(v, kTileVectors) {
    const Vec peak = load(peaks + v * kLanes);
    inverse[v] = peak > 0x1p-100f ? 255.0f / peak : Vec{};
    store(steps + v * kLanes, peak / 255.0f);
  }
  float* const data = weights.data;
  for (Index k = 0; k < keys; k += Terms::kCodes) {
    JAXOPS_EACH(v, kTileVectors) {
      // A key beyond the last has a value of 0, so any level will do for it.
      auto level = [&](int i) {
        const Vec weight = load(data + (k + i) * kTileColumns + v * kLanes);
        return ((Bits)(weight * inverse[v] + kCodeRounder) & 0xffu) ^ Swapped<Terms>::kShift;
      };
      Bits unused{};
      store(data + k / Terms::kCodes * kTileColumns + v * kLanes, to_words<Terms>(level, unused));
    }
  }
  add_strips<Terms>(0, weights, ceil_div(keys, Terms::kCodes), steps, totals, out);
}

void Int8Values::add_product(Tile weights, Index keys, const float* peaks, const float* totals,
                             Tile out) const {
  has_byte_dots() ? add_as<DotTerms>(weights, keys, peaks, totals, out)
                  : add_as<PairTerms>(weights, keys, peaks, totals, out);
}

Index Int8Vectors::floats(Index vectors, Index depth) {
  return (1 + vectors * (code_words(depth) + kNotes)) * kTileColumns;
}

Int8Vectors::Int8Vectors(Tile panels, Index vectors, Index split, Index depth, float* memory)
    : has_dots_(has_byte_dots()), height_(code_words(depth) + kNotes), scales_(memory) {
  has_dots_ ? set_as<DotTerms>(panels, vectors, split, depth)
            : set_as<PairTerms>(panels, vectors, split, depth);
}

template <class Terms>
void Int8Vectors::set_as(Tile panels, Index vectors, Index split, Index depth) const {
  Vec peaks[2][kTileVectors] = {}, inverse[kTileVectors];
  for (Index index = 0; index < vectors; ++index) {
    Vec own[kTileVectors] = {};
    for (Index k = 0; k < depth; ++k) {
      const float* row = panels[index * (depth + 1) + k];
      JAXOPS_EACH(v, kTileVectors) own[v] = larger(absolute(load(row + v * kLanes)), own[v]);
    }
    Vec* side = peaks[index >= split];
    JAXOPS_EACH(v, kTileVectors) side[v] = larger(own[v], side[v]);
  }
  JAXOPS_EACH(v, kTileVectors) {
    const Vec span = peaks[0][v] + peaks[1][v];  // 126 codes, and half of one for each rounding.
    inverse[v] = span > 0.0f ? 126.0f / span : Vec{};
    store(scales_ + v * kLanes, span / 126.0f);
  }
  for (Index index = 0; index < vectors; ++index) {
    JAXOPS_EACH(v, kTileVectors) {
      const Tile from = panels.from(index * (depth + 1), v * kLanes);
      const Tile to = vector(index).from(0, v * kLanes), notes = to.from(height_ - kNotes, 0);
      Bits total{};
      for (Index k = 0; k < depth; k += Terms::kCodes) {
        auto code = [&](int i) {
          return k + i < depth ? nearest_code(load(from[k + i]) * inverse[v]) : Bits{};
        };
        store(to[k / Terms::kCodes], to_words<Terms>(code, total));
      }
      store(notes[kTotal], total);
      store(notes[kBias], load(from[depth]));
    }
  }
}

template <class Terms, int kRows>
void Int8Vectors::score_as(Tile tokens, Index rows, Tile a, Tile b, Tile out) const {
  if constexpr (kRows > 1) {
    if (rows < kRows) return score_as<Terms, kRows - 1>(tokens, rows, a, b, out);
  }
  const Index words = height_ - kNotes;
  auto at = [](Tile tile, Index row, int v) { return tile.data + row * kTileColumns + v * kLanes; };
  auto total = [&](int v) {
    return load<Bits>(at(a, words + kTotal, v)) + load<Bits>(at(b, words + kTotal, v));
  };
  Bits sums[kRows][kTileVectors];
  JAXOPS_EACH(r, kRows) {
    JAXOPS_EACH(v, kTileVectors) sums[r][v] = total(v) * -static_cast<uint32_t>(Terms::kOffset);
  }
#pragma GCC unroll 4
  for (Index k = 0; k < words; ++k) {
    float right[kTileColumns];
    JAXOPS_EACH(v, kTileVectors) {
      store(right + v * kLanes, add_codes<Terms>(load<Bits>(at(a, k, v)), load<Bits>(at(b, k, v))));
    }
    add_products<false, Terms>(sums, tokens.data + kRowHeader + k, tokens.stride, right, 0, 1);
  }
  JAXOPS_EACH(v, kTileVectors) {
    const Vec scale = load(scales_ + v * kLanes),
              all = __builtin_convertvector((Mask)total(v), Vec);
    const Vec bias = load(at(a, words + kBias, v)) + load(at(b, words + kBias, v));
    JAXOPS_EACH(r, kRows) {
      const float step = tokens[r][0], centre = tokens[r][1];
      const Vec sum = __builtin_convertvector((Mask)sums[r][v], Vec) * step + all * centre;
      store(out[r] + v * kLanes, sum * scale + bias);
    }
  }
}

void Int8Vectors::score(Tile tokens, Index rows, Index a, Index b, Tile out) const {
  has_dots_ ? score_as<DotTerms>(tokens, rows, vector(a), vector(b), out)
            : score_as<PairTerms>(tokens, rows, vector(a), vector(b), out);
}

}  // namespace jaxops::JAXOPS_VARIANT
