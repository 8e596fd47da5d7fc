// The gradients of a window block, GPU. backward.h has the algorithm.
//
// Tiling: a block is a worker, which takes every so many tiles of one map. A tile is too large for
//         shared memory, so it lies in the worker's part of the workspace, which stays in L2,
//         beside the worker's own sums. Those are added up at the end, as sums.h says. Products are
//         staged through shared memory, 64 x 64 results at a time, in f32 or TF32.
#include <stdexcept>

#include "ffi/gpu/math.h"
#include "ffi/gpu/sums.h"
#include "ffi/gpu/tile.h"

#define JAXOPS_BACK_END gpu::window
#define JAXOPS_STEP JAXOPS_DEVICE

// A thread's vector is one float.
namespace jaxops::gpu::window {

using Vec = float;
constexpr int kLanes = 1;

struct Tile {
  float* data;
  int stride;
  int jump = kGroup;  // From one group of columns to the next.

  JAXOPS_DEVICE float* operator[](int row) const { return data + row * stride; }
  JAXOPS_DEVICE Tile from(int row, int column) const { return {(*this)[row] + column, stride}; }
  JAXOPS_DEVICE float* at(int row, int column) const {
    return (*this)[row] + column / kGroup * jump + column % kGroup;
  }
};

JAXOPS_DEVICE float* floats(Pointer pointer) { return typed<float>(pointer); }
JAXOPS_DEVICE float load(const float* address) { return *address; }
JAXOPS_DEVICE void store(float* address, float x) { *address = x; }
JAXOPS_DEVICE float splat(float x) { return x; }
JAXOPS_DEVICE bool first_lanes(int n) { return n > 0; }
JAXOPS_DEVICE float absolute(float x) { return fabsf(x); }
JAXOPS_DEVICE float reciprocal(float x) { return fast_reciprocal(x); }
JAXOPS_DEVICE float inverse_root(float x) { return fast_rsqrt(x); }
JAXOPS_DEVICE void power_of_two(float (&x)[1]) { x[0] = fast_exp2(x[0]); }

template <Activation kActivation, int N>
JAXOPS_DEVICE void activate(float (&x)[N], float (&slopes)[N]) {
  JAXOPS_EACH(i, N) slopes[i] = slope(kActivation, x[i]);
  gpu::activate(kActivation, x);
}

}  // namespace jaxops::gpu::window

#include "ffi/ops/window/backward.h"

namespace jaxops::gpu {
namespace {

constexpr int kWorkerWarps = 8;
constexpr Index kEnoughWorkers = 256;  // About two for each multiprocessor.

// A row that a warp shares.
struct Line {
  template <class Body>
  JAXOPS_DEVICE void each(int n, const Body& body) const {
    JAXOPS_ROLLED
    for (int j = lane(); j < n; j += kWarp) body(j);
  }
  template <class Term>
  JAXOPS_DEVICE float sum(int n, const Term& term) const {
    float total = 0.0f;
    each(n, [&](int j) { total += term(j); });
    for (int bit = 1; bit < kWarp; bit *= 2) total += shuffle(total, lane() ^ bit);
    return total;
  }
  template <class Term>
  JAXOPS_DEVICE float peak(int n, const Term& term) const {
    float most = -kInfinity;
    each(n, [&](int j) { most = fmaxf(most, term(j)); });
    for (int bit = 1; bit < kWarp; bit *= 2) most = fmaxf(most, shuffle(most, lane() ^ bit));
    return most;
  }

  JAXOPS_DEVICE void read(Pointer from, int n, int width, float* row) const {
    each(width / 4, [&](int i) {
      const Floats<4> x = from && 4 * i < n ? load<4>(from + 4 * i, n - 4 * i) : Floats<4>{};
      Chunk<float>::of(x).put(row + 4 * i);
    });
  }
  JAXOPS_DEVICE void write(const float* row, int n, Pointer to) const {
    each((n + 3) / 4,
         [&](int i) { store(to + 4 * i, n - 4 * i, Chunk<float>::at(row + 4 * i).floats()); });
  }
  JAXOPS_DEVICE void set(float* address, float x) const {
    if (lane() == 0) *address = x;
  }
  JAXOPS_DEVICE void add(float* address, float x) const {
    if (lane() == 0) *address += x;
  }
};

template <class T>
struct Engine {
  static constexpr bool kPrefetches = false;

  using Matrix = window::Tile;
  static constexpr int kRows = 64;
  static constexpr int kBytes = 2 * FactorTile<float, kRows, kGroup, true>::kBytes;
  static_assert(kWorkerWarps * Strip<kGroup>::kBytes <= kBytes);
  float* matrices;

  template <int N, class Body>
  JAXOPS_DEVICE void each(int rows, int columns, const Body& body) const {
    each_row(rows, [&](int row, const Line& line) {
      line.each(columns / N, [&](int j) { body(row, j * N); });
    });
  }

  template <class Body>
  JAXOPS_DEVICE void each_row(int rows, const Body& body) const {
    sync_block();
    JAXOPS_ROLLED
    for (int row = warp(); row < rows; row += kWorkerWarps) body(row, Line{});
  }

  template <class Term>
  JAXOPS_DEVICE void add_columns(float* total, int rows, int columns, const Term& term) const {
    sync_block();
    JAXOPS_ROLLED
    for (int j = thread(); j < columns; j += threads()) {
      float sum = 0.0f;
      JAXOPS_UNROLL(4)
      for (int row = 0; row < rows; ++row) sum += term(row, j);
      total[j] += sum;
    }
  }

  // Every row here is whole and aligned chunks.
  template <class Target>
  static JAXOPS_DEVICE void fill(const Target& tile, const Matrix& from, int row, int rows,
                                 int column, int columns) {
    const T* first = reinterpret_cast<const T*>(from.at(row, column));
    for_own_rows(tile, Target::kRows, [&](int i, int) {
      stage_chunks<Target>(tile.row(i), first + i * from.stride,
                           row + i < rows ? columns - column : 0);
    });
  }

  // A warp makes 16 x 32 results. Each half of the right factor has a tile, as it may be a slab.
  template <bool kLeftTransposed, bool kRightTransposed>
  JAXOPS_DEVICE void multiply(Matrix a, Matrix b, Matrix out, int rows, int columns, int depth,
                              bool adds) const {
    using Left = FactorTile<T, kRows, kGroup, !kLeftTransposed>;
    using Right = FactorTile<T, kGroup, kGroup, kRightTransposed>;
    const Left left{{shared_memory()}};
    auto right = [&](int half) {
      return Right{{left.bytes + Left::kBytes + half * Right::kBytes}};
    };
    const int top = warp() % 4 * kSide, half = warp() / 4;
    JAXOPS_ROLLED
    for (int i = 0; i < rows; i += kRows) {
      JAXOPS_ROLLED
      for (int j = 0; j < columns; j += 2 * kGroup) {
        const int row = i + top, column = j + half * kGroup;
        const bool has_results = row < rows && column < columns;
        Sums<T> sums[1][kGroup / kSide] = {};
        JAXOPS_ROLLED
        for (int k = 0; k < depth; k += kGroup) {
          sync_block();
          kLeftTransposed ? fill(left, a, k, depth, i, rows) : fill(left, a, i, rows, k, depth);
          JAXOPS_ROLLED
          for (int h = 0; h < 2 && j + h * kGroup < columns; ++h) {
            const int own = j + h * kGroup;
            kRightTransposed ? fill(right(h), b, own, columns, k, depth)
                             : fill(right(h), b, k, depth, own, columns);
          }
          commit_copies();
          wait_copies<0>();
          sync_block();
          if (has_results) gpu::multiply<T, kGroup>(sums, left, top, right(half), 0);
        }
        sync_block();
        if (!has_results) continue;
        write_out<T>(sums, rows - row, columns - column, [&](int r, int c, Floats<4> x) {
          float* to = out.at(row + r, column + c);
          if (adds) add(x, pointer_to(to), 4);
          Chunk<float>::of(x).store(to, 4);
        });
      }
    }
  }

  // A packed layer is its own transpose, [outputs, inputs], in slabs.
  static JAXOPS_DEVICE Matrix slabs(float* packed, const PackedLayer& layer) {
    return {packed + layer.matrix, kGroup, static_cast<int>(layer.lines) * kGroup};
  }
  JAXOPS_DEVICE void forward(const PackedLayer& layer, Matrix in, Matrix out, int rows,
                             int depth) const {
    multiply<false, true>(in, slabs(matrices, layer), out, rows, layer.lines, depth, false);
  }
  JAXOPS_DEVICE void backward(const PackedLayer& layer, Matrix d_out, Matrix d_in, int rows,
                              int depth) const {
    multiply<false, false>(d_out, slabs(matrices, layer), d_in, rows, depth, layer.lines, false);
  }
  JAXOPS_DEVICE void add_weight_gradient(const PackedLayer& layer, Matrix in, Matrix d_out,
                                         int rows, int depth, float* sums) const {
    multiply<true, false>(d_out, in, slabs(sums, layer), layer.lines, depth, rows, true);
  }
};

template <class T>
struct WindowGradientKernel {
  static constexpr int kThreads = kWorkerWarps * kWarp, kBlocks = kIsNvidia ? 2 : 1;
  WindowBlockBackward op;
  window::TilePlan plan;
  float* workspace;
  int starts[5];  // Of a worker's four sums, and then of its tile.
  Index stride, tiles;
  Divisor workers;

  JAXOPS_DEVICE void operator()(Index block) const {
    float* own = workspace + block * stride;
    JAXOPS_ROLLED
    for (int i = thread(); i < starts[4]; i += threads()) own[i] = 0.0f;
    auto sum = [&](const Tensor& total, int i) { return total ? own + starts[i] : nullptr; };
    const Index worker = workers.split(block);
    Engine<T> engine{item_of<float>(op.matrices, block)};
    window::BlockGradient<Engine<T>> gradient(engine, op, plan, block, own + starts[4],
                                              {sum(op.d_matrices, 0), sum(op.d_vectors, 1),
                                               sum(op.d_table, 2), sum(op.d_branch_scales, 3)});
    JAXOPS_ROLLED
    for (Index tile = worker; tile < tiles; tile += workers.size()) gradient.run(tile);
  }
};

}  // namespace

void run(const WindowBlockBackward& op, Context& context) {
  if (op.matrices.base.dtype != DType::kF32) throw std::invalid_argument("`matrices` must be f32");
  const window::TilePlan plan(op);
  const Tensor* totals[] = {&op.d_matrices, &op.d_vectors, &op.d_table, &op.d_branch_scales};
  const Index widths[] = {op.matrix_size, op.vector_size, Index{op.heads} * plan.side * plan.side,
                          2};
  int starts[5] = {};
  for (int i = 0; i < 4; ++i)
    starts[i + 1] = starts[i] + (*totals[i] ? round_up(widths[i], 16) : 0);
  const Index stride = starts[4] + plan.size, tiles = plan.tiles(op);
  if (tiles == 0) return;
  const Index wanted = min(tiles, ceil_div(kEnoughWorkers, op.items));
  const Index workers = max(context.room_for(wanted, op.items * stride), 1);
  Tensor rows = context.take_rows(with_inner_axis(op.x, workers, 0), stride, DType::kF32);
  const Pointer workspace = rows.base;

  with_factor(context, op.matrices, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) == 4) {
      const WindowGradientKernel<T> kernel{op,
                                           plan,
                                           reinterpret_cast<float*>(workspace.bytes),
                                           {starts[0], starts[1], starts[2], starts[3], starts[4]},
                                           stride,
                                           tiles,
                                           workers};
      launch(context, kernel, op.items * workers, kWorkerWarps * context.warp_size(),
             Engine<T>::kBytes);
    }
  });
  for (int i = 0; i < 4; ++i) {
    rows.base = workspace + starts[i];
    if (*totals[i]) sum_rows(context, rows, widths[i], with_inner_axis(*totals[i], workers, 0));
  }
}

}  // namespace jaxops::gpu
