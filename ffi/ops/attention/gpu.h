// What attention and its gradient must work out alike.
#pragma once

#include "ffi/gpu/fragments.h"
#include "ffi/gpu/math.h"
#include "ffi/ops/attention/op.h"

namespace jaxops::gpu {

// A score in base 2 plus a bias. A finite bias must stay finite there, and one of -inf masks a NaN.
JAXOPS_DEVICE float with_bias(float score, float bias) {
  const float bounded = fabsf(bias) <= __FLT_MAX__ ? fminf(fmaxf(bias, -0x1p127f), 0x1p127f) : bias;
  return bias == -kInfinity ? bias : score + bounded * kLog2E;
}

// Calls `body(j, score)` for this lane's scores in one of its rows. The score's column is `j` after
// the lane's first.
template <class Layout, int N, class Body>
JAXOPS_DEVICE void each_column(SumTile<Layout> (&scores)[N], int r, const Body& body) {
  JAXOPS_EACH(n, N) {
    JAXOPS_EACH(c, Layout::kColumns) body(n * kSide + Layout::offset(c), scores[n].v[r][c]);
  }
}

// The columns of a step, from `first` on, for which `key_valid` is false, as bits. Only `count`
// exist. Every lane of the warp must call it.
template <int kStep>
JAXOPS_DEVICE uint64_t invalid_keys(const char* valid, Index first, int count) {
  uint64_t bits = 0;
  JAXOPS_EACH(part, (kStep + kWarp - 1) / kWarp) {
    const int i = part * kWarp + lane();
    bits |= ballot(i < count && !valid[first + i]) << part * kWarp;
  }
  return bits;
}

// Where a lane's scores lie among those of their head. Rows are queries, unless it `is_transposed`.
struct ScorePlace {
  Index item, head;
  Index row, column;  // The warp's first row, and this lane's first column.
  int rows, columns;  // How many exist, from those on.
  bool is_transposed;

  // Adds the bias, and makes the scores that the mask hides -inf, even those that are NaN.
  template <class Scores>
  JAXOPS_DEVICE void add_terms(Scores& scores, const ScoreOperand& bias,
                               const ScoreOperand& mask) const {
    each_term(bias, scores, [](Pointer terms, int i, bool exists, float& score) {
      score = with_bias(score, load_one(terms, i, exists));
    });
    each_term(mask, scores, [](Pointer terms, int i, bool exists, float& score) {
      score = (exists ? terms.bytes[i] : 0) ? score : -kInfinity;
    });
  }

 private:
  // Calls `body(terms, i, exists, score)`, where `terms[i]` is the operand's element for that score
  // if its column exists. Rows past the last get the last one's.
  template <class Layout, int M, int N, class Body>
  JAXOPS_DEVICE void each_term(const ScoreOperand& operand, SumTile<Layout> (&scores)[M][N],
                               const Body& body) const {
    if (!operand.tensor || rows == 0) return;
    const Index down = is_transposed ? operand.key_stride : operand.query_stride;
    const int across = static_cast<int>(is_transposed ? operand.query_stride : operand.key_stride);
    const Pointer first =
        operand.tensor[item] + (head * operand.head_stride + row * down + column * across);
    JAXOPS_EACH(m, M) {
      JAXOPS_EACH(r, Layout::kRows) {
        const Pointer terms = first + min(m * kSide + Layout::row(r), rows - 1) * down;
        each_column(scores[m], r,
                    [&](int j, float& score) { body(terms, j * across, j < columns, score); });
        fence_schedule();
      }
    }
  }
};

}  // namespace jaxops::gpu
