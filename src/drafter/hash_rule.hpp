// The drafts of the hash drafter, for it and for whoever checks it.
#pragma once

#include <sodium/crypto_generichash_blake2b.h>

#include "base/bytes.hpp"

namespace dspark {

/// A stream of pseudo-random drafts.
class HashDrafts {
 public:
  explicit HashDrafts(std::uint64_t digest) : state_(digest) {}

  void advance() { state_ = state_ * 6364136223846793005U + 1442695040888963407U; }
  [[nodiscard]] std::int32_t id(std::uint32_t vocab_size) const {
    return static_cast<std::int32_t>((state_ >> 17) % vocab_size);
  }
  [[nodiscard]] float confidence() const {
    return static_cast<float>(static_cast<double>((state_ >> 40) & 0xFFFF) / 65535);
  }
  /// Another stream that depends on this one's state.
  [[nodiscard]] HashDrafts branch() const { return HashDrafts(~state_); }

 private:
  std::uint64_t state_;
};

class WindowDigest {
 public:
  WindowDigest();

  /// In ascending order of position.
  void add_row(std::int64_t position, Bytes row);
  HashDrafts finish(std::int32_t anchor_token, std::int64_t anchor_pos);

 private:
  void add(Bytes bytes);

  crypto_generichash_blake2b_state state_{};
};

}  // namespace dspark
