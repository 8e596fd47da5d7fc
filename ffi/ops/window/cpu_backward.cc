// The gradients of a window block, CPU. cpu_gradient.h has the algorithm.
//
// Tiling: a task is a run of tiles, which share scratch that stays in L2, and has its own partial
//         sums. Lanes run along a token's channels, so that a weight's gradient is a plain product.
//         Each matrix, and its transpose, is packed into panels once a call.
#include "ffi/cpu/sums.h"
#include "ffi/ops/window/cpu_gradient.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

struct Line {
  template <class Body>
  JAXOPS_INLINE void each(int n, const Body& body) const {
    for (int j = 0; j < n; j += kLanes) body(j);
  }
  template <class Term>
  JAXOPS_INLINE float sum(int n, const Term& term) const {
    Vec total{};
    for (int j = 0; j < n; j += kLanes) total += term(j);
    return sum_of(total);
  }
  template <class Term>
  JAXOPS_INLINE float peak(int n, const Term& term) const {
    Vec peaks = splat(-kInfinity);
    for (int j = 0; j < n; j += kLanes) peaks = larger(term(j), peaks);
    return largest_of(peaks);
  }

  JAXOPS_INLINE void read(Pointer from, int n, int width, float* row) const {
    for (int j = n / kLanes * kLanes; j < width; j += kLanes) store(row + j, Vec{});
    copy(from, n, pointer_to(row));
  }
  JAXOPS_INLINE void expect(Pointer row, int n) const { prefetch(row, n); }
  JAXOPS_INLINE void write(const float* row, int n, Pointer to) const { write_row(row, n, to); }
  JAXOPS_INLINE void set(float* address, float x) const { *address = x; }
  JAXOPS_INLINE void add(float* address, float x) const { *address += x; }
};

// One item's matrices, and their transposes, in panels of kTileColumns columns. A panel may be half
// empty, so each lies at twice its packed offset.
class Panels {
 public:
  Panels(const WindowLayer& op, Context& context)
      : forward_(context.shared(2 * op.matrix_size)),
        backward_(context.shared(2 * op.matrix_size)) {}

  Tile forward(const PackedLayer& layer, Index depth, Index column) const {
    return panel(forward_ + 2 * layer.matrix, depth, column);
  }
  Tile backward(const PackedLayer& layer, Index column) const {
    return panel(backward_ + 2 * layer.matrix, layer.lines, column);
  }

  void pack(Pointer matrices, const PackedLayer& layer, Index depth) const {
    float square[kLanes][kGroup];
    for (Index k = 0; k < depth; k += kGroup) {
      for (Index line = 0; line < layer.lines; line += kLanes) {
        copy(matrices + (layer.matrix + k * layer.lines + line * kGroup), kLanes * kGroup,
             pointer_to(square[0]));
        transpose_tile({square[0], kGroup}, kLanes, kGroup, forward(layer, depth, line).from(k, 0));
        for (Index j = 0; j < kGroup; j += kLanes) {
          const Tile to = backward(layer, k + j).from(line, 0);
          for (Index i = 0; i < kLanes; ++i) store(to[i], load(square[i] + j));
        }
      }
    }
  }

 private:
  static Tile panel(float* matrix, Index rows, Index column) {
    return {matrix + column / kTileColumns * kTileColumns * rows + column % kTileColumns,
            kTileColumns};
  }

  float *const forward_, *const backward_;
};

class Engine {
 public:
  Engine(const Panels& panels, const TilePlan& plan, Rounding rounding, Scratch& scratch)
      : panels_(panels),
        rounding_(rounding),
        transposed_(take_tile(plan.head, plan.side, scratch)) {}

  template <int N, class Body>
  JAXOPS_INLINE void each(int rows, int columns, const Body& body) const {
    for (int row = 0; row < rows; ++row) {
      for (int j = 0; j < columns; j += N * kLanes) body(row, j);
    }
  }

  template <class Body>
  JAXOPS_INLINE void each_row(int rows, const Body& body) const {
    for (int row = 0; row < rows; ++row) body(row, Line{});
  }

  template <class Term>
  JAXOPS_INLINE void add_columns(float* total, int rows, int columns, const Term& term) const {
    constexpr int N = kGroup / kLanes;
    for (int j = 0; j < columns; j += kGroup) {
      Vec sums[N] = {};
      for (int row = 0; row < rows; ++row) {
        JAXOPS_EACH(i, N) sums[i] += term(row, j + i * kLanes);
      }
      JAXOPS_EACH(i, N) store(total + j + i * kLanes, load(total + j + i * kLanes) + sums[i]);
    }
  }

  template <bool kLeftTransposed, bool kRightTransposed>
  void multiply(Tile a, Tile b, Tile out, int rows, int columns, int depth, bool adds) const {
    if (kRightTransposed) transpose_tile(b, columns, depth, transposed_);
    Product product{
        a.data,  a.stride,           rows, depth, kRightTransposed ? transposed_ : b, out,
        nullptr, adds ? out : Tile{}};
    product.rounding = rounding_;
    JAXOPS_VARIANT::multiply<kLeftTransposed ? Form::kByColumns : Form::kByRows>(product, columns);
  }

  void forward(const PackedLayer& layer, Tile in, Tile out, int rows, int depth) const {
    for (Index j = 0; j < layer.lines; j += kTileColumns) {
      multiply<false, false>(in, panels_.forward(layer, depth, j), out.from(0, j), rows,
                             min(kTileColumns, layer.lines - j), depth, false);
    }
  }

  void backward(const PackedLayer& layer, Tile d_out, Tile d_in, int rows, int depth) const {
    for (Index j = 0; j < depth; j += kTileColumns) {
      multiply<false, false>(d_out, panels_.backward(layer, j), d_in.from(0, j), rows,
                             min(kTileColumns, depth - j), layer.lines, false);
    }
  }

  void add_weight_gradient(const PackedLayer& layer, Tile in, Tile d_out, int rows, int depth,
                           float* sums) const {
    for (Index k = 0; k < depth; k += kGroup) {
      const Tile slab{sums + layer.matrix + k * layer.lines, kGroup};
      multiply<true, false>(d_out, in.from(0, k), slab, layer.lines, kGroup, rows, true);
    }
  }

 private:
  const Panels& panels_;
  const Rounding rounding_;
  const Tile transposed_;
};

}  // namespace

void run(const WindowBlockBackward& op, Context& context) {
  const TilePlan plan(op);
  const Index run =
      shared_run(op.matrices, op.d_matrices, op.d_vectors, op.d_table, op.d_branch_scales);
  const Index tiles = plan.tiles(op);
  if (tiles == 0) return;
  // Long enough to repay clearing and joining the sums, and short enough to even out the threads.
  const Index length = min(max(run * tiles / 32, 2), 16), parts = ceil_div(run * tiles, length);
  auto wanted = [](const Tensor& total, Index width) {
    return PartialSums::Total{&total, total ? width : 0};
  };
  PartialSums totals(
      context,
      {wanted(op.d_matrices, op.matrix_size), wanted(op.d_vectors, op.vector_size),
       wanted(op.d_table, Index{op.heads} * plan.side * plan.side), wanted(op.d_branch_scales, 2)},
      parts);
  const Panels panels(op, context);
  const Rounding rounding = op.rounds_to_fp8() ? Rounding::kNone : rounding_for(op.x);
  const PackedLayer layers[] = {op.qkv, op.projection, op.up, op.down};
  const Index depths[] = {plan.channels, plan.inner, plan.channels, plan.hidden};

  for (Index first = 0; first < op.items; first += run) {
    if (first == 0 || op.matrices.offset(first) != op.matrices.offset(first - 1)) {
      context.parallel_for(
          4, [&](Index i, Scratch&) { panels.pack(op.matrices[first], layers[i], depths[i]); });
    }
    totals.add(first, run, 1, parts, [&](Index, Index part, float* partial, Scratch& scratch) {
      auto sum = [&](const Tensor& total, int i) {
        return total ? partial + totals.offset(i) : nullptr;
      };
      const WeightSums sums{sum(op.d_matrices, 0), sum(op.d_vectors, 1), sum(op.d_table, 2),
                            sum(op.d_branch_scales, 3)};
      Engine engine(panels, plan, rounding, scratch);
      float* memory = scratch.take(plan.size);
      for (Index i = part * length; i < min((part + 1) * length, run * tiles); ++i) {
        BlockGradient<Engine>(engine, op, plan, first + i / tiles, memory, sums).run(i % tiles);
      }
    });
  }
}

}  // namespace jaxops::JAXOPS_VARIANT
