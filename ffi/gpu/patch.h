// Products of factors whose lines are short and packed, in shared or global memory alike.
//
// A sum over the depth may run in any order that both factors agree on, and a right factor's lines
// may be dealt to the lanes in any order. Here both are chosen so that a lane reads one run of each
// of its lines, and holds one run of each of its rows of the result. So global memory is read and
// written 16 bytes at a time, in a layout that is the same on every chip.
#pragma once

#include "ffi/gpu/lines.h"

namespace jaxops::gpu {

struct SameLine {
  JAXOPS_DEVICE int operator()(int row) const { return row; }
};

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

  // This lane's part of `kWidth` aligned floats, or of one of some lines.
  static JAXOPS_DEVICE Run read(const float* data) {
    return Chunk<float, kRun>::at(data + column()).floats();
  }
  template <class Source>
  static JAXOPS_DEVICE Run read(const Source& lines, int line) {
    return lines.template read<kRun>(line, column()).floats();
  }

  JAXOPS_DEVICE void add_to_rows(const Run& run, float scale = 1.0f) {
    JAXOPS_EACH(r, kRows)
      JAXOPS_EACH(i, kRun) rows[r][i] += scale * run[i];
  }

  // Rounds the sums into lines of `kWidth` elements: row i into `line(i)`.
  template <class Target, class Line = SameLine>
  JAXOPS_DEVICE void put(const Target& lines, const Line& line = {}) const {
    static_assert(Target::kLength == kWidth);
    JAXOPS_EACH(r, kRows) lines.write(line(row(r)), column(), rounded<typename Target::Element>(r));
  }

  // Rounds each column into a line.
  template <class T>
  JAXOPS_DEVICE void put_transposed(const ShortLines<T>& lines) const {
    using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;
    JAXOPS_EACH(r, kRows) {
      const auto run = rounded<T>(r);
      JAXOPS_EACH(i, kRun) {
        *reinterpret_cast<Bits*>(lines.at(column() + i, row(r))) =
            static_cast<Bits>(run.words[i / kPerWord<T>] >> i % kPerWord<T> * 16);
      }
    }
  }

  template <class T>
  JAXOPS_DEVICE Chunk<T, kRun> rounded(int r) const {
    return Chunk<T, kRun>::of(rows[r]).as_factor();
  }

  // Adds the product of `line(i)` of `left`, for row i, and the first `kWidth` lines of `right`.
  template <class Left, class Right, class Line = SameLine>
  JAXOPS_DEVICE void multiply(const Left& left, const Right& right, const Line& line = {}) {
    using T = typename Left::Element;
    static_assert(Left::kLength == Right::kLength);
    if constexpr (std::is_same_v<Path<Multiplied<T>>, FmaPath>) {
      JAXOPS_ROLLED
      for (int k = 0; k < Left::kLength; k += 4) {
        Floats<4> a[kRows];
        JAXOPS_EACH(r, kRows) a[r] = left.template read<4>(line(row(r)), k).floats();
        JAXOPS_EACH(i, kRun) {
          const auto b = right.template read<4>(column() + i, k).floats();
          JAXOPS_EACH(r, kRows)
            JAXOPS_EACH(j, 4) rows[r][i] += a[r][j] * b[j];
          if (i % 4 == 3) fence_schedule();
        }
      }
    } else {
      Fragments<T, Left::kLength> a;
      a.template load<true>(left, [&](int i, int eights) { return line(i + 8 * eights); });
      multiply_fragments(a, right);
    }
  }

  // The same for `count` slabs of each factor, which is at least one.
  template <class T, class Line = SameLine>
  JAXOPS_DEVICE void multiply_slabs(SharedLines<T> left, GlobalLines<T> right, int count,
                                    const Line& line = {}) {
    if constexpr (SharedLines<T>::kIsDealt) {
      Fragments<T, kGroup> a;
      int offset =
          a.template dealt_offset<true>([&](int i, int eights) { return line(i + 8 * eights); });
      // Or ptxas would work a long `line` out again in every round, to spare its register.
      if (!std::is_same_v<Line, SameLine>) offset = shuffle(offset, lane());
      JAXOPS_ROLLED
      do {
        a.template load_dealt<true>(left.at(offset));
        multiply_fragments(a, right);
        left.data += left.step, right.data += right.step;
      } while (--count > 0);
    } else {
      JAXOPS_ROLLED
      do {
        multiply(left, right, line);
        left.data += left.step, right.data += right.step;
      } while (--count > 0);
    }
  }

  // With 16 columns of an earlier result, which have been `rounded`, as the left factor. They pass
  // through the warp's own `spare` lines only if a lane needs more of them than it holds.
  template <class T>
  JAXOPS_DEVICE void multiply_result(const Chunk<T, Layout::kColumns> (&left)[kRows],
                                     const ShortLines<T>& right, const ShortLines<T>& spare) {
    if constexpr (std::is_same_v<Path<T>, FmaPath> || std::is_same_v<Layout, Wmma11Layout>) {
      JAXOPS_EACH(r, kRows) spare.write(row(r), Layout::mate() * Layout::kColumns, left[r]);
      sync_warp();
      multiply(spare, right);
      sync_warp();
    } else {
      Fragments<T, kSide> a;
      JAXOPS_EACH(r, kRows) a.set(r, left[r]);
      multiply_fragments(a, right);
    }
  }

 private:
  // A lane's share of `kRows` lines, for all the instructions that `kDepth` takes.
  template <class T, int kDepth>
  struct Fragments {
    using Own = Path<Multiplied<T>>;
    static_assert(std::is_same_v<typename Own::Layout, Layout>);
    static constexpr int kSteps = kDepth / Own::kDepth;
    static constexpr int kWords = sizeof(typename Own::Left) / 4 / kRows;
    static constexpr int kHeld = kSteps * kWords * kPerWord<Multiplied<T>>;
    uint32_t words[kRows][kSteps * kWords];

    JAXOPS_DEVICE void set(int r, const Chunk<T, kHeld>& run) {
      JAXOPS_EACH(i, kSteps * kWords) {
        if constexpr (sizeof(T) < sizeof(Multiplied<T>)) {
          words[r][i] = widen_e4m3(run.words[i / 2], i % 2);
        } else {
          words[r][i] = run.words[i];
        }
      }
    }

    // The instruction's line `i + 8 * eights` is `line(i, eights)`.
    template <bool kIsLeft, class Source, class Line>
    JAXOPS_DEVICE void load(const Source& lines, const Line& line) {
      if constexpr (Source::kIsDealt) {
        load_dealt<kIsLeft>(lines.at(dealt_offset<kIsLeft>(line)));
      } else {
        const int column = (kHeld < kDepth) * Layout::mate() * kHeld;
        JAXOPS_EACH(r, kRows) set(r, lines.template read<kHeld>(line(row(0), r), column));
      }
    }

    // Each eight lanes point to a chunk of eight lines, in the order of the operand's registers.
    template <bool kIsLeft, class Line>
    static JAXOPS_DEVICE int dealt_offset(const Line& line) {
      const int low = lane() / 8 % 2, high = lane() / 16;
      return SharedLines<T>::offset(line(lane() % 8, kIsLeft ? low : high), kIsLeft ? high : low);
    }

    template <bool kIsLeft>
    JAXOPS_DEVICE void load_dealt([[maybe_unused]] const T* own) {
#ifdef JAXOPS_MMA
      JAXOPS_EACH(step, kSteps) {
        uint32_t w[4];
        ldmatrix<false>(w, own + 2 * step * SharedLines<T>::kChunkStride);
        JAXOPS_EACH(j, 4)
          words[kIsLeft ? j % 2 : j / 2][2 * step + (kIsLeft ? j / 2 : j % 2)] = w[j];
      }
#endif
    }

    JAXOPS_DEVICE typename Own::Left at(int step) const {
      uint32_t chosen[kRows][kWords];
      JAXOPS_EACH(r, kRows)
        JAXOPS_EACH(i, kWords) chosen[r][i] = words[r][step * kWords + i];
      return bit_cast<typename Own::Left>(chosen);
    }
  };

  template <class Factor, class Right>
  JAXOPS_DEVICE void multiply_fragments(const Factor& a, const Right& right) {
    using Own = typename Factor::Own;
    JAXOPS_EACH(t, kTiles) {
      Factor b;
      // The lines that give each lane a run of the result. The last two terms are constants.
      b.template load<false>(right, [&](int i, int eights) {
        return Layout::owner(i) * kRun + Layout::index(i) + t * Layout::kColumns +
               eights * Layout::index(8);
      });
      typename Own::Sums sums;
      JAXOPS_EACH(r, kRows) {
        JAXOPS_EACH(c, Layout::kColumns) sums.v[r][c] = rows[r][t * Layout::kColumns + c];
      }
      JAXOPS_EACH(step, a.kSteps) Own::multiply(sums, a.at(step), b.at(step));
      JAXOPS_EACH(r, kRows) {
        JAXOPS_EACH(c, Layout::kColumns) rows[r][t * Layout::kColumns + c] = sums.v[r][c];
      }
      if (Own::kUnroll == 1) fence_schedule();
    }
  }
};

}  // namespace jaxops::gpu
