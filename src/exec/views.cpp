#include "exec/views.h"

#include <algorithm>
#include <cstdlib>

#include "exec/overlap.h"

namespace spanstep::internal {

const char* name_of(DType dtype) {
  return dtype == DType::i8 ? "i8" : kDTypeNames[static_cast<std::size_t>(dtype)];
}

std::string shape_text(std::span<const std::int64_t> sides) {
  std::string result = "[";
  for (const std::int64_t side : sides) result += text(result.size() > 1 ? ", " : "", side);
  return result + "]";
}

std::string shape_text(const ConstView& view) {
  return shape_text(std::span(view.shape).first(view.rank));
}

bool same_shape(const ConstView& a, const ConstView& b) {
  return a.rank == b.rank && std::equal(a.shape.begin(), a.shape.begin() + a.rank, b.shape.begin());
}

bool same_view(const ConstView& a, const ConstView& b) {
  if (a.data != b.data || a.dtype != b.dtype || !same_shape(a, b)) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

void check_sides(std::span<const std::int64_t> sides, const Subject& subject) {
  std::int64_t size = 1;
  for (const std::int64_t side : sides) {
    if (side < 0) fail(subject, ": shape ", shape_text(sides), " has a negative side");
    if (__builtin_mul_overflow(size, std::max<std::int64_t>(side, 1), &size) ||
        size > kMaxElements) {
      fail(subject, ": shape ", shape_text(sides), " has more than 2^44 elements");
    }
  }
}

void check_shape(const ConstView& view, const Subject& subject, Float64 float64) {
  const bool is_codes = view.dtype == DType::i8 && float64 == Float64::taken_with_codes;
  if (static_cast<std::size_t>(view.dtype) >= kDTypeNames.size() && !is_codes) {
    fail(subject, ": dtype is ", static_cast<int>(view.dtype),
         ", but must be 0 (f32), 1 (bf16), 2 (f16) or 3 (f64)");
  }
  if (view.dtype == DType::f64 && float64 == Float64::refused) {
    fail(subject,
         ": dtype is f64, which only the optimizers take; here it must be f32, bf16 or f16");
  }
  if (view.rank < 1 || view.rank > 3)
    fail(subject, ": rank is ", view.rank, ", but must be 1 to 3");
  check_sides(std::span(view.shape).first(view.rank), subject);
}

void check_readable(const ConstView& view, const Subject& subject, Float64 float64) {
  check_shape(view, subject, float64);
  if (view.size() == 0) return;
  if (view.data == nullptr) fail(subject, ": data is a null pointer");
  if (reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) != 0) {
    fail(subject, ": data is not aligned to its ", size_of(view.dtype),
         "-byte elements; copy it to memory that is");
  }
  std::int64_t span = 1;
  for (int axis = 0; axis < view.rank; ++axis) {
    std::int64_t reach = 0;
    if (__builtin_mul_overflow(view.shape[axis] - 1, view.strides[axis], &reach) ||
        reach > kMaxElements || reach < -kMaxElements || (span += std::abs(reach)) > kMaxElements) {
      fail(subject, ": with stride ", view.strides[axis], " it spans more than 2^44 elements");
    }
  }
}

void check_writable(const ConstView& view, const Subject& subject, Float64 float64) {
  check_readable(view, subject, float64);
  if (overlaps_itself(view)) {
    fail(subject, ": the view overlaps itself; its strides must give every element of ",
         shape_text(view), " its own address");
  }
}

void check_matrix(const ConstView& view, std::int64_t rows, std::int64_t columns,
                  const Subject& subject) {
  check_readable(view, subject);
  if (view.rank != 2 || (rows >= 0 && view.shape[0] != rows) ||
      (columns >= 0 && view.shape[1] != columns)) {
    const auto side = [](std::int64_t wanted) { return wanted < 0 ? "any" : text(wanted); };
    fail(subject, ": shape is ", shape_text(view), ", but must be [", side(rows), ", ",
         side(columns), ']');
  }
}

void check_tokens(std::int64_t first, std::int64_t count, std::int64_t tokens) {
  if (first < 0 || count < 0 || first > tokens || count > tokens - first) {
    fail(count, " tokens from token ", first, " do not lie within the ", tokens, " that there are");
  }
}

View row_major(View view) {
  std::int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride *= view.shape[axis];
  }
  return view;
}

double read_double(const void* address, DType dtype) {
  switch (dtype) {
    case DType::f32:
      return *static_cast<const float*>(address);
    case DType::bf16:
      return to_float(BFloat16{*static_cast<const std::uint16_t*>(address)});
    case DType::f16:
      return to_float(Float16{*static_cast<const std::uint16_t*>(address)});
    case DType::f64:
      return *static_cast<const double*>(address);
    case DType::i8:
      return *static_cast<const std::int8_t*>(address);
  }
  __builtin_unreachable();
}

double rounded(double value, DType dtype) {
  if (dtype == DType::f64) return value;
  const auto single = static_cast<float>(value);
  if (dtype == DType::f32) return single;
  return dtype == DType::bf16 ? to_float(to_bf16(single)) : to_float(to_f16(single));
}

void write_double(void* address, DType dtype, double value) {
  const auto single = static_cast<float>(value);
  if (dtype == DType::f64) {
    *static_cast<double*>(address) = value;
  } else if (dtype == DType::f32) {
    *static_cast<float*>(address) = single;
  } else {
    *static_cast<std::uint16_t*>(address) =
        dtype == DType::bf16 ? to_bf16(single).bits : to_f16(single).bits;
  }
}

}  // namespace spanstep::internal

namespace spanstep {

using namespace internal;

void detail::check_slice(int rank, const Extents& shape, int axis, std::int64_t first,
                         std::int64_t count) {
  if (axis < 0 || axis >= std::min(rank, 3)) {
    fail("slice: axis is ", axis, ", but the view has rank ", rank);
  }
  if (first < 0 || count < 0 || first > shape[axis] || count > shape[axis] - first) {
    fail("slice: ", count, " entries from ", first, " do not fit a side of ", shape[axis]);
  }
}

}  // namespace spanstep
