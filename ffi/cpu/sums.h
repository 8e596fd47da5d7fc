// Sums over the items that share a weight, in an order that follows from the shapes alone.
#pragma once

#include "ffi/cpu/gemm.h"

namespace jaxops::JAXOPS_VARIANT {

// For large gradients: the terms of a chunk of rows wait in tiles, and tasks divide the result.
class ChunkSums {
 public:
  // The most rows of `floats` each that a chunk should have.
  static Index chunk_rows(Index floats);

  ChunkSums(Index rows, Rounding rounding) : rows_(rows), rounding_(rounding) {}

  // total[height, width] += left^T right, where the rows of `total` lie `stride` apart.
  void add_products(Tile left, Tile right, Index height, Index width, Pointer total, Index stride);
  // total[width] += the sum of the rows of `terms`, times those of `factors` unless that is null.
  void add_rows(Tile terms, Tile factors, Index width, Pointer total);

  // Works out what was asked for. A null `total` asks for nothing.
  void run(Context& context) const;

 private:
  struct Sum {
    Tile left, right;
    Index height, width, stride;  // A height of 0 is a sum of rows.
    float* total;
  };
  void add_tile(const Sum& sum, Index row, Index rows, Index column, Scratch& scratch) const;
  void add_columns(const Sum& sum, Index column) const;

  static constexpr int kMost = 6;
  Sum sums_[kMost];
  int count_ = 0;
  Index rows_;
  Rounding rounding_;
};

// For small gradients: each task makes a partial sum of all of them, and those are added in order.
class PartialSums {
 public:
  // A gradient, which may be absent. In a partial sum, each starts on a cache line.
  struct Total {
    const Tensor* tensor;
    Index width;
  };

  template <int N>
  PartialSums(Context& context, const Total (&totals)[N], Index most_parts)
      : PartialSums(context, totals, N, most_parts) {
    static_assert(N <= kMost);
  }

  Index offset(int total) const { return offsets_[total]; }

  // Takes `runs` runs of `run` items from `first` on, each in `parts` parts. Calls
  // `body(item, part, sums, scratch)`, where `item` is the run's first and `sums` starts as zeros.
  template <class Body>
  void add(Index first, Index run, Index runs, Index parts, const Body& body) {
    for (Index done = 0; done < runs * parts; done += slots_) {
      const Index count = min(slots_, runs * parts - done), width = offsets_[count_];
      context_.parallel_for(count, [&](Index slot, Scratch& scratch) {
        copy({}, width, pointer_to(partials_ + slot * width));
        body(first + (done + slot) / parts * run, (done + slot) % parts, partials_ + slot * width,
             scratch);
      });
      join(first, run, parts, done, count);
    }
  }

 private:
  PartialSums(Context& context, const Total* totals, int count, Index most_parts);
  void join(Index first, Index run, Index parts, Index done, Index count);

  static constexpr int kMost = 4;
  Context& context_;
  Total totals_[kMost];
  Index offsets_[kMost + 1] = {};
  int count_;
  Index slots_;
  float* partials_;
  double* running_;
};

}  // namespace jaxops::JAXOPS_VARIANT
