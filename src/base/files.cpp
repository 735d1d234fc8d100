#include "base/files.h"

#include <algorithm>

namespace spanstep::internal {

Source::Source(const std::filesystem::path& path)
    : name_(utf8(path)), file_(std::in_place, path), size_(file_->size()) {}

Source::Source(std::span<const std::byte> memory)
    : Source("the buffer", std::ssize(memory), [memory](std::int64_t offset, auto bytes) {
        std::ranges::copy(memory.subspan(offset, bytes.size()), bytes.begin());
      }) {}

Source::Source(std::string name, std::int64_t size, Reader reader)
    : name_(std::move(name)), size_(size), reader_(std::move(reader)) {}

void Source::read(std::int64_t offset, std::span<std::byte> bytes) const {
  file_ ? file_->read(offset, bytes) : reader_(offset, bytes);
}

Sink::Sink(std::span<std::byte> memory, std::int64_t needed) : memory_(memory) {
  if (std::ssize(memory) != needed)
    fail("the buffer has ", memory.size(), " bytes, but must have ", needed);
}

void Sink::write(std::int64_t offset, std::span<const std::byte> bytes) {
  if (file_) return file_->write(offset, bytes);
  std::ranges::copy(bytes, memory_.subspan(offset).begin());
}

void Sink::commit() {
  if (file_) file_->commit();
}

}  // namespace spanstep::internal
