#include "drafter/hash_rule.hpp"

#include <sodium/core.h>

namespace dspark {

WindowDigest::WindowDigest() {
  // This selects the SIMD code; the digest is the same without it.
  [[maybe_unused]] static const int initialised = sodium_init();
  crypto_generichash_blake2b_init(&state_, nullptr, 0, sizeof(std::uint64_t));
}

void WindowDigest::add(Bytes bytes) {
  crypto_generichash_blake2b_update(&state_, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
}

void WindowDigest::add_row(std::int64_t position, Bytes row) {
  add(bytes_of(position));
  add(row);
}

HashDrafts WindowDigest::finish(std::int32_t anchor_token, std::int64_t anchor_pos) {
  add(bytes_of(std::array<std::int64_t, 2>{anchor_token, anchor_pos}));
  std::array<unsigned char, sizeof(std::uint64_t)> digest{};
  crypto_generichash_blake2b_final(&state_, digest.data(), digest.size());
  return HashDrafts(std::bit_cast<std::uint64_t>(digest));
}

}  // namespace dspark
