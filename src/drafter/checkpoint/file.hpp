#pragma once

#include <cstdint>
#include <ctime>
#include <filesystem>
#include <string>

#include "base/bytes.hpp"
#include "base/fd.hpp"
#include "dspark/error.hpp"

namespace dspark::checkpoint {

/// A file of a checkpoint. It is read and never mapped, so that overwriting it gives an error and not a SIGBUS.
/// Every failure is a ConfigError that names it.
class File {
 public:
  explicit File(std::filesystem::path path);

  [[nodiscard]] std::string name() const { return path_.filename().string(); }
  [[nodiscard]] std::uint64_t size() const { return size_; }
  /// Fails if the file has changed since it was opened.
  void read(std::uint64_t offset, MutableBytes to) const;
  /// The whole file. A larger one is refused unread.
  [[nodiscard]] std::string text(std::size_t max_bytes) const;

  [[noreturn]] void refuse(std::string_view reason) const;
  /// Runs a parser, which must not read the file, and puts the file's name in front of its refusal.
  template <typename Parse>
  [[nodiscard]] auto blaming(const Parse& parse) const {
    try {
      return parse();
    } catch (const ConfigError& error) {
      refuse(error.what());
    }
  }

 private:
  std::filesystem::path path_;
  Fd fd_;
  std::uint64_t size_ = 0;
  timespec modified_{};
};

}  // namespace dspark::checkpoint
