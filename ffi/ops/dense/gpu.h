// A dense layer as a problem for gemm.h. The gradient and the MLP use it too.
#pragma once

#include "ffi/gpu/gemm.h"
#include "ffi/gpu/rows.h"

namespace jaxops::gpu {

// epilogue(layer_norm(x) weight), where the norm is optional.
struct Layer {
  Tensor x, norm_scale, norm_bias, weight;
  Epilogue epilogue;
  Index inputs, outputs;
  float eps;

  Layer grouped(const Grouping& by) const {
    return {by(x), by(norm_scale), by(norm_bias), by(weight), epilogue.grouped(by), inputs, outputs,
            eps};
  }
};

// A product is the rows that share their weights. `weight` is [outputs, inputs] if `kTransposed`,
// and then there is no norm.
template <bool kTransposed>
struct LayerProblem {
  static constexpr bool kLeftAlongDepth = true, kRightAlongDepth = kTransposed;
  static constexpr int kBlocks = 2;
  struct Note {
    Index offset;
    Moments moments;
  };
  Layer layer;
  Index members;

  template <class T>
  struct Task {
    const Layer& layer;
    const Corner corner;
    Note* const notes;
    const Index depth, item;
    const T* const weight;
    const bool is_even;

    JAXOPS_DEVICE bool has_norm() const { return !kTransposed && layer.norm_scale; }

    JAXOPS_DEVICE Task(const LayerProblem& problem, const Corner& corner_, Note* notes_)
        : layer(problem.layer),
          corner(corner_),
          notes(notes_),
          depth(layer.inputs),
          item(corner.product * problem.members + corner.row),
          weight(typed<T>(layer.weight[item] + corner.column * (kTransposed ? depth : 1))),
          is_even(layer.x.rank == 1 || layer.x.is_evenly_spaced(item, corner.rows)) {
      constexpr Team kTeam{4};
      JAXOPS_ROLLED
      for (int i = thread() / kTeam.size; i < kGemmSide; i += threads() / kTeam.size) {
        Note note{i < corner.rows ? layer.x.offset(item + i) : 0, {}};
        if (has_norm()) {
          const T* x = typed<T>(layer.x.base) + note.offset;
          note.moments = Row<T, 4>(kTeam, x, i < corner.rows ? depth : 0).moments(layer.eps);
        }
        if (kTeam.rank() == 0) notes[i] = note;
      }
    }

    template <class Left, class Right>
    JAXOPS_DEVICE void stage(const Left& left, const Right& right, Index first, int count) const {
      const T* x = typed<T>(layer.x.base) + first;
      if (!is_even || !stage_evenly(left, Left::kRows, corner.rows, count, x + notes[0].offset,
                                    layer.x.strides[0])) {
        gpu::stage(left, Left::kRows, corner.rows, count,
                   [&](int i) { return x + notes[i].offset; });
      }
      if (kTransposed) {
        stage_matrix(right, Right::kRows, corner.columns, count, weight + first, depth);
      } else {
        stage_matrix(right, Right::kRows, count, corner.columns, weight + first * layer.outputs,
                     layer.outputs);
      }
    }

    template <class Left>
    JAXOPS_DEVICE void adjust(const Left& left, Index first, int count) const {
      if (!has_norm()) return;
      constexpr int N = kPerChunk<T>;
      const int own = own_column<Left>();
      const auto scale = load<N>(layer.norm_scale[item] + (first + own), count - own);
      const auto bias = load<N>(layer.norm_bias[item] + (first + own), count - own);
      for_own_rows(left, corner.rows, [&](int i, int column) {
        T* x = left.row(i) + column;
        Chunk<T>::of(notes[i].moments.normalize(Chunk<T>::at(x).floats(), scale, bias)).put(x);
      });
    }

    template <int N>
    JAXOPS_DEVICE void write(int row, int column, int count, const Floats<N>& x) const {
      layer.epilogue.write(item + row, 0, corner.column + column, count, x);
    }
  };
};

template <bool kTransposed>
void run_layer(const Context& context, const Layer& layer) {
  const Grouping by{layer.weight, layer.norm_scale, layer.norm_bias};
  run_gemm(context, layer.x, LayerProblem<kTransposed>{layer.grouped(by), by.members}, by.groups,
           by.members, layer.outputs);
}

extern template void run_layer<false>(const Context&, const Layer&);

}  // namespace jaxops::gpu
