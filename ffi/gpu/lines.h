// The factors of patch.h: short lines, and where their elements lie.
//
// Lines hold what `Chunk::as_factor` gives. A lane reads or writes a *run* of one, which starts at
// a multiple of its length. The layouts in shared memory are chosen to have no bank conflicts.
#pragma once

#include "ffi/gpu/fragments.h"

namespace jaxops::gpu {

// How FP8 factors are stored. NVIDIA's FP8 instructions are of no use: Ada's keep about 13 bits of
// their sums, and Hopper's `mma.sync` widens both factors anew for each product.
using Fp8 = std::conditional_t<kIsNvidia, WideE4M3, E4M3>;

// The type that a chip multiplies factors of type T in. Widening FP8 is exact.
#ifdef JAXOPS_WMMA12
template <class T>
using Multiplied = T;
#else
template <class T>
using Multiplied = std::conditional_t<std::is_same_v<T, Fp8>, F16, T>;
#endif

// Runs of lines whose chunks are whole. `Self` has `at(line, column)`.
template <class T, class Self>
struct InChunks {
  using Element = T;
  static constexpr bool kIsDealt = false;
  template <int N>
  using Part = Chunk<T, (N < kPerChunk<T> ? N : kPerChunk<T>)>;

  template <int N>
  JAXOPS_DEVICE Chunk<T, N> read(int line, int column) const {
    Chunk<T, N> run;
    JAXOPS_EACH(i, run.kWords / Part<N>::kWords) {
      const auto part = Part<N>::at(self().at(line, column + i * kPerChunk<T>));
      JAXOPS_EACH(j, part.kWords) run.words[i * part.kWords + j] = part.words[j];
    }
    return run;
  }

  template <int N>
  JAXOPS_DEVICE void write(int line, int column, const Chunk<T, N>& run) const {
    JAXOPS_EACH(i, run.kWords / Part<N>::kWords) {
      Part<N> part;
      JAXOPS_EACH(j, part.kWords) part.words[j] = run.words[i * part.kWords + j];
      part.put(self().at(line, column + i * kPerChunk<T>));
    }
  }

 private:
  JAXOPS_DEVICE const Self& self() const { return static_cast<const Self&>(*this); }
};

// Lines of a group's length, one after another in global memory. The next slab is `step` further.
template <class T>
struct GlobalLines : InChunks<T, GlobalLines<T>> {
  static constexpr int kLength = kGroup;
  T* data;
  int step;

  // A lane's run of TF32 is two chunks. The even chunks come first, so each read takes whole
  // sectors.
  JAXOPS_DEVICE T* at(int line, int column) const {
    if (std::is_same_v<T, TF32>) column = (column & 4) << 2 | (column & 24) >> 1 | (column & 3);
    return data + line * kLength + column;
  }
};

// The same in shared memory, from line `first` of a slab on, which is a multiple of 16.
//
// Eight lines take turns, chunk by chunk, so the same chunk of each fills the banks once. Their
// order varies, so that this also holds for the other sets of eight that are read together: two
// neighbours in every four, and one corner of the 2x2 cells in windows of side 4 or 8.
//
// Where `ldmatrix` reads them, a line `kIsDealt`: each of its chunks has one word of each of the
// four lanes' runs. Fragments then arrive in the very registers that the product takes.
template <class T>
struct SharedLines {
  using Element = T;
  static constexpr int kLength = kGroup;
  static constexpr bool kIsDealt = kIsNvidia && !std::is_same_v<Path<Multiplied<T>>, FmaPath>;
  T* data;  // Of line `first`.
  int first, step;

  // As if `first` were 0.
  static JAXOPS_DEVICE int offset(int line, int index) {
    constexpr int kChunks = kLength / kPerChunk<T>;
    int turn = (line & 7) ^ (line & 8 ? 6 : 0) ^ (line & 16 ? 3 : 0);
    if (!kIsDealt) turn ^= index & 6;  // Lanes that share a line write every other chunk.
    return (((line >> 3) * kChunks + index) * 8 + turn) * kPerChunk<T>;
  }
  JAXOPS_DEVICE T* at(int offset) const {
    return data + (offset ^ (first & 16 ? 3 * kPerChunk<T> : 0));
  }
  static constexpr int kChunkStride = 8 * kPerChunk<T>;  // Between those of a line that is dealt.

  template <int N>
  JAXOPS_DEVICE Chunk<T, N> read(int line, int column) const {
    if constexpr (kIsDealt) {
      Chunk<T, N> run;
      JAXOPS_EACH(i, run.kWords) run.words[i] = words(line, i)[column / N];
      return run;
    } else {
      return Whole{{}, *this}.template read<N>(line, column);
    }
  }

  template <int N>
  JAXOPS_DEVICE void write(int line, int column, const Chunk<T, N>& run) const {
    if constexpr (kIsDealt) {
      JAXOPS_EACH(i, run.kWords) words(line, i)[column / N] = run.words[i];
    } else {
      Whole{{}, *this}.write(line, column, run);
    }
  }

 private:
  JAXOPS_DEVICE uint32_t* words(int line, int index) const {
    return reinterpret_cast<uint32_t*>(at(offset(line, 0)) + index * kChunkStride);
  }

  struct Whole : InChunks<T, Whole> {
    const SharedLines& lines;
    JAXOPS_DEVICE T* at(int line, int column) const {
      return lines.at(offset(line, column / kPerChunk<T>)) + column % kPerChunk<T>;
    }
  };
};

// Up to 32 lines of 16 elements in shared memory. Lines that are eight apart are read or written
// together, and so they lie in different quarters of the banks.
template <class T>
struct ShortLines : InChunks<T, ShortLines<T>> {
  static constexpr int kLength = kSide;
  T* data;

  JAXOPS_DEVICE T* at(int line, int column) const {
    const int quarter = (line >> 2 & 2) | (line >> 4 & 1);
    return data + ((line * kLength + column) ^ quarter * 2 * kPerChunk<T>);
  }
};

}  // namespace jaxops::gpu
