#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <memory>
#include <string_view>

#include "base/bytes.hpp"

namespace dspark::native {

/// A whole file, mapped read-only.
class MappedFile {
 public:
  /// Throws ConfigError, which leaves naming the file to the caller, unless it is a regular one that can be read.
  explicit MappedFile(const std::filesystem::path& path);

  [[nodiscard]] Bytes bytes() const { return {memory_.get(), memory_.get_deleter().bytes}; }
  [[nodiscard]] std::string_view text() const {
    return {reinterpret_cast<const char*>(bytes().data()), bytes().size()};
  }

  /// Takes a part of `bytes()` out of this process's resident memory. It stays readable.
  void release(Bytes part) const;

  /// Shows `visit` a part of `bytes()` piece by piece, with only one piece resident at a time.
  template <typename Visit>
  void stream(Bytes part, const Visit& visit) const {
    constexpr std::size_t kPieceBytes = std::size_t{8} << 20;
    while (!part.empty()) {
      const Bytes piece = part.first(std::min(part.size(), kPieceBytes));
      visit(piece);
      release(piece);
      part = part.subspan(piece.size());
    }
  }

 private:
  struct Unmap {
    std::size_t bytes;
    void operator()(std::byte* memory) const;
  };
  std::unique_ptr<std::byte, Unmap> memory_{nullptr, Unmap{0}};
};

}  // namespace dspark::native
