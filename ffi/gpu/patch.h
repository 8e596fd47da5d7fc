// Products of factors whose lines are short and packed, in shared or global memory alike.
//
// A sum over the depth may run in any order that both factors agree on, and a right factor's lines
// may be dealt to the lanes in any order. Here both are chosen so that a lane reads one run of each
// of its lines, and holds one run of each of its rows of the result. So everything moves with
// plain, wide loads and stores, free of bank conflicts, in a layout that is the same on every chip.
#pragma once

#include "ffi/gpu/fragments.h"

namespace jaxops::gpu {

// The type that a chip multiplies factors of type T in. Widening FP8 is exact.
#ifdef JAXOPS_E4M3
template <class T>
using Multiplied = T;
#else
template <class T>
using Multiplied = std::conditional_t<std::is_same_v<T, E4M3>, F16, T>;
#endif

// A warp's sums for 16 rows and `kTiles` times 16 columns. `Core` is a `Path`.
template <class Core, int kTiles>
struct Patch {
  using Layout = typename Core::Layout;
  static constexpr int kRows = Layout::kRows, kRun = kTiles * Layout::kColumns;
  static constexpr int kWidth = kTiles * kSide;
  using Run = Floats<kRun>;

  Run rows[kRows];

  static JAXOPS_DEVICE int row(int r) { return Layout::row(r); }
  // The first of this lane's.
  static JAXOPS_DEVICE int column() { return Layout::mate() * kRun; }

  template <class Function>
  JAXOPS_DEVICE void apply(const Function& function) {
    JAXOPS_EACH(r, kRows)
      JAXOPS_EACH(i, kRun) rows[r][i] = function(rows[r][i]);
  }

  // This lane's part of `kWidth` aligned elements.
  template <class T>
  static JAXOPS_DEVICE Run read(const T* line) {
    return Chunk<T, kRun>::at(line + column()).floats();
  }

  static JAXOPS_DEVICE Patch of_rows(const Run& run) {
    Patch patch;
    JAXOPS_EACH(r, kRows) patch.rows[r] = run;
    return patch;
  }

  // Rounds the sums into lines of `kWidth` elements: row i into `line(i)`.
  template <class T, class Line>
  JAXOPS_DEVICE void put(T* lines, const Line& line) const {
    JAXOPS_EACH(r, kRows) Chunk<T, kRun>::of(rows[r]).put(lines + line(r) * kWidth + column());
  }
  template <class T>
  JAXOPS_DEVICE void put(T* lines) const {
    put(lines, [](int r) { return row(r); });
  }

  // Adds the product of lines that are `kDepth` long: `line(r)` of `left` for this lane's row `r`,
  // and the first `kWidth` of `right`.
  template <int kDepth, class T, class Line>
  JAXOPS_DEVICE void multiply(const T* left, const Line& line, const T* right) {
    using Own = Path<Multiplied<T>>;
    static_assert(std::is_same_v<typename Own::Layout, Layout>);
    if constexpr (std::is_same_v<Own, FmaPath>) {
      JAXOPS_ROLLED
      for (int k = 0; k < kDepth; k += 4) {
        Floats<4> a[kRows];
        JAXOPS_EACH(r, kRows) a[r] = Chunk<T, 4>::at(left + line(r) * kDepth + k).floats();
        JAXOPS_EACH(i, kRun) {
          const auto b = Chunk<T, 4>::at(right + (column() + i) * kDepth + k).floats();
          JAXOPS_EACH(r, kRows)
            JAXOPS_EACH(j, 4) rows[r][i] += a[r][j] * b[j];
          if (i % 4 == 3) fence_schedule();
        }
      }
    } else {
      Fragments<Own, kDepth> a;
      JAXOPS_EACH(r, kRows) a.load(r, left + line(r) * kDepth);
      JAXOPS_EACH(t, kTiles) {
        Fragments<Own, kDepth> b;
        typename Own::Sums sums;
        JAXOPS_EACH(r, kRows) {
          b.load(r, right + line_for(t, row(r)) * kDepth);
          JAXOPS_EACH(c, Layout::kColumns) sums.v[r][c] = rows[r][t * Layout::kColumns + c];
        }
        JAXOPS_EACH(step, a.kSteps) Own::multiply(sums, a.at(step), b.at(step));
        JAXOPS_EACH(r, kRows) {
          JAXOPS_EACH(c, Layout::kColumns) rows[r][t * Layout::kColumns + c] = sums.v[r][c];
        }
        if (Own::kUnroll == 1) fence_schedule();
      }
    }
  }
  template <int kDepth, class T>
  JAXOPS_DEVICE void multiply(const T* left, const T* right) {
    multiply<kDepth>(left, [](int r) { return row(r); }, right);
  }

 private:
  // The line of the right factor that an instruction's column `place` must hold, for tile `t`.
  static JAXOPS_DEVICE int line_for(int t, int place) {
    return Layout::owner(place) * kRun + t * Layout::kColumns + Layout::index(place);
  }

  // A lane's share of `kRows` lines, for all the instructions that `kDepth` takes.
  template <class Own, int kDepth>
  struct Fragments {
    static constexpr int kSteps = kDepth / Own::kDepth;
    static constexpr int kWords = sizeof(typename Own::Left) / 4 / kRows;
    uint32_t words[kRows][kSteps * kWords];

    template <class T>
    JAXOPS_DEVICE void load(int r, const T* line) {
      constexpr int kLength = kSteps * kWords * kPerWord<Multiplied<T>>;
      const auto run = Chunk<T, kLength>::at(line + (kLength < kDepth) * Layout::mate() * kLength);
      JAXOPS_EACH(i, kSteps * kWords) {
        if constexpr (!std::is_same_v<T, Multiplied<T>>) {
          words[r][i] = widen_e4m3(run.words[i / 2], i % 2);
#ifdef JAXOPS_MMA
        } else if constexpr (std::is_same_v<T, TF32>) {
          words[r][i] = round_to_tf32(widen<T>(run.words[i], 0));
#endif
        } else {
          words[r][i] = run.words[i];
        }
      }
    }

    JAXOPS_DEVICE typename Own::Left at(int step) const {
      uint32_t chosen[kRows][kWords];
      JAXOPS_EACH(r, kRows)
        JAXOPS_EACH(i, kWords) chosen[r][i] = words[r][step * kWords + i];
      return bit_cast<typename Own::Left>(chosen);
    }
  };
};

}  // namespace jaxops::gpu
