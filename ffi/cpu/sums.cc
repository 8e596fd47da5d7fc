#include "ffi/cpu/sums.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

constexpr Index kChunkFloats = 1 << 23;  // 32 MiB of shared scratch.
constexpr Index kWeightRows = 64 * kTileRows, kWeightColumns = 128, kSumColumns = 256;
constexpr Index kPartialFloats = 1 << 18;  // Partial sums that small are joined many at a time.

void add_exactly(const float* values, Index n, float* total) {
  for (Index i = 0; i < n; ++i) total[i] += values[i];
}

}  // namespace

Index ChunkSums::chunk_rows(Index floats) {
  return min(max(kChunkFloats / max(floats, 1) / kBlockDepth, 1), 8) * kBlockDepth;
}

void ChunkSums::add_products(Tile left, Tile right, Index height, Index width, Pointer total,
                             Index stride) {
  if (total) sums_[count_++] = {left, right, height, width, stride, floats(total)};
}

void ChunkSums::add_rows(Tile terms, Tile factors, Index width, Pointer total) {
  if (total) sums_[count_++] = {terms, factors, 0, width, 0, floats(total)};
}

void ChunkSums::add_tile(const Sum& sum, Index row, Index rows, Index column,
                         Scratch& scratch) const {
  const Index columns = min(kWeightColumns, sum.width - column);
  const Tile tile = take_tile(rows, columns, scratch);
  Gemm gemm(scratch);
  gemm.expect_epilogue({pointer_to(sum.total + row * sum.stride + column), sum.stride}, {});
  gemm.multiply({sum.left.data + row, sum.left.stride, true, rounding_},
                {pointer_to(sum.right.data + column), sum.right.stride}, rows, columns, rows_, tile,
                false, [&](const Strip& strip) {
                  for (Index r = 0; r < strip.rows; ++r) {
                    const Index at = (row + strip.row + r) * sum.stride + column + strip.column;
                    add_exactly(strip.values[r], strip.columns, sum.total + at);
                  }
                });
}

void ChunkSums::add_columns(const Sum& sum, Index column) const {
  const Index count = min(kSumColumns, sum.width - column);
  float total[kSumColumns] = {};
  constexpr Index kBlock = 48;  // Summing in blocks keeps the rounding error from piling up.
  for (Index start = 0; start < rows_; start += kBlock) {
    float block[kSumColumns] = {};
    for (Index r = start; r < min(rows_, start + kBlock); ++r) {
      const float* terms = sum.left[r] + column;
      if (r + 4 < rows_) prefetch(pointer_to(terms + 4 * sum.left.stride), count);
      if (!sum.right.data) add_row(terms, count, block);
      for (Index i = 0; sum.right.data && i < count; i += kLanes) {
        store(block + i, load(block + i) + load(terms + i) * load(sum.right[r] + column + i));
      }
    }
    add_row(block, count, total);
  }
  add_exactly(total, count, sum.total + column);
}

void ChunkSums::run(Context& context) const {
  Index across[kMost], heights[kMost], ends[kMost], columns = 0, tasks = 0;
  for (int i = 0; i < count_; ++i) {
    across[i] = ceil_div(sums_[i].width, sums_[i].height ? kWeightColumns : kSumColumns);
    if (sums_[i].height) columns += across[i];
  }
  for (int i = 0; i < count_; ++i) {
    // How a product is tiled changes no bit, so its tiles may follow the thread count.
    const Index height = max(sums_[i].height, 1), threads = context.threads();
    const Index wanted = min(ceil_div(threads > 1 ? 2 * threads : 1, max(columns, 1)), height / 32);
    heights[i] = round_up(ceil_div(height, max(ceil_div(height, kWeightRows), wanted)), kTileRows);
    ends[i] = tasks += across[i] * ceil_div(height, heights[i]);
  }
  context.parallel_for(tasks, [&](Index task, Scratch& scratch) {
    int i = 0;
    while (task >= ends[i]) ++i;
    if (i > 0) task -= ends[i - 1];
    const Sum& sum = sums_[i];
    if (!sum.height) return add_columns(sum, task * kSumColumns);
    const Index row = task / across[i] * heights[i];
    add_tile(sum, row, min(heights[i], sum.height - row), task % across[i] * kWeightColumns,
             scratch);
  });
}

PartialSums::PartialSums(Context& context, const Total* totals, int count, Index most_parts)
    : context_(context), count_(count) {
  for (int i = 0; i < count; ++i) {
    totals_[i] = totals[i];
    offsets_[i + 1] = offsets_[i] + round_up(totals[i].width, 16);
  }
  const Index width = offsets_[count];
  slots_ = min(most_parts, max(4 * context.threads(), kPartialFloats / max(width, 1)));
  partials_ = context.shared(slots_ * width);
  running_ = reinterpret_cast<double*>(context.shared(2 * width));
}

void PartialSums::join(Index first, Index run, Index parts, Index done, Index count) {
  const Index width = offsets_[count_];
  for (int i = 0; i < count_; ++i) {
    const Tensor& total = *totals_[i].tensor;
    if (!total) continue;
    context_.parallel_ranges(totals_[i].width, count, [&](Index start, Index n, Scratch&) {
      double* sums = running_ + offsets_[i] + start;
      for (Index slot = 0; slot < count; ++slot) {
        const float* terms = partials_ + slot * width + offsets_[i] + start;
        const Index part = (done + slot) % parts;
        for (Index j = 0; part == 0 && j < n; ++j) sums[j] = 0;
        for (Index j = 0; j < n; ++j) sums[j] += terms[j];
        if (part + 1 < parts) continue;
        float* to = floats(total[first + (done + slot) / parts * run]) + start;
        for (Index j = 0; j < n; ++j) to[j] += static_cast<float>(sums[j]);
      }
    });
  }
}

}  // namespace jaxops::JAXOPS_VARIANT
