// The gradient of `linear`, CPU.
//
// What:   with u = norm(x) and z = u W + b:  dz = cotangent * activation'(z),  du = dz W^T,
//         dW = u^T dz,  db = sum of dz over rows; dx and the norm's gradients follow from du.
// Tiling: rows go in chunks whose size depends on the widths alone. Tasks first take rows of the
//         chunk, and leave u, dz and du in shared scratch; then they take tiles of the weight
//         gradients and add the whole chunk to them. So no sum depends on the thread count.
#include "ffi/cpu/layer.h"
#include "ffi/cpu/math.h"
#include "ffi/ops/dense/op.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

constexpr Index kChunkFloats = 1 << 22;  // 16 MiB of shared scratch.
constexpr Index kWeightRows = 64 * kTileRows, kWeightColumns = 128, kSumColumns = 256;

// The intermediate rows of one chunk. `standard` is x standardized, and exists only with a norm.
struct Chunk {
  Index first, count;
  Tile standard, u, du, dz;
  bool dz_is_cotangent;  // Read in place, not copied.
};

// dx = (g - mean(g) - standard * mean(g * standard)) / deviation, where g = du * scale.
void norm_backward(const float* du, const float* standard, const float* scale, float inverse,
                   Index n, float* dx) {
  auto g = [&](Index i) { return load(du + i) * load(scale + i); };
  const float mean = sum_row(n, g) / n;
  const float along = sum_row(n, [&](Index i) { return g(i) * load(standard + i); }) / n;
  for (Index i = 0; i < n; i += kLanes) {
    store(dx + i, (g(i) - mean - load(standard + i) * along) * inverse);
  }
}

void row_gradients(const LinearBackward& op, const Chunk& chunk, Part part, Scratch& scratch) {
  const Index item = chunk.first + part.first, rows = part.count, k = op.inputs, n = op.outputs;
  const Tile standard = chunk.standard.from(part.first, 0), u = chunk.u.from(part.first, 0);
  const Tile du = chunk.du.from(part.first, 0), dz = chunk.dz.from(part.first, 0);
  const Norm norm(op.norm_scale[item], op.norm_bias[item], k, op.eps, scratch);
  float *inverses = scratch.take(rows), *spare = scratch.take(padded(max(k, n)));
  Gemm gemm(scratch);

  for (Index r = 0; r < rows; ++r) {
    if (op.d_residual) copy(op.cotangent[item + r], n, op.d_residual[item + r]);
    if (op.activation == Activation::kNone && !chunk.dz_is_cotangent) {
      load_row(op.cotangent[item + r], n, dz[r]);
    }
    if (norm) {
      inverses[r] = norm.standardize(op.x[item + r], standard[r]);
      norm.affine(standard[r], u[r]);
    } else if (op.d_weight || op.activation != Activation::kNone) {
      load_row(op.x[item + r], k, u[r]);
    }
  }
  if (op.activation != Activation::kNone) {
    const float* bias = load_row(op.bias[item], n, scratch);
    gemm.multiply(u, {op.weight[item], n}, rows, n, k, dz, false, [&](const Strip& strip) {
      for (Index r = 0; r < strip.rows; ++r) {
        const Pointer cotangent = op.cotangent[item + strip.row + r] + strip.column;
        const float* dy = read_row(cotangent, strip.columns, spare);
        float* z = strip.values[r];
        for (Index i = 0; i < strip.columns; i += kLanes) {
          const Vec shifted = load(z + i) + load(bias + strip.column + i);
          store(z + i, load(dy + i) * slope(op.activation, shifted));
        }
      }
    });
  }
  if (!(op.d_x || op.d_norm_scale || op.d_norm_bias)) return;
  gemm.multiply(dz, {op.weight[item], n, true}, rows, k, n, du);
  for (Index r = 0; op.d_x && r < rows; ++r) {
    if (norm) norm_backward(du[r], standard[r], norm.scale(), inverses[r], k, spare);
    write_row(norm ? spare : du[r], k, op.d_x[item + r]);
  }
}

void add_row(const float* values, Index n, Pointer total) {
  float* to = floats(total);
  for (Index i = 0; i < n; ++i) to[i] += values[i];
}

// Adds the sums over rows of `term(row, column)` to kSumColumns columns of `total`.
template <class Term>
void add_column_sums(Pointer total, Index first, Index width, Index rows, const Term& term) {
  if (!total || first >= width) return;
  const Index count = min(kSumColumns, width - first);
  float sums[kSumColumns] = {};
  constexpr Index kBlock = 48;  // Summing in blocks keeps the rounding error from piling up.
  for (Index start = 0; start < rows; start += kBlock) {
    for (Index i = 0; i < count; i += kLanes) {
      Vec block{};
      for (Index r = start; r < min(rows, start + kBlock); ++r) block += term(r, first + i);
      store(sums + i, load(sums + i) + block);
    }
  }
  add_row(sums, count, total + first);
}

void weight_gradients(const LinearBackward& op, const Chunk& chunk, Context& context) {
  const Index item = chunk.first, k = op.inputs, n = op.outputs;
  const Index across = ceil_div(n, kWeightColumns);
  const Index tiles = op.d_weight ? ceil_div(k, kWeightRows) * across : 0;
  context.parallel_for(tiles + ceil_div(max(k, n), kSumColumns), [&](Index task, Scratch& scratch) {
    if (task >= tiles) {
      const Index first = (task - tiles) * kSumColumns;
      auto du = [&](Index r, Index i) { return load(chunk.du[r] + i); };
      add_column_sums(op.d_bias[item], first, n, chunk.count,
                      [&](Index r, Index i) { return load(chunk.dz[r] + i); });
      add_column_sums(op.d_norm_bias[item], first, k, chunk.count, du);
      add_column_sums(op.d_norm_scale[item], first, k, chunk.count,
                      [&](Index r, Index i) { return du(r, i) * load(chunk.standard[r] + i); });
      return;
    }
    const Index row = task / across * kWeightRows, rows = min(kWeightRows, k - row);
    const Index column = task % across * kWeightColumns, columns = min(kWeightColumns, n - column);
    const Tile sums = take_tile(rows, columns, scratch);
    Gemm(scratch).multiply({chunk.u.data + row, chunk.u.stride, true},
                           {pointer_to(chunk.dz.data + column), chunk.dz.stride}, rows, columns,
                           chunk.count, sums);
    for (Index r = 0; r < rows; ++r) {
      add_row(sums[r], columns, op.d_weight[item] + ((row + r) * n + column));
    }
  });
}

}  // namespace

void run(const LinearBackward& op, Context& context) {
  const Index run = shared_run(op.weight, op.bias, op.norm_scale, op.norm_bias, op.d_weight,
                               op.d_bias, op.d_norm_scale, op.d_norm_bias);
  const Index narrow = tile_stride(op.inputs), wide = tile_stride(op.outputs);
  const Index fitting = kChunkFloats / (3 * narrow + wide) / kBlockDepth * kBlockDepth;
  const Index most = min(run, min(max(fitting, kBlockDepth), 8 * kBlockDepth));
  auto tile = [&](Index stride) { return Tile{context.shared(most * stride), stride}; };
  const Tile dz = tile(wide);
  Chunk chunk{0, 0, tile(op.norm_scale ? narrow : 0), tile(narrow), tile(narrow), dz, false};

  for (; chunk.first < op.items; chunk.first += chunk.count) {
    chunk.count = min(most, run - chunk.first % run);
    const Pointer cotangent = op.cotangent[chunk.first];
    chunk.dz_is_cotangent = op.activation == Activation::kNone &&
                            is_padded_row(cotangent, op.outputs) &&
                            op.cotangent.is_evenly_spaced(chunk.first, chunk.count);
    chunk.dz = chunk.dz_is_cotangent ? Tile{floats(cotangent), op.cotangent.strides[0]} : dz;
    const Partition parts(context, chunk.count, chunk.count, op.inputs, op.outputs,
                          op.inputs * op.outputs, false);
    context.parallel_for(parts.tasks(), [&](Index task, Scratch& scratch) {
      row_gradients(op, chunk, parts[task], scratch);
    });
    weight_gradients(op, chunk, context);
  }
}

}  // namespace jaxops::JAXOPS_VARIANT
