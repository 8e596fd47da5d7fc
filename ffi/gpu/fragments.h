// One interface to every chip's matrix instructions.
//
// A warp adds a [16, depth] by [depth, 16] product to 16 x 16 sums. The rows of the left factor and
// the columns of the right one are both called lines. `Path<T>` multiplies factors of type T:
//
//   Layout, Sums             which sums each lane holds
//   kDepth                   of one product
//   kUnroll                  how many products' fragments the registers have room for
//   left, right              load a fragment of a tile in shared memory
//   from_sums(sums, step)    the left fragment made of `kDepth` columns of an earlier result, whose
//                            right factor must be a tile that `kFollowsSums`
//   multiply(sums, a, b)
//
// The layouts agree with the fragment traits in NVIDIA's CUTLASS, and with AMD's matrix instruction
// calculator and Composable Kernel. check.cu tests them on the device before its first use.
#pragma once

#include "ffi/gpu/chunk.h"

namespace jaxops::gpu {

constexpr int kSide = 16;

// A lane holds `kRows` by `kColumns` sums. The `kMates` lanes that hold the rest of its rows are
// `kMateStride` apart, and columns come in runs of `kRun`, dealt to those lanes in turn.
template <int kMates_, int kMateStride_, int kRun_>
struct SumLayout {
  static constexpr int kMates = kMates_, kMateStride = kMateStride_, kRun = kRun_;
  static constexpr int kColumns = kSide / kMates, kRows = kSide * kMates / kWarp;

  static JAXOPS_DEVICE int mate() { return lane() / kMateStride % kMates; }
  static JAXOPS_DEVICE int row(int r) {
    return (kMateStride == 1 ? lane() / kMates : lane() % kMateStride) + r * kSide / kRows;
  }
  static JAXOPS_DEVICE int column(int c) { return first_column() + offset(c); }
  // The second part is a constant, which takes no register.
  static JAXOPS_DEVICE int first_column() { return mate() * kRun; }
  static JAXOPS_DEVICE int offset(int c) { return c / kRun * kMates * kRun + c % kRun; }

  // The inverse of `column`: which mate holds one, and as which of its own.
  static JAXOPS_DEVICE int owner(int column) { return column / kRun % kMates; }
  static JAXOPS_DEVICE int index(int column) {
    return column / kRun / kMates * kRun + column % kRun;
  }

  // A column of one of this lane's rows, from the mate that holds it.
  static JAXOPS_DEVICE float fetch(const float (&held)[kColumns], int column) {
    return shuffle(held[index(column)], lane() + (owner(column) - mate()) * kMateStride);
  }

  template <class Combine>
  static JAXOPS_DEVICE float across_row(float x, const Combine& combine) {
    JAXOPS_EACH(bit, kMates / 2) x = combine(x, shuffle(x, lane() ^ kMateStride << bit));
    return x;
  }
};

template <class Layout>
struct SumTile {
  float v[Layout::kRows][Layout::kColumns];
};

// Two neighbouring m16n8 results of `mma.sync`.
using MmaLayout = SumLayout<4, 1, 2>;
// AMD's instructions give a lane one column. With the factors swapped, that becomes one row.
using MfmaLayout = SumLayout<4, 16, 4>;
using Wmma11Layout = SumLayout<2, 16, 1>;
using Wmma12Layout = SumLayout<2, 16, 8>;

// N elements of a line, from `depth` on.
template <int N, class Tile>
JAXOPS_DEVICE auto line_chunk(const Tile& tile, int line, int depth) {
  using Run = Chunk<typename Tile::Element, N>;
  if constexpr (Tile::kAlongDepth) {
    return Run::at(tile.at(line, depth));
  } else {
    return Run::gather(tile.at(line, depth), Tile::kStride, N);
  }
}

// Plain f32 multiply-adds, for true f32 and for types that a chip has no instruction for.
struct FmaPath {
  using Layout = std::conditional_t<kWarp == 64, MfmaLayout, MmaLayout>;
  using Sums = SumTile<Layout>;
  static constexpr int kDepth = 4, kUnroll = 1;
  template <int kLines>
  struct Lines {
    Floats<kDepth> line[kLines];
  };
  using Left = Lines<Layout::kRows>;
  using Right = Lines<Layout::kColumns>;

  template <class Tile>
  static JAXOPS_DEVICE Left left(const Tile& tile, int line, int depth) {
    Left a;
    JAXOPS_EACH(r, Layout::kRows) {
      a.line[r] = line_chunk<kDepth>(tile, line + Layout::row(r), depth).floats();
    }
    return a;
  }

  template <class Tile>
  static JAXOPS_DEVICE Right right(const Tile& tile, int line, int depth) {
    Right b;
    JAXOPS_EACH(c, Layout::kColumns) {
      b.line[c] = line_chunk<kDepth>(tile, line + Layout::column(c), depth).floats();
    }
    return b;
  }

  static JAXOPS_DEVICE Left from_sums(const Sums& sums, int step) {
    Left a;
    JAXOPS_EACH(r, Layout::kRows) {
      JAXOPS_EACH(k, kDepth) a.line[r][k] = Layout::fetch(sums.v[r], step * kDepth + k);
    }
    return a;
  }

  static JAXOPS_DEVICE void multiply(Sums& sums, const Left& a, const Right& b) {
    JAXOPS_EACH(k, kDepth) {
      JAXOPS_EACH(r, Layout::kRows) {
        JAXOPS_EACH(c, Layout::kColumns) sums.v[r][c] += a.line[r][k] * b.line[c][k];
      }
    }
  }
};

#if defined(JAXOPS_MMA)

// A lane holds two words of each of its two rows, and likewise of two columns. In each half of the
// depth, its word is the `mate()`th. But a sum over the depth may run in any order that both
// factors agree on. So where TF32 follows an earlier result, the two words are neighbours, as sums
// are.
template <class T>
struct CorePath {
  using Layout = MmaLayout;
  using Sums = SumTile<Layout>;
  static constexpr int kDepth = 8 * kPerWord<T>, kUnroll = 8;
  struct Fragment {
    uint32_t words[2][2];  // By line, then depth.
  };
  using Left = Fragment;
  using Right = Fragment;

  template <bool kIsLeft, class Tile>
  static JAXOPS_DEVICE Fragment fragment(const Tile& tile, int line, int depth) {
    Fragment f;
    if constexpr (sizeof(T) == 2 || Tile::kAlongDepth) {
      // Each eight lanes point to 16 bytes of eight rows, in the order of the operand's registers.
      const int i = lane() / 8, within = lane() % 8;
      line += 8 * (kIsLeft ? i % 2 : i / 2) + (Tile::kAlongDepth ? within : 0);
      depth += kDepth / 2 * (kIsLeft ? i / 2 : i % 2) + (Tile::kAlongDepth ? 0 : within);
      uint32_t blocks[4];
      ldmatrix<!Tile::kAlongDepth>(blocks, tile.at(line, depth));
      JAXOPS_EACH(j, 4) (kIsLeft ? f.words[j % 2][j / 2] : f.words[j / 2][j % 2]) = blocks[j];
    } else {
      constexpr int kAcrossMates = Tile::kFollowsSums ? 2 : 1, kApart = Tile::kFollowsSums ? 1 : 4;
      const T* first = tile.at(line + Layout::row(0), depth + kAcrossMates * Layout::mate());
      JAXOPS_EACH(r, 2)
        JAXOPS_EACH(h, 2) f.words[r][h] = bits_of(first[8 * r + h * kApart * Tile::kStride]);
    }
    return f;
  }

  template <class Tile>
  static JAXOPS_DEVICE Left left(const Tile& tile, int line, int depth) {
    return fragment<true>(tile, line, depth);
  }
  template <class Tile>
  static JAXOPS_DEVICE Right right(const Tile& tile, int line, int depth) {
    return fragment<false>(tile, line, depth);
  }

  static JAXOPS_DEVICE Left from_sums(const Sums& sums, int step) {
    Fragment f;
    JAXOPS_EACH(r, 2) {
      JAXOPS_EACH(h, 2) {
        const float* x = sums.v[r] + (2 * step + h) * kPerWord<T>;
        f.words[r][h] = sizeof(T) == 4 ? round_to_tf32(*x) : narrow<T>(x);
      }
    }
    return f;
  }

  static JAXOPS_DEVICE void multiply(Sums& sums, const Left& a, const Right& b) {
    const uint32_t rows[] = {a.words[0][0], a.words[1][0], a.words[0][1], a.words[1][1]};
    JAXOPS_EACH(half, 2) {
      float c[4];
      JAXOPS_EACH(i, 4) c[i] = sums.v[i / 2][2 * half + i % 2];
      if constexpr (std::is_same_v<T, F16>) mma_f16(c, rows, b.words[half]);
      if constexpr (std::is_same_v<T, BF16>) mma_bf16(c, rows, b.words[half]);
      if constexpr (std::is_same_v<T, TF32>) mma_tf32(c, rows, b.words[half]);
      JAXOPS_EACH(i, 4) sums.v[i / 2][2 * half + i % 2] = c[i];
    }
  }
};

#elif defined(JAXOPS_MFMA) || defined(JAXOPS_WMMA11) || defined(JAXOPS_WMMA12)

// A lane holds a run of one line. Mates share the depth out, but on gfx11 each holds all of it.
template <class T>
struct CorePath {
#if defined(JAXOPS_MFMA)
  using Layout = MfmaLayout;
#elif defined(JAXOPS_WMMA11)
  using Layout = Wmma11Layout;
#else
  using Layout = Wmma12Layout;
#endif
  using Sums = SumTile<Layout>;
  static constexpr bool kHoldsAll = std::is_same_v<Layout, Wmma11Layout>;
  static constexpr int kDepth = 16, kUnroll = kHoldsAll ? 1 : 2;
  static constexpr int kHeld = kHoldsAll ? kDepth : Layout::kColumns;
  using Left = Chunk<T, kHeld>;
  using Right = Left;

  template <class Tile>
  static JAXOPS_DEVICE Left left(const Tile& tile, int line, int depth) {
    const int first = kHoldsAll ? 0 : kHeld * Layout::mate();
    return line_chunk<kHeld>(tile, line + Layout::row(0), depth + first);
  }
  template <class Tile>
  static JAXOPS_DEVICE Right right(const Tile& tile, int line, int depth) {
    return left(tile, line, depth);
  }

  static JAXOPS_DEVICE Left from_sums(const Sums& sums, int) {
    Floats<kHeld> x;
    JAXOPS_EACH(k, kHeld) {
      if constexpr (kHoldsAll) {
        x[k] = Layout::fetch(sums.v[0], k);
      } else {
        x[k] = sums.v[0][k];
      }
    }
    return Left::of(x);
  }

  static JAXOPS_DEVICE void multiply(Sums& sums, const Left& a, const Right& b) {
    if constexpr (std::is_same_v<T, F16>) matrix_f16(sums.v[0], b.words, a.words);
    if constexpr (std::is_same_v<T, BF16>) matrix_bf16(sums.v[0], b.words, a.words);
#ifdef JAXOPS_WMMA12
    if constexpr (std::is_same_v<T, E4M3>) matrix_e4m3(sums.v[0], b.words, a.words);
#endif
#ifdef JAXOPS_MFMA
    if constexpr (std::is_same_v<T, float>) {  // True f32, one element from each mate at a time.
      JAXOPS_EACH(k, kHeld) matrix_f32(sums.v[0], {b.words[k]}, {a.words[k]});
    }
#endif
  }
};

#endif

template <class T>
struct PathOf {
  using Type = FmaPath;
};
#define JAXOPS_USE_CORES(T)   \
  template <>                 \
  struct PathOf<T> {          \
    using Type = CorePath<T>; \
  };

#if defined(JAXOPS_MMA) || defined(JAXOPS_MFMA) || defined(JAXOPS_WMMA11) || defined(JAXOPS_WMMA12)
JAXOPS_USE_CORES(F16)
JAXOPS_USE_CORES(BF16)
#endif
#ifdef JAXOPS_MMA
JAXOPS_USE_CORES(TF32)
#endif
#ifdef JAXOPS_MFMA
JAXOPS_USE_CORES(float)
#endif
#ifdef JAXOPS_WMMA12
JAXOPS_USE_CORES(E4M3)
#endif

// It depends on the target, so it must not enter a kernel's name or anything that the host works
// out.
template <class T>
using Path = typename PathOf<T>::Type;
template <class T>
using Sums = typename Path<T>::Sums;

}  // namespace jaxops::gpu
