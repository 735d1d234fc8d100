#include "lut/codec.h"

#include <cstring>

#include "exec/cpu.h"
#include "exec/views.h"
#include "lut/fit.h"
#include "simd/grid_lines.h"

namespace spanstep::internal {

LutCodec::LutCodec(const LutOptions& checked)
    : options(checked),
      team(checked.threads, checked.executor),
      isa(resolve(checked.isa)),
      kernels(kernels::lut_kernels(isa)),
      memory(kernels::memory_kernels(isa)),
      pages(kernels::page_kernels(isa)) {}

LutLayout LutCodec::layout(const Extents& extent) const {
  const auto [count, tokens, dim] = extent;
  const std::int64_t groups = divide_up(dim, options.group_size);
  const double codes = static_cast<double>(count) * static_cast<double>(tokens) *
                       static_cast<double>(groups * options.group_size);
  if (codes > kMaxElements) fail("lut: padded to whole groups, there are more than 2^44 values");
  return {count,
          tokens,
          groups,
          options.group_size,
          std::min(std::max<std::int64_t>(options.segment_count, 1), tokens),
          std::int64_t{1} << options.bits};
}

void LutCodec::quantize(const ConstView& values, Task wanted, std::uint8_t* codes,
                        float* codebooks) {
  const Extents extent = extent_of(values);
  const LutLayout shape = layout(extent);
  if (shape.code_count() == 0) return;
  const Segments segments = {shape.tokens, shape.segments};
  const std::int64_t width = shape.group_size;
  const std::int64_t most = segments.start(1) * width;
  if (most > kMaxFitValues) {
    fail("lut: a codebook would cover ", most,
         " values, but the limit is 2^30; raise segment_count");
  }
  const bool is_optimal = options.fit == Fit::optimal && wanted != Task::encode;
  const std::int64_t optimal_levels = is_optimal ? shape.levels : 0;
  if (most * optimal_levels > kMaxOptimalCells) {
    fail("lut: fit optimal would have ", most, " values times ", shape.levels,
         " levels, but the limit is 2^28; raise segment_count");
  }
  Arena counter;
  const FitScratch counted(counter, most, optimal_levels);

  const Grid grid = grid_of(values);
  const std::int64_t books = shape.pages * shape.groups * shape.segments;
  const std::int64_t batch = divide_up(4096, most + shape.levels);
  const std::int64_t tasks = divide_up(books, batch);
  const bool room_per_task = tasks < team.workers();
  scratch.reserve(counter.bytes() * (room_per_task ? tasks : team.workers()), {"scratch"});
  const auto fit = [&](std::int64_t book, const FitScratch& arrays) {
    const std::int64_t segment = book % shape.segments;
    const std::int64_t group = book / shape.segments % shape.groups;
    const std::int64_t page = book / shape.segments / shape.groups;
    const std::int64_t first = segments.start(segment);
    const std::int64_t tokens = segments.start(segment + 1) - first;
    const std::int64_t columns = std::min(width, extent[2] - group * width);
    const std::int64_t pitch = options.fit == Fit::quantile ? width : columns;
    if (columns < pitch) std::fill_n(arrays.values, tokens * pitch, 0.0F);
    memory.copy(lines_at(grid, {page, first, group * width}), {arrays.values, DType::f32, pitch},
                tokens, columns);
    float* levels = codebooks + book * shape.levels;
    if (wanted == Task::encode) {
      kernels.encode(arrays.values, tokens * pitch, levels, static_cast<int>(shape.levels),
                     arrays.codes);
    } else {
      fit_levels(options, kernels, arrays, tokens * pitch, levels, wanted == Task::both);
    }
    for (std::int64_t token = 0; wanted != Task::fit && token < tokens; ++token) {
      std::uint8_t* out =
          codes + ((page * shape.tokens + first + token) * shape.groups + group) * width;
      std::memcpy(out, arrays.codes + token * pitch, pitch);
      std::fill(out + pitch, out + width, 0);
    }
  };
  team.run(tasks, 8 * shape.code_count(), [&](std::int64_t task, int worker) {
    Arena arena(scratch.span().data() + (room_per_task ? task : worker) * counter.bytes());
    const FitScratch arrays(arena, most, optimal_levels);
    for (std::int64_t book = task * batch; book < std::min(books, (task + 1) * batch); ++book) {
      fit(book, arrays);
    }
  });
}

void LutCodec::decode(const LutLayout& shape, const std::uint8_t* codes, const float* codebooks,
                      std::int64_t first_token, const Grid& out, const Extents& extent) const {
  // Small enough for a copy on the stack, where `out` is not rows of float32.
  constexpr std::int64_t kValues = 8192;
  const Tiling boxes = Tiling::of_volume(extent, kValues);
  const Segments segments = {shape.tokens, shape.segments};
  const std::int64_t width = shape.group_size;
  const std::int64_t row_bytes = shape.groups * width;
  const bool direct = out.dtype == DType::f32 && out.strides[2] == 1;

  const auto decode_page = [&](const Extents& at, const Extents& size, const kernels::Lines& to) {
    for (std::int64_t line = 0, lines = 0; line < size[1]; line += lines) {
      const std::int64_t token = first_token + at[1] + line;
      const std::int64_t segment = segments.of_token(token);
      lines = std::min(size[1] - line, segments.start(segment + 1) - token);
      const std::uint8_t* row = codes + (at[0] * shape.tokens + token) * row_bytes;
      for (std::int64_t done = 0, length = 0; done < size[2]; done += length) {
        const std::int64_t column = at[2] + done;
        const std::int64_t book =
            (at[0] * shape.groups + column / width) * shape.segments + segment;
        length = std::min(size[2] - done, width - column % width);
        kernels.decode(row + column, row_bytes, codebooks + book * shape.levels,
                       static_cast<int>(shape.levels),
                       static_cast<float*>(to.data) + line * to.stride + done, to.stride, lines,
                       length);
      }
    }
  };
  team.run(boxes.count(), volume(extent) / 2, [&](std::int64_t task, int /*worker*/) {
    const Box box = boxes.box(task);
    std::array<float, kValues> buffer;
    const kernels::Lines copy = {buffer.data(), DType::f32, box.size[2]};
    for (Extents at = box.first; at[0] < box.first[0] + box.size[0]; ++at[0]) {
      decode_page(at, box.size, direct ? lines_at(out, at) : copy);
      if (direct) continue;
      memory.saturate(buffer.data(), box.size[1] * box.size[2], out.dtype);
      memory.copy(copy, lines_at(out, at), box.size[1], box.size[2]);
    }
  });
}

}  // namespace spanstep::internal
