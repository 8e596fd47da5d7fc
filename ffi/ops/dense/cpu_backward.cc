// The gradients of `linear` and `mlp`, CPU.
//
// What:   with u = norm(x) and z = u W + b:  dz = dh * activation'(z),  du = dz W^T,  dW = u^T dz,
//         db = sum of dz over rows; dx and the norm's gradients follow from du. dh is the
//         cotangent, or that times W2^T, and then dW2 = activation(z)^T cotangent.
// Tiling: rows go in chunks whose size depends on the widths alone. Tasks first take rows of the
//         chunk, and leave u, dz and du in shared scratch; then they take tiles of the weight
//         gradients and add the whole chunk to them. So no sum depends on the thread count.
#include "ffi/cpu/layer.h"
#include "ffi/cpu/sums.h"
#include "ffi/ops/dense/op.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

// The intermediate rows of one chunk. `standard` is x standardized, `h` is activation(z), and `g`
// is the cotangent.
struct Chunk {
  Tile standard, u, du, h, dz, g;

  Chunk from(Index row) const {
    auto at = [&](Tile tile) { return tile.from(row, 0); };
    return {at(standard), at(u), at(du), at(h), at(dz), at(g)};
  }
};

// `rows` where they lie, if they are a tile as they stand, and else `spare`.
Tile in_place(const Tensor& rows, Index first, Index count, Index width, Tile spare) {
  const bool fits = is_padded_row(rows[first], width) && rows.is_evenly_spaced(first, count);
  return fits ? Tile{floats(rows[first]), rows.strides[0]} : spare;
}

void stage_row(Pointer from, Index width, float* row) {
  if (row != floats(from)) load_row(from, width, row);
}

// Leaves dz, for a layer with an activation or with another after it.
void hidden_gradients(const DenseBackward& op, const Chunk& c, Index item, Index rows, Gemm& gemm,
                      Scratch& scratch) {
  const Index m = op.first.outputs, n = op.last.outputs, most = min(m, kBlockDepth);
  const float* bias = load_row(op.first.bias[item], m, scratch);
  const Right up{op.first.weight[item], m}, down{op.last.weight[item], n, true};
  const Tile spare = take_tile(rows, most, scratch);
  const Left u(c.u, rounding_for(op.x)), g(c.g, u.rounding);
  for (Index first = 0; first < m; first += most) {
    const Index width = min(most, m - first), next = first + width;
    const Tile h = op.has_two ? c.h.from(0, first) : spare, dz = c.dz.from(0, first);
    auto times = [&](const Strip& s, Tile dh) {
      const Tile slopes = dz.from(s.row, s.column);
      for (Index r = 0; r < s.rows; ++r) multiply_rows(dh[r], slopes[r], s.columns, slopes[r]);
    };
    if (op.has_two) gemm.expect(down.from(0, first), width, n);
    gemm.expect_epilogue({pointer_to(dz.data), dz.stride}, {});
    gemm.multiply(u, up.from(0, first), rows, width, op.inputs, h, false, [&](const Strip& s) {
      activate_rows(s.values, s.rows, s.columns, bias + first + s.column, op.activation,
                    dz.from(s.row, s.column));
      if (!op.has_two) times(s, c.g.from(s.row, first + s.column));
    });
    if (!op.has_two) continue;
    gemm.expect(up.from(0, next), m - next, op.inputs);
    gemm.expect_epilogue({pointer_to(dz.data), dz.stride}, {});
    gemm.multiply(g, down.from(0, first), rows, width, n, spare, false,
                  [&](const Strip& s) { times(s, s.values); });
  }
}

void row_gradients(const DenseBackward& op, const Chunk& c, Index item, Index rows,
                   Scratch& scratch) {
  const Index k = op.inputs, m = op.first.outputs, n = op.last.outputs;
  const bool has_hidden = op.has_two || op.activation != Activation::kNone;
  const Norm norm(op.norm_scale[item], op.norm_bias[item], k, op.eps, scratch);
  float *inverses = scratch.take(rows), *spare = scratch.take(padded(k));
  Gemm gemm(scratch);

  for (Index r = 0; r < rows; ++r) {
    if (op.d_residual) copy(op.cotangent[item + r], n, op.d_residual[item + r]);
    stage_row(op.cotangent[item + r], n, c.g[r]);
    if (norm) {
      inverses[r] = norm.standardize(op.x[item + r], c.standard[r]);
      norm.affine(c.standard[r], c.u[r]);
    } else if (op.first.d_weight || has_hidden) {
      stage_row(op.x[item + r], k, c.u[r]);
    }
  }
  if (has_hidden) hidden_gradients(op, c, item, rows, gemm, scratch);
  if (!(op.d_x || op.d_norm_scale || op.d_norm_bias)) return;
  gemm.multiply({c.dz, rounding_for(op.x)}, {op.first.weight[item], m, true}, rows, k, m, c.du);
  for (Index r = 0; op.d_x && r < rows; ++r) {
    float* d_x = norm ? row_for(op.d_x[item + r], k, spare) : c.du[r];
    if (norm) norm.gradient(c.du[r], c.standard[r], inverses[r], d_x);
    write_row(d_x, k, op.d_x[item + r]);
  }
}

void add_weight_gradients(const DenseBackward& op, const Chunk& c, Index item, Index rows,
                          Context& context) {
  const Index k = op.inputs, m = op.first.outputs, n = op.last.outputs;
  ChunkSums sums(rows, rounding_for(op.x));
  sums.add_products(c.u, c.dz, k, m, op.first.d_weight[item], m);
  if (op.has_two) sums.add_products(c.h, c.g, m, n, op.last.d_weight[item], n);
  sums.add_rows(c.dz, {}, m, op.first.d_bias[item]);
  if (op.has_two) sums.add_rows(c.g, {}, n, op.last.d_bias[item]);
  sums.add_rows(c.du, c.standard, k, op.d_norm_scale[item]);
  sums.add_rows(c.du, {}, k, op.d_norm_bias[item]);
  sums.run(context);
}

void differentiate(const DenseBackward& op, Context& context) {
  const LayerGradients &first = op.first, &last = op.last;
  const Index run =
      shared_run(first.weight, first.bias, first.d_weight, first.d_bias, last.weight, last.d_weight,
                 last.d_bias, op.norm_scale, op.norm_bias, op.d_norm_scale, op.d_norm_bias);
  const Index k = op.inputs, m = first.outputs, n = last.outputs;
  const bool has_hidden = op.has_two || op.activation != Activation::kNone;
  const Index most = min(run, ChunkSums::chunk_rows(3 * k + (has_hidden + op.has_two) * m + n));
  auto tile = [&](Index width, bool is_used) {
    const Index stride = is_used ? tile_stride(width) : 0;
    return Tile{context.shared(most * stride), stride};
  };
  const Chunk spare{tile(k, static_cast<bool>(op.norm_scale)),
                    tile(k, true),
                    tile(k, true),
                    tile(m, op.has_two),
                    tile(m, has_hidden),
                    tile(n, true)};

  for (Index item = 0, rows; item < op.items; item += rows) {
    // Chunks of even height, since a short last one would not repay packing the weights.
    const Index left = run - item % run;
    rows = ceil_div(left, ceil_div(left, most));
    Chunk chunk = spare;
    chunk.g = in_place(op.cotangent, item, rows, n, spare.g);
    if (!op.norm_scale) chunk.u = in_place(op.x, item, rows, k, spare.u);
    if (!op.norm_scale) chunk.du = in_place(op.d_x, item, rows, k, spare.du);
    if (!has_hidden) chunk.dz = chunk.g;
    const Partition parts(context, rows, rows, k, m, (k + op.has_two * n) * m, false);
    context.parallel_for(parts.tasks(), [&](Index task, Scratch& scratch) {
      const Part part = parts[task];
      row_gradients(op, chunk.from(part.first), item + part.first, part.count, scratch);
    });
    add_weight_gradients(op, chunk, item, rows, context);
  }
}

}  // namespace

void run(const LinearBackward& op, Context& context) { differentiate(op, context); }
void run(const MlpBackward& op, Context& context) { differentiate(op, context); }

}  // namespace jaxops::JAXOPS_VARIANT
