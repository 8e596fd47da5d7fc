// Layout ops, CPU.
//
// Tiling: all are bound by memory, so each reads and writes in address order, once. A task is a
//         range of the rows of a map, or of elements for `add`.
#include "ffi/cpu/rows.h"
#include "ffi/ops/layout/op.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

constexpr Index kPiece = 1024;  // Elements converted at a time: two pieces stay in L1.

void add(Pointer a, Pointer b, Index n, Pointer out) {
  float spare_a[kPiece], spare_b[kPiece];
  for (Index first = 0; first < n; first += kPiece) {
    const Index count = min(kPiece, n - first);
    const float *x = read_row(a + first, count, spare_a), *y = read_row(b + first, count, spare_b);
    float* sum = row_for(out + first, count, spare_a);
    for (Index i = 0; i < count; i += kLanes) store(sum + i, load(x + i) + load(y + i));
    write_row(sum, count, out + first);
  }
}

// Calls `body(item, y, scratch)` for each of `rows` rows of every item.
template <class Body>
void for_each_row(Context& context, const MapSizes& map, Index rows, const Body& body) {
  context.parallel_ranges(map.items * rows, map.columns * map.channels,
                          [&](Index first, Index count, Scratch& scratch) {
                            for (Index row = first; row < first + count; ++row) {
                              body(row / rows, row % rows, scratch);
                              scratch.rewind();
                            }
                          });
}

// Calls `body(in_map, in_window, inside)` for each window's part of `rows` rows of the padded map,
// of which the first `inside` elements lie in the map.
template <class Body>
void for_each_window_row(Context& context, const Windows& op, Index rows, const Body& body) {
  for_each_row(context, op, rows, [&](Index item, Index y, Scratch&) {
    const Pointer map = op.map[item], windows = op.windows[item];
    for (Index w = 0; w < op.across; ++w) {
      const Index x = w * op.side, inside = y < op.rows ? min(op.side, op.columns - x) : 0;
      const Index line = (y / op.side * op.across + w) * op.side + y % op.side;
      body(inside > 0 ? map + (y * op.columns + x) * op.channels : Pointer{},
           windows + line * op.side * op.channels, inside * op.channels);
    }
  });
}

}  // namespace

void run(const Add& op, Context& context) {
  // Consecutive items are one long row, unless they share an operand.
  const bool joined = op.a.strides[0] == op.width && op.b.strides[0] == op.width;
  const Index run = joined ? op.a.sizes[0] : 1, length = run * op.width;
  context.parallel_ranges(op.items * op.width, 1, [&](Index first, Index count, Scratch&) {
    while (count > 0) {
      const Index item = first / length * run, at = first % length, n = min(count, length - at);
      add(op.a[item] + at, op.b[item] + at, n, op.out[item] + at);
      first += n;
      count -= n;
    }
  });
}

void run(const WindowPartition& op, Context& context) {
  for_each_window_row(context, op, op.down * op.side, [&](Pointer map, Pointer window, Index n) {
    copy(map, n, window);
    copy({}, op.side * op.channels - n, window + n);
  });
}

void run(const WindowUnpartition& op, Context& context) {
  for_each_window_row(context, op, op.rows,
                      [&](Pointer map, Pointer window, Index n) { copy(window, n, map); });
}

void run(const MaxPool2& op, Context& context) {
  const Index n = op.width, line = op.columns * op.channels;
  for_each_row(context, op, op.rows / 2, [&](Index item, Index y, Scratch& scratch) {
    float *spare = scratch.take(padded(n)), *pooled = scratch.take(padded(n));
    const Pointer from = op.x[item] + (2 * y * line + op.start);
    const Pointer to = op.out[item] + y * (op.columns / 2) * n;
    for (Index x = 0; x < op.columns / 2; ++x) {
      float* row = row_for(to + x * n, n, pooled);
      pool_cell(from + 2 * x * op.channels, op.channels, line, n, row, spare);
      write_row(row, n, to + x * n);
    }
  });
}

void run(const UpsampleAdd& op, Context& context) {
  const Index n = op.channels;
  for_each_row(context, op, op.rows, [&](Index item, Index y, Scratch&) {
    const Pointer lateral = op.lateral[item] + y * op.columns * n;
    const Pointer coarse = op.coarse[item] + y / 2 * (op.columns / 2) * n;
    const Pointer out = op.out[item] + y * op.columns * n;
    for (Index x = 0; x < op.columns; ++x) add(lateral + x * n, coarse + x / 2 * n, n, out + x * n);
  });
}

}  // namespace jaxops::JAXOPS_VARIANT
