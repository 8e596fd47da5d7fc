// `mlp`, GPU.
//
// What:   out = activation(layer_norm(x) weight1 + bias1) weight2 + bias2 + residual.
// Tiling: see chain.h; the hidden layer is the middle, and never leaves the registers. Rows wider
//         than the last of `MlpWidths` do not fit, and take two products through the workspace.
#include "ffi/gpu/chain.h"
#include "ffi/gpu/instances.h"
#include "ffi/ops/dense/gpu.h"
#include "ffi/ops/dense/op.h"

namespace jaxops::gpu {
namespace {

// `up` is the first layer, whose result `down` takes.
struct Layers {
  Layer up, down;
};

template <class T, int kWidth>
struct MlpTask {
  using Shape = Chain<T, kWidth, kWidth, false>;
  static constexpr Index begin = 0;
  const Layer &up, &down;
  const Index item, end;
  const int rows;
  const T *const weight1, *const weight2;
  const Pointer bias;

  JAXOPS_DEVICE MlpTask(const Layers& layers, Index item_, int rows_)
      : up(layers.up),
        down(layers.down),
        item(item_),
        end(up.outputs),
        rows(rows_),
        weight1(item_of<T>(up.weight, item)),
        weight2(item_of<T>(down.weight, item)),
        bias(up.epilogue.bias[item]) {}

  JAXOPS_DEVICE Index next(Index at) const { return at; }

  JAXOPS_DEVICE void stage_rows(const typename Shape::Rows& tile) const {
    stage_items(tile, Shape::block_rows(), rows, static_cast<int>(up.inputs), up.x, item, 0);
    if (!up.norm_scale) return;
    commit_copies();
    wait_copies<0>();
    // A team reads back just the chunks that its own threads copied.
    constexpr int N = kPerChunk<T>, kTeam = kRowThreads<typename Shape::Rows>;
    const Pointer scales = up.norm_scale[item], biases = up.norm_bias[item];
    for_own_rows(tile, Shape::block_rows(), [&](int i, int) {
      const Row<T, 0> row({kTeam}, tile.row(i), i < rows ? up.inputs : 0);
      const Moments moments = row.moments(up.eps);
      row.each([&](Index column, int count, const Floats<N>& x) {
        const auto scale = load<N>(scales + column, count), shift = load<N>(biases + column, count);
        Chunk<T>::of(moments.normalize(x, scale, shift)).put(tile.row(i) + column);
      });
    });
  }

  JAXOPS_DEVICE void stage_first(const typename Shape::First& tile, Index at) const {
    stage_matrix(tile, kWidth, static_cast<int>(up.inputs), remaining(end, at, Shape::kStep),
                 weight1 + at, end);
  }

  JAXOPS_DEVICE void stage_second(const typename Shape::Second& tile, Index at) const {
    stage_matrix(tile, Shape::kStep, remaining(end, at, Shape::kStep),
                 static_cast<int>(down.outputs), weight2 + at * down.outputs, down.outputs);
  }

  JAXOPS_DEVICE void transform(typename Shape::Middle& hidden, typename Shape::Results&,
                               Index at) const {
    using Layout = typename Shape::Layout;
    constexpr int kRows = Shape::kDown * Layout::kRows;
    const int count = remaining(end, at, Shape::kStep) - Layout::first_column();
    const Pointer terms = bias + (at + Layout::first_column());
    JAXOPS_EACH(n, Shape::kStep / kSide) {
      float x[kRows * Layout::kColumns];
      auto own = [&](int i, int c) -> float& {
        return hidden[i / Layout::kRows][n].v[i % Layout::kRows][c];
      };
      JAXOPS_EACH(c, Layout::kColumns) {
        const int column = n * kSide + Layout::offset(c);
        const float term = load_one(terms, column, terms && column < count);
        // Past the end, an infinite input has met a zero of padding.
        JAXOPS_EACH(i, kRows) x[c * kRows + i] = column < count ? own(i, c) + term : 0.0f;
      }
      activate(up.epilogue.activation, x);
      JAXOPS_EACH(c, Layout::kColumns)
        JAXOPS_EACH(i, kRows) own(i, c) = x[c * kRows + i];
    }
  }
};

template <class T, int kWidth>
struct MlpKernel {
  using Shape = typename MlpTask<T, kWidth>::Shape;
  static constexpr int kThreads = Shape::kWarps * kWarp, kBlocks = 2;
  Layers layers;
  Index members;
  Divisor row_tiles;

  JAXOPS_DEVICE void operator()(Index block) const {
    const Index row = row_tiles.split(block) * Shape::block_rows();
    MlpTask<T, kWidth> task(layers, block * members + row,
                            remaining(members, row, Shape::block_rows()));
    typename Shape::Results results = {};
    Shape::run(task, results);
    const int outputs = static_cast<int>(layers.down.outputs);
    write_out<T>(results, task.rows - Shape::top(), outputs, [&](int i, int j, auto x) {
      layers.down.epilogue.write(task.item + Shape::top() + i, 0, j, outputs - j, x);
    });
  }
};

template <class T, int kWidth>
void launch_mlp(const Context& context, const Layer& up, const Layer& down) {
  using Kernel = MlpKernel<T, kWidth>;
  using Shape = typename Kernel::Shape;
  static_assert(Shape::bytes_for(Shape::kWarps) <= kSharedBytes);
  const Grouping by{up.weight, up.norm_scale, up.norm_bias, up.epilogue.bias, down.weight};
  const int warps = Shape::warps_for(by.members);
  const Index tiles = ceil_div(by.members, warps * Shape::kWarpRows);
  launch(context, Kernel{{up.grouped(by), down.grouped(by)}, by.members, tiles}, by.groups * tiles,
         warps * context.warp_size(), Shape::bytes_for(warps));
}

}  // namespace

void run(const Mlp& op, Context& context) {
  refuse_int8(op.is_int8);
  require_one_dtype("`x`, `weight1` and `weight2`", op.x, {op.weight1, op.weight2});
  const Tensor none = absent(op.x);
  const Epilogue first{op.bias1, none, none, none, op.activation};
  const Epilogue second{op.bias2, op.residual, none, op.out, Activation::kNone};
  Layer up{op.x, op.norm_scale, op.norm_bias, op.weight1, first, op.inputs, op.hidden, op.eps};
  Layer down{none, none, none, op.weight2, second, op.hidden, op.outputs, op.eps};
  const bool fits = with_width(MlpWidths{}, max(op.inputs, op.outputs), [&](auto width) {
    with_factor(context, op.x, [&](auto element) {
      launch_mlp<decltype(element), decltype(width)::value>(context, up, down);
    });
  });
  if (fits) return;
  down.x = up.epilogue.out = context.take_rows(op.x, op.hidden, op.x.base.dtype);
  run_layer<false>(context, up);
  run_layer<false>(context, down);
}

}  // namespace jaxops::gpu
