// A window layer, CPU.
//
// What:   any of the stages in op.h, from one read of the maps to one write.
// Tiling: a few whole windows make a tile, which stays in L1 and L2 throughout. It is transposed on
//         the way in and out; see panels.h. A token's result never depends on its neighbours in
//         the tile, so how windows are dealt to tasks cannot change a bit.
//         Swin's shifted windows wrap around the map, so a shift adds no windows. Tokens from
//         opposite edges then share a window, and are masked from one another.
#include "ffi/ops/window/cpu_block.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

// Enough for a full panel of 2x2 cells.
Index windows_per_tile(const WindowLayer& op) {
  return ceil_div(op.cell() == 2 ? 4 * kTileColumns : max(64, kTileColumns), op.tokens());
}

int windows_along(const WindowLayer& op, WindowAxis axis) {
  if (op.border() == Border::kMasked) axis.offset = 0;
  return axis.windows();
}

// The tokens of a tile, window by window.
struct Places {
  Index windows;
  Index *sources, *targets;  // Pixels, or -1 for none.
  TokenStates states;
};

class Worker {
 public:
  Worker(const WindowWeights& weights, Index item, Index windows_in_tile, Scratch& scratch)
      : w_(weights),
        op_(weights.op),
        item_(item),
        across_(op_.axis(0, item)),
        down_(op_.axis(1, item)),
        most_(windows_in_tile * op_.tokens()),
        stride_(tile_stride(most_ + kLanes)),
        quarter_(round_up(op_.channels, kGroup)) {
    const Index fine =
        round_up(max(max(op_.features, op_.embedded), max(op_.channels, op_.outputs)), kGroup);
    const Index coarse = round_up(max(4 * fine, max(op_.low, op_.merged_width)), kGroup);
    const Index cells = padded(most_ / 4), cell_stride = tile_stride(cells);
    x_ = {scratch.take(fine * stride_), stride_};
    rows_ = take_tile(padded(most_), fine, scratch);
    spares_ = take_tile(kLanes, coarse, scratch);
    if (op_.features) other_ = {scratch.take(fine * stride_), stride_};
    if (op_.low || op_.merged_width) {
      cells_in_ = {scratch.take(2 * coarse * cell_stride), cell_stride};
      cells_out_ = cells_in_.from(coarse, 0);
      cell_rows_ = take_tile(cells, coarse, scratch);
    }
    auto* indices = reinterpret_cast<Index*>(scratch.take(8 * most_));
    const Tile states = take_tile(4, most_ + kLanes, scratch);
    copy({}, 4 * states.stride, pointer_to(states.data));
    now_ = {0, indices, indices + most_, {states[0], reinterpret_cast<bool*>(states[1])}};
    next_ = {0,
             indices + 2 * most_,
             indices + 3 * most_,
             {states[2], reinterpret_cast<bool*>(states[3])}};
  }

  void run(Index first, Index end, Scratch& scratch) {
    end = min(end, Index{windows_along(op_, across_)} * windows_along(op_, down_));
    float scales[] = {1.0f, 1.0f};
    if (op_.branch_scales) copy(op_.branch_scales[item_], 2, pointer_to(scales));
    Block block(w_, stride_, scales, scratch);
    const Index step = most_ / op_.tokens();
    locate(first, min(step, end - first), next_);
    for (; first < end; first += step) {
      const Places done = now_;
      now_ = next_;
      locate(first + step, min(step, end - first - step), next_ = done);
      load_tile(first);
      Index fetched = 0;
      auto fetch_ahead = [&](Index share, Index whole) {
        for (const Index stop = fetched + ceil_div(most_ * share, whole); fetched < stop;
             ++fetched) {
          prefetch_token(fetched);
        }
      };
      op_.heads ? block.run(x_, now_.windows, now_.states, fetch_ahead) : fetch_ahead(1, 1);
      store_tile();
    }
  }

 private:
  Index tokens(const Places& places) const { return places.windows * op_.tokens(); }
  Index input_width() const { return op_.features ? op_.features : op_.channels; }

  void locate(Index first, Index windows, Places& places) const {
    const int per_row = windows_along(op_, across_), per_column = windows_along(op_, down_);
    const bool reflects = op_.border() == Border::kReflected;
    const bool wraps = op_.border() == Border::kMasked;
    places.windows = max(windows, 0);
    for (Index window = first, j = 0; window < first + windows; ++window) {
      const int top = down_.place(static_cast<int>(window / per_row), 0);
      const int left = across_.place(static_cast<int>(window % per_row), 0);
      for (int row = top; row < top + op_.window; ++row) {
        for (int column = left; column < left + op_.window; ++column, ++j) {
          const int y = wraps && row < 0 ? row + per_column * op_.window : row;
          const int x = wraps && column < 0 ? column + per_row * op_.window : column;
          places.states.regions[j] = static_cast<float>(2 * (y != row) + (x != column));
          places.sources[j] = places.targets[j] = Index{y} * op_.columns + x;
          if ((places.states.inside[j] = down_.has(y) && across_.has(x))) continue;
          places.targets[j] = -1;
          places.sources[j] =
              reflects ? Index{down_.source(y)} * op_.columns + across_.source(x) : -1;
        }
      }
    }
  }

  // The next tile's input, and this one's output.
  void prefetch_token(Index j) const {
    if (j < tokens(next_) && next_.sources[j] >= 0) {
      prefetch(op_.x[item_] + next_.sources[j] * input_width(), input_width());
    }
    if (j < tokens(now_) && now_.targets[j] >= 0 && !op_.pools) {
      prefetch(op_.out[item_] + now_.targets[j] * op_.outputs, op_.outputs);
    }
  }

  // Cells are numbered as tokens are: by window, and then by row.
  Index corner_of(Index cell) const {
    const int side = op_.window / 2, index = static_cast<int>(cell);
    return index / side * 2 * op_.window + index % side * 2;
  }
  Index token_of(Index corner, int quadrant) const {
    return corner + quadrant / 2 * op_.window + quadrant % 2;
  }

  // Where a cell lies in a map of half the size, or -1.
  Index cell_target(Index cell) const {
    const Index pixel = now_.targets[corner_of(cell)];
    return pixel < 0 ? -1 : pixel / op_.columns / 2 * (op_.columns / 2) + pixel % op_.columns / 2;
  }

  void load_tile(Index first_window) {
    const Index count = tokens(now_), width = input_width();
    const Pointer map = op_.x[item_];
    auto token = [&](Index j, float* spare) {
      return read_row(now_.sources[j] < 0 ? Pointer{} : map + now_.sources[j] * width, width,
                      spare);
    };
    if (op_.low) {
      expand(first_window, token);
      gather_columns([&](Index j, float*) { return rows_[j]; }, count, width, x_, spares_);
      return w_.to_f16(x_, width, count);
    }
    const Tile loaded = op_.features && !op_.embedded ? other_ : x_;
    gather_columns(token, count, width, loaded, spares_);
    if (!op_.features) return;

    const Tile middle = op_.embedded ? other_ : x_;
    const Index rows = op_.embedded ? op_.embedded : op_.channels;
    w_.to_fp8(loaded, width, count);
    multiply<Form::kPacked>(w_.product(op_.embed[0], 0, rows, loaded, width, middle), count);
    transform(middle, rows, count, [](auto& z) { activate<Activation::kRelu>(z); });
    if (op_.embedded) {
      w_.to_fp8(middle, rows, count);
      multiply<Form::kPacked>(w_.product(op_.embed[1], 0, op_.channels, middle, rows, x_), count);
    }
    w_.to_f16(x_, op_.channels, count);
  }

  // Leaves each token's row, the expanded map plus the skip, in `rows_`.
  template <class Skip>
  void expand(Index first_window, const Skip& skip) {
    const Index cells = tokens(now_) / 4, per_row = across_.windows(), c = op_.channels;
    auto coarse = [&](Index cell, float* spare) {
      const int corner = static_cast<int>(corner_of(cell)), within = corner % op_.tokens();
      const Index window = first_window + corner / op_.tokens();
      const int y = down_.place(static_cast<int>(window / per_row), within / op_.window);
      const int x = across_.place(static_cast<int>(window % per_row), within % op_.window);
      const Index pixel =
          Index{down_.coarse_source(y)} * (op_.columns / 2) + across_.coarse_source(x);
      return read_row(op_.coarse[item_] + pixel * op_.low, op_.low, spare);
    };
    gather_columns(coarse, cells, op_.low, cells_in_, spares_);
    w_.to_fp8(cells_in_, op_.low, cells);
    const Index rows = 3 * quarter_ + padded(c);
    multiply<Form::kPacked>(w_.product(op_.expand, 0, rows, cells_in_, op_.low, cells_out_), cells);
    w_.to_fp8(cells_out_, rows, cells);
    transpose_tile(cells_out_, rows, cells, cell_rows_);
    for (Index cell = 0; cell < cells; ++cell) {
      const Index corner = corner_of(cell);
      for (int quadrant = 0; quadrant < 4; ++quadrant) {
        const Index j = token_of(corner, quadrant);
        const float *fine = skip(j, rows_[j]), *added = cell_rows_[cell] + quadrant * quarter_;
        for (Index i = 0; i < c; i += kLanes) store(rows_[j] + i, load(fine + i) + load(added + i));
      }
    }
  }

  void store_tile() {
    const Index count = op_.pools ? tokens(now_) / 4 : tokens(now_), width = op_.outputs;
    if (op_.out && op_.out.base.dtype != DType::kE4M3) {  // Which would round them itself.
      op_.rounds_output ? w_.to_fp8(x_, width, count) : w_.to_f16(x_, width, count);
    }
    transpose_tile(x_, width, count, rows_);
    const Pointer map = op_.out[item_];
    for (Index j = 0; map && j < count; ++j) {
      const Index pixel = op_.pools ? cell_target(j) : now_.targets[j];
      if (pixel >= 0) write_row(rows_[j], width, map + pixel * width);
    }
    if (op_.merged_width) merge();
  }

  // From the tokens in `rows_`.
  void merge() {
    const Index cells = tokens(now_) / 4, c = op_.channels, width = op_.merged_width;
    for (int quadrant = 0; quadrant < 4; ++quadrant) {
      const Tile part = cells_in_.from(quadrant * quarter_, 0);
      auto token = [&](Index cell, float*) { return rows_[token_of(corner_of(cell), quadrant)]; };
      gather_columns(token, cells, c, part, spares_);
      copy({}, (quarter_ - c) * part.stride, pointer_to(part[c]));
    }
    w_.to_fp8(cells_in_, 4 * quarter_, cells);
    multiply<Form::kPacked>(w_.product(op_.merge, 0, width, cells_in_, 4 * quarter_, cells_out_),
                            cells);
    if (w_.is_fp8()) {
      transform_each(cells_out_, width, cells,
                     [](Vec z) { return round_to_fp8(clip(z, kMergeBound)); });
    }
    transpose_tile(cells_out_, width, cells, cell_rows_);
    for (Index cell = 0; cell < cells; ++cell) {
      const Index pixel = cell_target(cell);
      if (pixel >= 0) write_row(cell_rows_[cell], width, op_.merged[item_] + pixel * width);
    }
  }

  const WindowWeights& w_;
  const WindowLayer& op_;
  const Index item_;
  const WindowAxis across_, down_;
  const Index most_, stride_, quarter_;
  Tile x_, other_{}, cells_in_{}, cells_out_{};  // By channel.
  Tile rows_, cell_rows_{}, spares_;             // By token or cell.
  Places now_, next_;
};

// Brings one item's weights into the form of `WindowWeights`, in memory that the tasks share.
class Preparation {
 public:
  Preparation(const WindowLayer& op, Context& context) : op_(op), context_(context) {
    if (op.matrices.base.dtype != DType::kF32) matrices_ = context.shared(op.matrix_size);
    const Index stride = tile_stride(op.tokens());
    if (op.table) table_ = {context.shared(Index{op.heads} * op.tokens() * stride), stride};
  }

  WindowWeights operator()(Index item) const {
    const Index t = op_.tokens(), side = op_.table_side();
    context_.parallel_ranges(matrices_ ? op_.matrix_size : 0, 1, [&](Index at, Index n, Scratch&) {
      copy(op_.matrices[item] + at, n, pointer_to(matrices_ + at));
    });
    const float unit = Block::score_unit(op_);
    context_.parallel_ranges(op_.table ? op_.heads * t : 0, t, [&](Index at, Index n, Scratch&) {
      for (Index row = at; row < at + n; ++row) {
        const float* column = floats(op_.table[item]) + row / t * side * side + row % t;
        for (Index query = 0; query < padded(t); ++query) {
          table_[row][query] = column[query * side] * unit;
        }
      }
    });
    return {op_, matrices_ ? matrices_ : floats(op_.matrices[item]), floats(op_.vectors[item]),
            table_};
  }

 private:
  const WindowLayer& op_;
  Context& context_;
  float* matrices_ = nullptr;
  Tile table_{};
};

}  // namespace

void run(const WindowLayer& op, Context& context) {
  const Index run = shared_run(op.matrices, op.vectors, op.table);
  auto most = [&](int axis) -> Index {
    const bool wraps = op.border() == Border::kMasked;
    return wraps ? windows_along(op, op.axis(axis, 0)) : op.most_windows(axis);
  };
  const Index windows = most(0) * most(1);
  const Index step = min(windows_per_tile(op), ceil_div(run * windows, context.threads()));
  const Index tiles = ceil_div(windows, step);
  // Long enough to prefetch from one tile to the next, and short enough to even out the threads.
  const Index length = min(min(tiles, 32), ceil_div(run * tiles, 16 * context.threads()));
  const Index tasks = ceil_div(tiles, length);
  const Preparation prepare(op, context);
  for (Index first = 0; first < op.items; first += run) {
    const WindowWeights weights = prepare(first);
    context.parallel_for(run * tasks, [&](Index task, Scratch& scratch) {
      const Index start = task % tasks * length * step;
      Worker(weights, first + task / tasks, step, scratch)
          .run(start, start + length * step, scratch);
    });
  }
}

}  // namespace jaxops::JAXOPS_VARIANT
