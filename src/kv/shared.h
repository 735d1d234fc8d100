// Ownership of what forks have in common.
#pragma once

#include <atomic>
#include <utility>

#include "base/memory.h"

namespace spanstep::internal::kv {

/// Null, or a value that several owners may hold, each on its own thread. An owner that finds
/// itself alone may write to it: its reads and writes then follow all those of the owners that have
/// left. `std::shared_ptr::use_count` does not promise that.
template <class T>
class Shared {
 public:
  Shared() = default;
  explicit Shared(T value) : node_(new Node{std::move(value)}) {}
  Shared(const Shared& other) : node_(other.node_) {
    if (node_ != nullptr) node_->owners.fetch_add(1, std::memory_order_relaxed);
  }
  Shared(Shared&& other) noexcept : node_(std::exchange(other.node_, nullptr)) {}
  Shared& operator=(Shared other) noexcept {
    std::swap(node_, other.node_);
    return *this;
  }
  ~Shared() {
    if (node_ != nullptr && node_->owners.fetch_sub(1, std::memory_order_acq_rel) == 1)
      delete node_;
  }

  explicit operator bool() const { return node_ != nullptr; }
  T& operator*() const { return node_->value; }
  T* operator->() const { return &node_->value; }

  /// Whether there is a value, and it has no other owner.
  [[nodiscard]] bool is_exclusive() const { return node_ != nullptr && owners() == 1; }

  /// This owner's part of the heap that the value takes, if the value itself holds `bytes` there.
  [[nodiscard]] std::int64_t share_of(std::int64_t bytes) const {
    return divide_up(bytes + std::int64_t{sizeof(Node)}, owners());
  }

 private:
  struct Node {
    T value;
    std::atomic<int> owners = 1;
  };

  [[nodiscard]] int owners() const { return node_->owners.load(std::memory_order_acquire); }

  Node* node_ = nullptr;
};

/// Zeros for a cache to keep. A cache exists to save memory, so it spends none on huge pages.
inline Buffer tight_buffer(std::int64_t bytes, const Subject& purpose) {
  return {static_cast<std::size_t>(bytes), purpose, Buffer::Fill::zeros,
          Buffer::Alignment::cache_line};
}

/// One owner's part of the heap that a buffer takes.
inline std::int64_t allocated_share(const Shared<Buffer>& buffer) {
  return buffer ? buffer.share_of(buffer->allocated()) : 0;
}

}  // namespace spanstep::internal::kv
