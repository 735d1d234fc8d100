// The part of XLA's foreign function interface that xla_step.cpp uses, as xla/ffi/api/c_api.h lays
// it out in versions 0.1 to 0.3. That header comes only with jaxlib, which is large and exists for
// few platforms, and the package must build without it. XLA only appends to these structs.
#pragma once

#include <cstddef>
#include <cstdint>

namespace spanstep::internal::python::xla {

inline constexpr int kOldestMinorVersion = 1;
inline constexpr int kNewestMinorVersion = 3;

struct Context;
struct Error;

struct Extension;

/// What every struct starts with.
struct Head {
  std::size_t bytes;
  Extension* extension = nullptr;
};

struct Version {
  Head head;
  int major_number;
  int minor_number;
};

struct Metadata {
  std::size_t bytes;
  Version version;
  std::uint32_t traits;
};

/// A call that has one of the kind `kMetadata` only asks for the handler's version.
struct Extension {
  static constexpr int kMetadata = 1;

  std::size_t bytes;
  int kind;
  Extension* next;
  Metadata* metadata;
};

enum class Type : int { f16 = 10, f32 = 11, f64 = 12, bf16 = 16 };

struct Buffer {
  Head head;
  Type type;
  void* data;
  std::int64_t rank;
  const std::int64_t* shape;
};

struct Buffers {
  Head head;
  std::int64_t count;
  const int* kinds;
  const Buffer* const* entries;
};

struct Text {
  const char* data;
  std::size_t size;
};

struct Numbers {
  Type type;
  std::size_t count;
  const void* data;
};

/// Sorted by name. A value is a `Text` or `Numbers`, among others.
struct Attributes {
  Head head;
  std::int64_t count;
  const int* kinds;
  const Text* const* names;
  const void* const* values;
};

struct MakeError {
  static constexpr int kInvalidArgument = 3;

  Head head;
  const char* message;
  int code;
};

struct DropError {
  Head head;
  Error* error;
};

struct Schedule {
  Head head;
  Context* context;
  void (*task)(void*);
  void* data;
};

struct CountThreads {
  Head head;
  Context* context;
  std::int64_t* count;
};

struct Api {
  Head head;
  Version version;
  const void* internal;
  Error* (*make_error)(MakeError*);
  const void* error_message;
  void (*drop_error)(DropError*);
  const void* unused[8];
  Error* (*schedule)(Schedule*);
  Error* (*count_threads)(CountThreads*);
};

struct Call {
  Head head;
  const Api* api;
  Context* context;
  int stage;
  Buffers operands;
  Buffers results;
  Attributes attributes;
};

}  // namespace spanstep::internal::python::xla
