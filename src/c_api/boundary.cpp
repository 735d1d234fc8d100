#include "c_api/boundary.h"

#include <algorithm>
#include <array>
#include <new>
#include <utility>

#include "exec/views.h"

namespace spanstep::internal::c_api {
namespace {

// A fixed buffer, so that running out of memory can be reported too.
thread_local std::array<char, 1024> last_error = {};

spanstep_view dense(void* data, std::int32_t dtype, int rank, const Extents& shape) {
  spanstep_view view = to_c({data, static_cast<DType>(dtype), rank, shape, {}});
  // Unsigned, so that absurd sides reach the checks of the call that takes the view.
  std::uint64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    view.strides[axis] = static_cast<std::int64_t>(stride);
    stride *= static_cast<std::uint64_t>(shape[axis]);
  }
  return view;
}

}  // namespace

spanstep_status report(spanstep_status status,
                       std::initializer_list<std::string_view> parts) noexcept {
  std::size_t used = 0;
  for (const std::string_view part : parts) {
    std::size_t length = std::min(part.size(), last_error.size() - 1 - used);
    // Never within a UTF-8 character.
    while (length > 0 && length < part.size() && (part[length] & 0xC0) == 0x80) --length;
    std::copy_n(part.begin(), length, last_error.begin() + used);
    used += length;
  }
  last_error[used] = '\0';
  return status;
}

spanstep_status report_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return report(static_cast<spanstep_status>(error.code()), {error.what()});
  } catch (const std::bad_alloc&) {
    return report(SPANSTEP_OUT_OF_MEMORY, {"out of memory"});
  } catch (const std::exception& error) {
    return report(SPANSTEP_INTERNAL_ERROR, {"internal error: ", error.what()});
  } catch (...) {
    return report(SPANSTEP_INTERNAL_ERROR, {"internal error"});
  }
}

View view_of(const spanstep_view* view, std::string_view name) {
  const spanstep_view& given = required(view, name);
  View result(given.data, static_cast<DType>(given.dtype), given.rank, {}, {});
  for (int axis = 0; axis < std::min(given.rank, 3); ++axis) {
    result.shape[axis] = given.shape[axis];
    result.strides[axis] = given.strides[axis];
  }
  check_shape(result, {name}, Float64::taken_with_codes);
  return result;
}

spanstep_view to_c(const View& view) {
  spanstep_view result = {view.data, static_cast<std::int32_t>(view.dtype), view.rank, {}, {}};
  std::ranges::copy(view.shape, result.shape);
  std::ranges::copy(view.strides, result.strides);
  return result;
}

std::span<std::byte> bytes_of(void* memory, std::int64_t bytes, std::string_view name) {
  if (bytes < 0 || std::cmp_greater(bytes, PTRDIFF_MAX)) fail(name, " has ", bytes, " bytes");
  if (bytes > 0) required(static_cast<std::byte*>(memory), name);
  return {static_cast<std::byte*>(memory), static_cast<std::size_t>(bytes)};
}

HostExecutor::HostExecutor(const spanstep_executor* host) {
  if (host == nullptr) return;
  if (host->run == nullptr) fail("the executor's run is a null pointer");
  host_ = *host;
}

}  // namespace spanstep::internal::c_api

using spanstep::internal::c_api::dense;

const char* spanstep_last_error() { return spanstep::internal::c_api::last_error.data(); }

const char* spanstep_version() { return spanstep::version(); }

spanstep_view spanstep_flat(void* data, int32_t dtype, int64_t size) {
  return dense(data, dtype, 1, {size});
}

spanstep_view spanstep_matrix(void* data, int32_t dtype, int64_t rows, int64_t columns) {
  return dense(data, dtype, 2, {rows, columns});
}

spanstep_view spanstep_stack(void* data, int32_t dtype, int64_t count, int64_t rows,
                             int64_t columns) {
  return dense(data, dtype, 3, {count, rows, columns});
}

spanstep_view spanstep_transposed(spanstep_view view) {
  if (view.rank == 2 || view.rank == 3) {
    std::swap(view.shape[view.rank - 2], view.shape[view.rank - 1]);
    std::swap(view.strides[view.rank - 2], view.strides[view.rank - 1]);
  }
  return view;
}
