// Non-maximum suppression, CPU.
//
// What:   the boxes are sorted by score, and each is kept unless a kept one overlaps it too much.
// Tiling: lanes run along the kept boxes. Threads take whole items where there are enough of those.
//         Otherwise they share out a block of candidates, and test it against the boxes that were
//         kept before it. Only the tests within the block then have to be made in turn.
#include "ffi/cpu/rows.h"
#include "ffi/ops/boxes/op.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

constexpr Index kBlock = 512, kStep = 4 * kLanes;

struct Ranked {
  uint32_t key;
  int32_t index;
};

// A stable radix sort, which ends in `entries` again.
void sort(Ranked* entries, Ranked* spare, Index count) {
  for (int shift = 0; shift < 32; shift += 8) {
    const Ranked* from = shift % 16 ? spare : entries;
    Ranked* to = shift % 16 ? entries : spare;
    int32_t next[257] = {};
    for (Index i = 0; i < count; ++i) ++next[(from[i].key >> shift & 255) + 1];
    for (int digit = 0; digit < 256; ++digit) next[digit + 1] += next[digit];
    for (Index i = 0; i < count; ++i) to[next[from[i].key >> shift & 255]++] = from[i];
  }
}

class Selection {
 public:
  static Index floats(const Nms& op) { return 9 * op.count + kFields * room(op); }

  Selection(const Nms& op, Index item, float* memory)
      : op_(op),
        classes_(reinterpret_cast<const int32_t*>(op.classes[item].bytes)),
        out_(reinterpret_cast<int32_t*>(op.out[item].bytes)),
        kept_{memory, room(op)},
        boxes_(kept_[kFields]),
        ranked_(reinterpret_cast<Ranked*>(boxes_ + 5 * op.count)) {
    float* scores = boxes_ + 4 * op.count;
    copy({}, kFields * kept_.stride, pointer_to(kept_.data));  // Empty boxes overlap nothing.
    copy(op.boxes[item], 4 * op.count, pointer_to(boxes_));
    copy(op.scores[item], op.count, pointer_to(scores));
    for (int32_t i = 0; i < op.count; ++i) {
      if (const uint32_t key = op.key_of(scores[i]); key != Nms::kLeftOut) {
        ranked_[candidates_++] = {key, i};
      }
    }
    sort(ranked_, ranked_ + op.count, candidates_);
  }

  // `share(count, cost, body)` calls `body(first, count)` on ranges that cover [0, count).
  template <class Share>
  void run(const Share& share) {
    for (Index start = 0; start < candidates_ && count_ < op_.limit; start += kBlock) {
      const Index size = min(kBlock, candidates_ - start), earlier = count_;
      bool is_out[kBlock];
      share(size, earlier, [&](Index first, Index count) {
        for (Index i = first; i < first + count; ++i) {
          is_out[i] = is_suppressed(ranked_[start + i].index, 0, earlier);
        }
      });
      for (Index i = 0; i < size && count_ < op_.limit; ++i) {
        const int32_t index = ranked_[start + i].index;
        if (!is_out[i] && !is_suppressed(index, earlier / kStep * kStep, count_)) keep(index);
      }
    }
    for (Index i = count_; i < op_.limit; ++i) out_[i] = -1;
  }

 private:
  enum Field { kX0, kY0, kX1, kY1, kArea, kClass, kFields };

  static Index room(const Nms& op) { return round_up(min(op.count, op.limit), kStep) + kStep / 2; }

  Box<float> box_of(int32_t index) const {
    const float* values = boxes_ + 4 * Index{index};
    return Nms::checked({values[0], values[1], values[2], values[3]});
  }
  int32_t class_of(int32_t index) const { return classes_ ? classes_[index] : 0; }

  void keep(int32_t index) {
    const Box<float> box = box_of(index);
    const float fields[] = {box.x0, box.y0, box.x1, box.y1, box.area()};
    for (int field = 0; field < kClass; ++field) kept_[field][count_] = fields[field];
    store(kept_[kClass] + count_, class_of(index));
    out_[count_++] = index;
  }

  // By one of the kept boxes [first, end).
  bool is_suppressed(int32_t index, Index first, Index end) const {
    const Box<float> one = box_of(index);
    const Box<Vec> box{splat(one.x0), splat(one.y0), splat(one.x1), splat(one.y1)};
    const Vec area = splat(one.area());
    const int32_t own_class = class_of(index);
    for (Index i = first; i < end; i += kStep) {
      Vec most{};
      JAXOPS_EACH(v, kStep / kLanes) {
        const Tile other = kept_.from(0, i + v * kLanes);
        const Vec overlap =
            iou(box, area, {load(other[kX0]), load(other[kY0]), load(other[kX1]), load(other[kY1])},
                load(other[kArea]));
        most = larger(load<Mask>(other[kClass]) == own_class ? overlap : Vec{}, most);
      }
      if (largest_of(most) > op_.threshold) return true;
    }
    return false;
  }

  const Nms& op_;
  const int32_t* const classes_;
  int32_t* const out_;
  const Tile kept_;  // A row for each field.
  float* const boxes_;
  Ranked* const ranked_;
  Index candidates_ = 0, count_ = 0;
};

}  // namespace

void run(const Nms& op, Context& context) {
  if (op.items >= context.threads() || op.count <= 2 * kBlock) {
    return context.parallel_for(op.items, [&](Index item, Scratch& scratch) {
      Selection(op, item, scratch.take(Selection::floats(op)))
          .run([](Index count, Index, const auto& body) { body(0, count); });
    });
  }
  float* memory = context.shared(Selection::floats(op));
  for (Index item = 0; item < op.items; ++item) {
    Selection(op, item, memory).run([&](Index count, Index cost, const auto& body) {
      context.parallel_ranges(count, cost, [&](Index first, Index n, Scratch&) { body(first, n); });
    });
  }
}

}  // namespace jaxops::JAXOPS_VARIANT
